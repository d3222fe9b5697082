"""Start a module on two real ranks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch


def run_on_two_ranks(module, folder):
    """The module gets the folder as its argument, and saves each rank's outcomes there as `rankN.pt`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [*launcher, f"--master-port={port}", "-m", module, str(folder)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment) as launch:
        try:
            assert launch.wait(timeout=240) == 0
        finally:
            launch.terminate()  # the launcher then ends its ranks, which a kill would orphan
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in (0, 1)]
