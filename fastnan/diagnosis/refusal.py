"""Recognise the errors that torch raises when it is handed a NaN."""

import traceback

from torch import Tensor

from fastnan.tensors.finite import count_nonfinite


def refused_a_nan(error: BaseException) -> bool:
    """Did `binary_cross_entropy` or a distribution raise this over a non-finite argument?

    This runs no model code, so it serves when replays are off or used up.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributions.") or (
            module == "torch.nn.functional" and frame.f_code.co_name == "binary_cross_entropy"
        ):
            # An error about shapes is the user's to see, whatever the values are.
            about_values = any(words in str(error) for words in ("between 0 and 1", "invalid values", "nan"))
            tensors = [value for value in frame.f_locals.values() if isinstance(value, Tensor)]
            return about_values and any(any(count_nonfinite(tensor)) for tensor in tensors)
    return False
