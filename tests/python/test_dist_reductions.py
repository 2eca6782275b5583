"""`ingot.dist` on gloo ranks, eagerly and under `torch.compile`. Every rank can work out what each other rank holds."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx

import ingot
import ingot.dist
from ingot.dist import premul_sum

FLOATS = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-6, torch.float64: 1e-13}


@pytest.fixture(params=["two", "four"])
def ranks(request):
    return request.getfixturevalue(request.param)


def everyones(*shape, dtype=torch.float32):
    return (torch.rand(dist.get_world_size(), *shape, dtype=torch.float64) + 0.5).to(dtype)


def three_reductions(x, op):
    piece = x.new_empty(x.shape[0] // dist.get_world_size(), x.shape[1])
    return (
        ingot.dist.all_reduce(x.clone(), op),
        ingot.dist.reduce(x.clone(), 1, op),
        ingot.dist.reduce_scatter(piece, x, op),
    )


def check_three(got, data, factors):
    rank, world = dist.get_rank(), dist.get_world_size()
    total = sum(float(factor) * x.double() for factor, x in zip(factors, data))
    expected = (total, total if rank == 1 else data[rank].double(), total.chunk(world)[rank])
    torch.testing.assert_close(tuple(x.double() for x in got), expected, rtol=FLOATS[data.dtype], atol=0)


def premultiplied():
    rank, world = dist.get_rank(), dist.get_world_size()
    for dtype in FLOATS:
        data = everyones(8, 3, dtype=dtype)
        own = [0.3 + r for r in range(world)]
        for factors in ([0.5] * world, [2] * world, own, torch.tensor(own, dtype=dtype), torch.tensor(own)[:, None]):
            x = data[rank].clone()
            check_three(three_reductions(x, premul_sum(factors[rank])), data, factors)
            assert torch.equal(x, data[rank])
    large = torch.full((4, 1), 60000.0, dtype=torch.float16)
    assert all((x == 60000).all() for x in three_reductions(large, premul_sum(1 / world)))


def test_a_premultiplied_sum_is_the_sum_of_the_products(ranks):
    ranks.run(premultiplied)


def other_forms():
    rank, data = dist.get_rank(), everyones(4, 6)
    for op, expected in (("max", data.amax(0)), (dist.ReduceOp.AVG, data.mean(0)), (dist.ReduceOp.SUM, data.sum(0))):
        torch.testing.assert_close(ingot.dist.all_reduce(data[rank].clone(), op), expected)
    half = premul_sum(0.5)
    x = data[rank].clone()
    ingot.dist.all_reduce(x[:, ::2], half)
    torch.testing.assert_close((x[:, ::2], x[:, 1::2]), (data.sum(0)[:, ::2] / 2, data[rank, :, 1::2]))
    listed = ingot.dist.reduce_scatter(torch.empty(6), list(data[rank]), half)
    torch.testing.assert_close(listed, data.sum(0)[rank] / 2)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    got = ingot.dist.reduce(data[rank].clone(), op=half, group=mesh["dp"], group_dst=1)
    torch.testing.assert_close(got, (data[rank] + data[rank - 2]) / 2 if rank >= 2 else data[rank])

    leaf = data[rank].clone().requires_grad_()
    if torch.__version__ < "2.11":
        with pytest.raises(ingot.InputError, match="gradients only from"):
            ingot.dist.all_reduce(leaf.clone(), half)
        return
    ingot.dist.all_reduce(leaf.clone(), half).sum().backward()
    torch.testing.assert_close(leaf.grad, torch.full_like(leaf, 2.0))


def test_other_ops_views_lists_meshes_and_gradients(four):
    four.run(other_forms)


def refusals():
    x = torch.ones(4)
    for text, call in {
        "one real element, got torch.float32 .2.": lambda: premul_sum(torch.ones(2)),
        "a number or a tensor of one element, got str": lambda: premul_sum("half"),
        "float64 data, got torch.int64": lambda: ingot.dist.all_reduce(x.long(), premul_sum(0.5)),
        "float64 data, got torch.int32": lambda: ingot.dist.reduce(x.int(), 0, premul_sum(0.5)),
        "2 times the size": lambda: ingot.dist.reduce_scatter(torch.empty(3), x),
        "one input for each of 2": lambda: ingot.dist.reduce_scatter([x, x], [x]),
        r"ranks are \[0, 1\], got dst=2": lambda: ingot.dist.reduce(x, 2),
        "gradient": lambda: ingot.dist.reduce(x.clone().requires_grad_(), 0),
        "premul_sum.factor. or one of": lambda: ingot.dist.all_reduce(x, dist.ReduceOp.BXOR),
    }.items():
        with pytest.raises(ingot.InputError, match=text):
            call()


def test_bad_arguments_are_refused_before_anything_is_sent(two):
    two.run(refusals)


def compiled(backend):
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    step = torch.compile(lambda x, factor: three_reductions(x, premul_sum(factor)), backend=counter, fullgraph=True)
    data, factor = everyones(8, 3), torch.zeros(1)
    for shift in (0.25, 3.0):
        check_three(step(data[rank], factor.fill_(rank + shift)), data, [r + shift for r in range(world)])
    assert counter.frame_count == 1
    for number in (0.5, 0.25, 3.0, 0.5):
        check_three(step(data[rank], number), data, [number] * world)
    step = torch.compile(three_reductions, backend=backend, fullgraph=True)
    for number in (0.5, 0.25):
        check_three(step(data[rank], premul_sum(number)), data, [number] * world)
    check_three(step(data[rank], dist.ReduceOp.SUM), data, [1] * world)
    check_three(step(data[rank], dist.ReduceOp.AVG), data, [1 / world] * world)


def test_it_compiles_whole_and_follows_its_factor(two):
    two.run(compiled, "aot_eager")


def coalesced():
    rank, world = dist.get_rank(), dist.get_world_size()
    data = [everyones(8, 3), everyones(4)]

    def scatter(a, b):
        return ingot.dist.reduce_scatter([a.new_empty(8 // world, 3), b.new_empty(4 // world)], [a, b], premul_sum(0.5))

    got = scatter(*(x[rank] for x in data))
    torch.testing.assert_close(got, [(x.sum(0) / 2).chunk(world)[rank] for x in data])
    graph = make_fx(scatter, tracing_mode="fake")(*(x[rank] for x in data)).graph
    names = [str(node.target) for node in graph.nodes]
    assert sum("reduce_scatter" in name for name in names) == 1
    assert not any("cat" in name.split(".") for name in names)


def test_a_coalesced_scatter_is_one_collective(ranks):
    ranks.run(coalesced)
