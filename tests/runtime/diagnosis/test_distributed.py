"""One rank can replay while the other goes on."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fastnan.diagnosis import diagnose
from fastnan.diagnosis.replay.sandbox import CollectiveInReplayError
from tests.runtime.diagnosis.support import Net, data, marked_line, mse_step
from tests.runtime.diagnosis.test_isolation import checkpointed, magnitude


def gathering_step(model, batch):
    loss = mse_step(model, batch)
    dist.all_reduce(loss.detach())
    return loss


def train(forward, diagnosing):
    torch.manual_seed(0)
    model = Net(lambda net, x: forward(net, x) + net.norm(x), norm=nn.BatchNorm1d(4))
    wrapped = nn.parallel.DistributedDataParallel(model, static_graph=forward is checkpointed)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        good, bad = data(), data(zero=[1])
        loss = mse_step(wrapped, good)
        if diagnosing:  # while the reducer is waiting for gradients
            found = diagnose(wrapped, mse_step, bad)
            assert (found.line, found.module, found.rows) == (marked_line(magnitude), "", (1,)), found
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    for forward in (magnitude, checkpointed):
        torch.testing.assert_close(train(forward, rank == 0), train(forward, False), rtol=0, atol=0)
    if rank == 0:
        with pytest.raises(CollectiveInReplayError, match="allreduce"):
            diagnose(Net(magnitude), gathering_step, data(zero=[1]))
        model = Net(lambda net, x: magnitude(net, x) + net.norm(x), norm=nn.SyncBatchNorm(4))
        assert diagnose(model, mse_step, data(zero=[1])).rows == (1,)
        assert "forward" not in vars(model.norm)
    total = torch.tensor(rank + 1.0)
    dist.all_reduce(total)
    assert total == 3
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_one_rank_replays_alone(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.runtime.diagnosis.test_distributed", str(tmp_path / "store")]
    root = Path(__file__).parents[3]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), sys.argv[1])
    os._exit(0)  # gloo's threads can abort the interpreter's own shutdown
