"""Count what a piece of code asks of torch."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

HOST_READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "equal",
    "nonzero",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for an accelerator."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in HOST_READS
        return func(*args, **(kwargs or {}))


class LargeOutputs(TorchDispatchMode):
    """Counts the operations that write a tensor of at least `size` elements."""

    def __init__(self, size):
        super().__init__()
        self.size, self.count = size, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, list | tuple) else [result]
        if not func.is_view:
            self.count += sum(isinstance(out, torch.Tensor) and out.numel() >= self.size for out in outputs)
        return result
