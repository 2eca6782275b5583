"""Sharded steps on gloo ranks. The functions without `test_` run on every rank."""

import copy
import re
import runpy
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import Stack, Watch, count, quick_inductor, targets

import ingot
import ingot.joint

_meshes = {}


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


_eager = {}


def trained_both_ways(sizes, joint_passes, passes, steps=10, depth=2, **options):
    """Each half as a string: gather, scatter, all-reduce, wait and product, by G, S, A, w and a dot."""
    first, part, parts = spread(copy.deepcopy(plain := Stack(depth)), sizes, **options)
    second, _, _ = spread(plain, sizes, **options)
    batches, watch = torch.randn(steps, parts, 4, 8, dtype=options.get("param_dtype"))[:, part], Watch()
    compiled = ingot.joint.compile(second, (batches[0],), joint_passes, [*passes, watch])
    if (key := repr((sizes, steps, depth, options))) not in _eager:
        _eager[key] = train(first, batches)
    torch.testing.assert_close(train(compiled, batches), _eager[key], rtol=1e-6 * ("copies" in sizes), atol=0)
    letters = {"all_gather": "G", "reduce_scatter": "S", "all_reduce": "A", "wait": "w", "mm.": "."}
    assert not any(count(graph, "aten.cat") for graph in watch.graphs)
    return ["".join(c for t in targets(graph) for word, c in letters.items() if word in t) for graph in watch.graphs]


def forward_and_backward(ranks, *args, **kwargs):
    results = ranks.run(trained_both_ways, *args, **kwargs)
    assert all(result == results[0] for result in results)
    return results[0]


TWO_BY_TWO = {"dp": 2, "tp": 2}
RESHARD = ["fsdp_reshard_after_fwd"]


def test_ten_steps_are_bit_equal_with_no_passes(four):
    forward, backward = forward_and_backward(four, TWO_BY_TWO, [], [])
    assert [forward.count(letter) for letter in "GSA"] == [12, 0, 2]
    assert [backward.count(letter) for letter in "GSA"] == [0, 12, 2]
    assert not re.search("[GSA][^w]", forward + backward)


@pytest.mark.parametrize("bucketing", ["autobucketing_reordering", "transformer_block_bucketing"])
def test_bucketing_is_bit_equal_and_overlaps(four, bucketing):
    forward, backward = forward_and_backward(four, TWO_BY_TWO, RESHARD, [bucketing])
    assert 2 <= forward.count("G") <= 4 and 2 <= backward.count("G") <= 4 and 2 <= backward.count("S") <= 4
    if bucketing == "transformer_block_bucketing":
        # Each block's five parameters are awaited while the next block's are on their way.
        assert forward == "GGwwww.w.AwGwwww.w.Awww."
        assert backward == "GGw..S.Gw.w.A.wwwwwS.w.w.A.wwwwwwwwSwwwww"
    assert re.search(r"S[^S]*\.", backward) and re.search(r"A\.", backward)


def test_resharding_gathers_again_in_backward(two):
    _, backward = forward_and_backward(two, {"dp": 2}, [*RESHARD, "apply_sac"], [], steps=2)
    # All but the three products' biases, which backward does not need.
    assert backward.count("G") == 9


def test_reduce_scatters_coalesce_into_one(two):
    forward, backward = forward_and_backward(two, {"dp": 2}, [], ["coalesced_reduce_scatter_bucketing"], steps=2)
    assert forward.count("G") == 12
    assert backward.lstrip(".") == "S" + "w" * 12


def test_replicas_reduce_after_the_scatter(four):
    _, backward = forward_and_backward(four, {"copies": 2, "dp": 2}, [], ["transformer_block_bucketing"], steps=2)
    assert backward == "..S....wwAS....wwwwwwwASwwwwwwwwwwAwwwww"


def test_mixed_precision(two):
    forward_and_backward(
        two, {"dp": 2}, RESHARD, ["autobucketing_reordering"], steps=2, depth=1, param_dtype=torch.bfloat16
    )


def compiled_by_inductor():
    plain = torch.nn.Sequential(torch.nn.Linear(8, 6, bias=False), torch.nn.Tanh(), torch.nn.Linear(6, 2, bias=False))
    first, part, parts = spread(copy.deepcopy(plain), {"dp": 2})
    batches = torch.randn(10, parts, 4, 8)[:, part]
    joint_passes, passes = (
        [*RESHARD, "inductor_decomposition"],
        ["autobucketing_reordering", "full_inductor_compilation"],
    )
    passes.insert(1, watch := Watch())
    with quick_inductor(), pytest.warns(UserWarning, match="changes numerics"):
        compiled = ingot.joint.compile(spread(plain, {"dp": 2})[0], (batches[0],), joint_passes, passes)
    assert [count(graph, "all_gather") for graph in watch.graphs] == [1, 1]
    (step,) = compiled._steps.values()
    assert {type(step.forward).__name__, type(step.backward).__name__} == {"CompiledFxGraph"}
    torch.testing.assert_close(train(compiled, batches), train(first, batches), rtol=1e-5, atol=0)


def test_full_inductor_follows_eager(two):
    two.run(compiled_by_inductor)


def under_torch_compile():
    model, _, _ = spread(Stack(depth=1), {"dp": 2})
    batches = torch.randn(2, 4, 8) + dist.get_rank()
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    assert train(compiled, batches) == train(model, batches)


def test_a_sharded_model_suits_torch_compile(two):
    two.run(under_torch_compile)


def fails_with_a_script(path):
    def refuse(graph):
        raise NotImplementedError(sum("all_gather" in str(node.target) for node in graph.graph.nodes))

    model, _, _ = spread(torch.nn.Linear(4, 4), {"dp": 2})
    with pytest.raises(ingot.ExportError, match="repeats this"):
        ingot.joint.compile(model, (torch.ones(4),), [refuse], repro=path)


def runs_alone(path):
    dist.destroy_process_group()
    sys.argv = [str(path)]
    with pytest.raises(NotImplementedError, match=r"^2$"):
        runpy.run_path(str(path), run_name="__main__")


def test_a_ranks_repro_script_runs_alone(two, tmp_path):
    two.run(fails_with_a_script, tmp_path / "repro.py")
    with Ranks(1) as one:
        one.run(runs_alone, tmp_path / "repro_rank1.py")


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


def built_differently():
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Linear(3, 4)
    model.gain = torch.nn.Parameter(torch.randn(()))
    own = model.weight.tolist(), model.gain.item()
    ingot.joint.shard(model, mesh_of(copies=2, dp=2))
    return own, (model.weight.to_local().tolist(), model.gain.to_local().item())


def test_replicas_start_from_the_first_ranks_values(four):
    built, kept = zip(*four.run(built_differently))
    assert [rows for rows, _ in kept] == [built[0][0][:2], built[1][0][2:]] * 2
    assert [gain for _, gain in kept] == [built[0][1]] * 4


def reduces_around_a_matmul_of_its_own():
    def function(x):
        first, second = x.detach() * 2, x.detach() * 3
        extra = (x @ x).sum() * 0 if dist.get_rank() == 0 else 0
        dist.all_reduce(first)
        dist.all_reduce(second)
        return x * (first if dist.get_rank() else first.abs()) + extra, second

    x = torch.ones(2, 2, requires_grad=True)
    return [each[0, 0].item() for each in ingot.joint.compile(function, (x,), [], ["autobucketing_reordering"])(x)]


def test_ranks_with_different_graphs_keep_their_collectives_in_one_order(two):
    assert two.run(reduces_around_a_matmul_of_its_own) == [[4, 6]] * 2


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
