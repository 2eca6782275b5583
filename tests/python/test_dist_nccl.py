"""The real NCCL, with one rank on a GPU. On the CPU the same checks run through gloo."""

import exporting
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import ingot
import ingot.dist
from ingot._runtime import connect
from ingot.dist import premul_sum


@pytest.fixture
def alone(device, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    dist.init_process_group("gloo" if device == "cpu" else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield device
    dist.destroy_process_group()


def exchanges(x, factor):
    group = dist.group.WORLD
    y = x.float().sin()
    pieces = [torch.empty_like(x), torch.empty_like(x[1:])]
    return (
        ingot.dist.all_reduce(x.clone(), premul_sum(0.5)),
        ingot.dist.all_reduce(x.clone(), premul_sum(factor)),
        ingot.dist.reduce(y.clone(), 0, premul_sum(0.3)),
        *ingot.dist.reduce_scatter(pieces, [x, x[1:]], premul_sum(0.25)),
        functional.all_gather_tensor(y, 0, group).cos(),
        functional.all_to_all_single(y, None, None, group) + 1,
        functional.broadcast(y, 0, group) * 2,
    )


def expected(x, factor):
    """PyTorch's own pre-multiplied sum is no reference: some versions give zeros for bfloat16."""
    y = x.float().sin()
    return x * 0.5, x * factor, y * 0.3, x * 0.25, x[1:] * 0.25, y.cos(), y + 1, y * 2


def test_one_rank_runs_every_collective_and_a_premultiplied_bfloat16_sum(alone, tmp_path):
    def inputs(rows):
        return torch.randn(rows, 64, device=alone).bfloat16(), (torch.rand(1, device=alone) + 1).bfloat16()

    direct = exporting.compiled(exchanges, inputs(8), tmp_path, alone, ({0: exporting.dim(low=3)}, None))
    steps = exporting.variants(tmp_path, alone)[0]["steps"]
    assert sum("factor" in step for step in steps) == 4
    assert bool(connect._shared.get(dist.group.WORLD)) == (alone != "cpu")
    through_group = ingot.load(tmp_path / "model.ingot", alone, nccl=False)
    for model in (direct, through_group, exchanges):
        for rows in (8, 8, 8, 8, 1000, 3):
            given = inputs(rows)
            exporting.agree(tuple(result.clone() for result in model(*given)), expected(*given))
    if alone == "cpu":
        return

    # The side stream joins a graph that the caller captures, and a replay reads the factor anew.
    x, factor = inputs(8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = direct(x, factor)
    for _ in range(2):
        x.normal_()
        factor.add_(0.5)
        graph.replay()
        exporting.agree(results, expected(x, factor))
    # NCCL waits for such a graph before it releases a communicator.
    graph.reset()
