"""Sharded steps on gloo ranks. The functions without `test_` run on every rank."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import Stack, Watch, count

import ingot
import ingot.joint

_meshes = {}


@pytest.fixture(scope="module")
def four():
    with Ranks(4) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


def mesh_of(**sizes):
    if (key := tuple(sizes.items())) not in _meshes:
        _meshes[key] = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return _meshes[key]


def spread(model, sizes, **options):
    """The sharded model, which part of a batch is this rank's, and how many parts there are."""
    mesh = mesh_of(**sizes)
    if "tp" in sizes:
        for layer in model.layers:
            parallelize_module(layer, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    data = mesh[tuple(name for name in sizes if name != "tp")]
    return ingot.joint.shard(model, data, **options), dist.get_rank() // sizes.get("tp", 1), data.size()


def train(model, batches):
    optimiser, history = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for batch in batches:
        (loss := model(batch).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        history.append((loss.item(), norm.full_tensor().item()))
        optimiser.step()
        optimiser.zero_grad()
    return history


def follows_one_process(sizes):
    plain = Stack(depth=1)
    plain.gain = torch.nn.Parameter(torch.tensor(1.5))
    plain.head.register_forward_hook(lambda module, args, result: result * plain.gain)
    model = Stack(depth=1)
    model.gain = torch.nn.Parameter(torch.tensor(0.0))
    model.head.register_forward_hook(lambda module, args, result: result * model.gain)
    model.load_state_dict(plain.state_dict())
    model, part, parts = spread(model, sizes)
    x = torch.randn(parts, 3, 8)
    plain(x).square().mean().backward()
    assert list(model.state_dict()) == list(plain.state_dict())
    assert isinstance(model.head.weight, DTensor)
    for each in (model, ingot.joint.compile(model, (x[part],))):
        each.zero_grad()
        each(x[part]).square().mean().backward()
        for (name, got), want in zip(each.named_parameters(), plain.parameters()):
            assert torch.equal(got.full_tensor(), want), name
            torch.testing.assert_close(got.grad.full_tensor(), want.grad)
    return model.head.weight.to_local().shape[0]


def test_two_shards_follow_one_process(two):
    assert two.run(follows_one_process, {"dp": 2}) == [3, 2]


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [({"dp": 4}, [2, 2, 1, 0]), ({"dp": 2, "tp": 2}, [3, 3, 2, 2]), ({"copies": 2, "dp": 2}, [3, 2, 3, 2])],
)
def test_four_ranks_follow_one_process(four, sizes, rows):
    assert four.run(follows_one_process, sizes) == rows


def trained_both_ways(sizes, joint_passes, passes, steps=10, **options):
    first, part, parts = spread(copy.deepcopy(plain := Stack()), sizes, **options)
    second, _, _ = spread(plain, sizes, **options)
    batches, watch = torch.randn(steps, parts, 4, 8, dtype=options.get("param_dtype"))[:, part], Watch()
    compiled = ingot.joint.compile(second, (batches[0],), joint_passes, [*passes, watch])
    assert train(compiled, batches) == train(first, batches)
    return [
        {word: count(graph, word) for word in ("all_gather", "reduce_scatter", "all_reduce")} for graph in watch.graphs
    ]


def test_ten_steps_are_bit_equal_with_tensor_parallelism(four):
    forward, backward = four.run(trained_both_ways, {"dp": 2, "tp": 2}, [], [])[0]
    assert forward == {"all_gather": 17, "reduce_scatter": 0, "all_reduce": 3}
    assert backward == {"all_gather": 0, "reduce_scatter": 17, "all_reduce": 3}


def test_mixed_precision(two):
    two.run(trained_both_ways, {"dp": 2}, [], [], steps=2, param_dtype=torch.bfloat16)


def gives_dtensors():
    mesh, x = mesh_of(tp=2), torch.randn(4, 8)
    model = parallelize_module(torch.nn.Linear(8, 6), mesh, ColwiseParallel(use_local_output=False))
    found = []
    for each in (model, ingot.joint.compile(model, (x,))):
        each.zero_grad()
        result = each(x)
        result.redistribute(placements=[Replicate()]).sin().sum().backward()
        found.append((str(result.placements), result.to_local().tolist(), model.weight.grad.to_local().tolist()))
    assert found[0] == found[1]


def test_results_may_be_dtensors(two):
    two.run(gives_dtensors)


def sums_over_ranks():
    def function(x):
        total = x.detach().sum()
        dist.all_reduce(total)
        return x * total

    x = torch.full((2,), dist.get_rank() + 1.0, requires_grad=True)
    ingot.joint.compile(function, (x,))(x).sum().backward()
    return x.grad.tolist()


def test_a_models_own_collective_is_traced(two):
    assert two.run(sums_over_ranks) == [[6, 6]] * 2


def refuses_bad_meshes():
    mesh = mesh_of(dp=2, tp=2)
    with pytest.raises(ingot.InputError, match="expected a DeviceMesh"):
        ingot.joint.shard(Stack(), dist.group.WORLD)
    with pytest.raises(ingot.InputError, match="sharded already"):
        ingot.joint.shard(ingot.joint.shard(Stack(), mesh["dp"]), mesh["dp"])
    with pytest.raises(ingot.InputError, match=r"is already spread.*mesh\['dp'\]"):
        ingot.joint.shard(parallelize_module(torch.nn.Linear(4, 4), mesh["tp"], ColwiseParallel()), mesh)


def test_bad_meshes_are_refused(four):
    four.run(refuses_bad_meshes)
