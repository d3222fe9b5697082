"""A simulated accelerator for torch, over host memory.

It has real storages, runs backward on autograd's device thread, refuses mixed devices, counts host syncs,
and refuses float64 as MPS does while SIM_NO_DOUBLE is set. It has no CUDA kernels, device assertions, NCCL,
sparse tensors or generator of its own.
"""

import ctypes
import hashlib
import subprocess
import tempfile
import types
from pathlib import Path

import torch
from filelock import FileLock

DEVICE = "sim:0"
_SOURCE = Path(__file__).with_suffix(".cpp")
_DIGEST = hashlib.sha256(_SOURCE.read_bytes() + torch.__file__.encode()).hexdigest()[:16]
_LIBRARY = Path(tempfile.gettempdir()) / f"fastnan-sim-{torch.__version__}-{_DIGEST}.so"


def install():
    """Give this process the device, for good. autograd only serves devices that precede its first run."""
    with FileLock(_LIBRARY.with_suffix(".lock")):
        if not _LIBRARY.exists():
            _compile()
    torch.ops.load_library(str(_LIBRARY))
    torch.utils.rename_privateuse1_backend("sim")
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    torch._register_device_module("sim", module)


def _compile():
    root, draft = torch.__path__[0], _LIBRARY.with_suffix(".part")
    link = [f"-L{root}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{root}/lib"]
    options = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{root}/include"]
    subprocess.run(["g++", *options, _SOURCE, *link, "-o", draft], check=True)
    draft.rename(_LIBRARY)


def syncs():
    """How often the host has waited for the device."""
    return ctypes.c_long.in_dll(ctypes.CDLL(str(_LIBRARY)), "sim_syncs").value
