import multiprocessing

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.simulator


def rank_does(rank, meeting, results):
    torch.xpu.set_device(rank)
    dist.init_process_group("xccl", init_method=f"file://{meeting}", rank=rank, world_size=2)
    mine, theirs = torch.full((2,), rank + 1.0, device="xpu"), torch.zeros(2, device="xpu")
    for transfer in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
    ):
        transfer.wait()
    graph = torch.xpu.XPUGraph()
    with torch.xpu.graph(graph):
        dist.all_reduce(mine)
    captured = mine.tolist()
    mine *= 10
    graph.replay()
    results.put((str(mine.device), theirs.tolist(), captured, mine.tolist()))


def test_ranks_exchange_tensors_and_replay_a_collective(tmp_path):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [
        context.Process(target=rank_does, args=(rank, tmp_path / "meeting", results), daemon=True) for rank in (0, 1)
    ]
    for process in ranks:
        process.start()
    found = sorted(results.get(timeout=60) for _ in ranks)
    assert found == [("xpu:0", [2, 2], [1, 1], [30, 30]), ("xpu:1", [1, 1], [2, 2], [30, 30])]
