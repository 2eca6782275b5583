"""Packages with collectives. One process exports each with a fake group, and gloo ranks then compare it with eager."""

import concurrent.futures
import contextlib
import json
import logging
import re
import signal
import types
from unittest import mock

import exporting
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from packages import command
from ranks import Ranks
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import ingot
import ingot.dist
from ingot._backend.entry import compile_graph
from ingot._compiler.capture import collectives
from ingot._runtime import connect, routes, world
from ingot._torch.collective_ops import translate
from ingot.dist import premul_sum


@contextlib.contextmanager
def fake_world(size, rank=0):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def own(*shape, dtype=torch.float32):
    """Other numbers on each rank."""
    return torch.randn(dist.get_world_size(), *shape)[dist.get_rank()].to(dtype, copy=True)


def steps_of(path, entry=0):
    return exporting.plan_of(path, "cpu")["entries"][entry]["variants"][0]["steps"]


def functional_forms(x, y):
    group = dist.group.WORLD
    return (
        functional.all_reduce(x, "max", group),
        functional.all_gather_tensor(x, 1, group),
        functional.reduce_scatter_tensor(y, "avg", 0, group),
        functional.all_to_all_single(y.T.contiguous(), None, None, group),
        functional.broadcast(x[1:], 1, group),
        functional.all_reduce(x > 0, "sum", group),
        *functional.all_reduce_coalesced([x, y], "sum", group),
        *functional.all_gather_into_tensor_coalesced([x, y], group),
    )


def plain_forms(x, y):
    pieces, gathered, swapped = [torch.empty_like(x) for _ in range(2)], y.new_empty(8, 4), torch.empty_like(y)
    scattered, listed = y.new_empty(2, 4), y.new_empty(2, 4)
    dist.all_gather(pieces, x)
    dist.all_gather_into_tensor(gathered, y)
    dist.reduce_scatter_tensor(scattered, y, dist.ReduceOp.MIN)
    dist.reduce_scatter(listed, list(y.chunk(2)))
    dist.all_to_all_single(swapped, y)
    dist.all_reduce(x, async_op=True).wait()
    dist.broadcast(y, 1)
    return *pieces, gathered, scattered, listed, swapped


def premultiplied(x, y, factor):
    pieces = [x.new_empty(x.shape[0], 2), y.new_empty(2, 4)]
    return (
        ingot.dist.all_reduce(x.clone(), premul_sum(factor)),
        ingot.dist.all_reduce(y.bfloat16(), premul_sum(0.5)),
        ingot.dist.reduce(y.clone(), 1, premul_sum(0.3)),
        *ingot.dist.reduce_scatter(pieces, [x, y], premul_sum(0.25)),
        ingot.dist.reduce(y, 0, premul_sum(factor)),
    )


def routed_by_data(x, counts):
    """As a mixture of experts does: the ranks first tell one another how many rows they will send."""
    incoming = functional.all_to_all_single(counts, None, None, dist.group.WORLD)
    return functional.all_to_all_single(x, incoming.tolist(), counts.tolist(), dist.group.WORLD)


def in_a_branch(x, flag):
    functional.all_reduce(x, "min", dist.group.WORLD)
    return torch.cond(flag, lambda x: functional.all_reduce(x, "sum", dist.group.WORLD), torch.neg, (x,))


ENTRIES = {f.__name__: f for f in (functional_forms, plain_forms, premultiplied, routed_by_data, in_a_branch)}


def arguments(name, rows):
    x, y = own(rows, 4), own(4, 4)
    sent = rows // 3 + dist.get_rank()
    rest = {
        "premultiplied": (y, own(1)),
        "routed_by_data": (torch.tensor([sent, rows - sent]),),
        "in_a_branch": (torch.tensor(rows > 5),),
    }
    return x, *rest.get(name, (y,))


@pytest.fixture(scope="module")
def pair_package(tmp_path_factory):
    path = tmp_path_factory.mktemp("collectives") / "pair.ingot"
    with fake_world(2):
        examples = {name: arguments(name, 6) for name in ENTRIES}
        rows = {0: exporting.dim(low=3, high=64)}
        shapes = {name: (rows, *[None] * (len(given) - 1)) for name, given in examples.items()}
        report = ingot.export(ENTRIES, examples, path, shapes, ["cpu"], tune=False)
    assert report.targets["cpu"].executed
    return path


def agrees_with_eager(path, name):
    model = ingot.load(path, "cpu")
    for rows in (7, 3):
        given = arguments(name, rows)
        copies = [x.clone() for x in given]
        got = model.entry(name)(*given)
        if name == "in_a_branch":
            expected = ingot.dist.all_reduce(copies[0].clone()) if copies[1] else -copies[0]
        else:
            expected = torch.utils._pytree.tree_map(torch.clone, ENTRIES[name](*copies))
        torch.testing.assert_close((got, given), (expected, copies))


@pytest.mark.parametrize("name", ENTRIES)
def test_each_collective_agrees_with_eager(two, pair_package, name):
    two.run(agrees_with_eager, pair_package, name)


def test_a_factor_is_left_to_the_collective_and_a_coalesced_scatter_is_one_step(pair_package):
    steps = steps_of(pair_package, list(ENTRIES).index("premultiplied"))
    found = [(s["kind"], len(s["transfers"]), *s["factor"]) for s in steps if s["op"] == "collective"]
    assert found == [
        ("all_reduce", 1, "operand"),
        ("all_reduce", 1, "value"),
        ("reduce", 1, "value"),
        ("reduce_scatter", 2, "value"),
        ("reduce", 1, "operand"),
    ]


def unlike_on_each_rank(x, y, scale):
    """The ranks agree on their collectives, and on nothing around them."""
    rank = dist.get_rank()
    plain = x * scale if rank else x * scale + y
    dist.all_reduce(plain)
    scaled = torch.ops.aten.mul.Scalar(x, 0.5) if rank else x.clone()
    dist.all_reduce(scaled)
    pieces = [x.new_empty(3), y.new_empty(3)]
    return (
        plain,
        scaled,
        ingot.dist.all_reduce(x.clone(), premul_sum(1 / 3 if rank else 0)),
        ingot.dist.all_reduce(x.float(), premul_sum(scale if rank else 1)),
        ingot.dist.reduce(y.half(), 0, premul_sum(0.75 if rank else 1e-9)),
        *ingot.dist.reduce_scatter(pieces, [x, y if rank else y.flip(0)], premul_sum(rank + 1)),
    )


def with_a_plan_of_its_own(folder):
    path = folder / f"{dist.get_rank()}.ingot"
    given = own(6, dtype=torch.bfloat16), own(6, dtype=torch.bfloat16), own(1, dtype=torch.bfloat16)[0]
    ingot.export(unlike_on_each_rank, given, path, targets=["cpu"], tune=False)
    expected = unlike_on_each_rank(*given)
    exporting.agree(ingot.load(path, "cpu")(*given), expected, 3e-2)

    torch.compiler.reset()
    step = torch.compile(unlike_on_each_rank, backend=compile_graph, fullgraph=True, options={"tune": False})
    with mock.patch.object(routes.Grouped, "_start", autospec=True, side_effect=routes.Grouped._start) as started:
        exporting.agree(step(*given), expected, 3e-2)
    factors = [step.get("factor") for step in steps_of(path) if step["op"] == "collective"]
    return [factor is not None for factor in factors], [call.args[-1] for call in started.call_args_list]


def test_ranks_agree_on_the_op_whatever_their_factors_and_their_other_code(two, tmp_path):
    found = two.run(with_a_plan_of_its_own, tmp_path)
    for exported, compiled in found:
        assert exported == [factor is not None for factor in compiled] == [False, False, True, True, True, True]
    # A number that NCCL would round is left to a kernel.
    assert [(compiled[2], *compiled[4:]) for _, compiled in found] == [(1, 1, 1), (1, 0.75, 2)]


def test_a_collective_whose_result_is_unused_still_runs(pair_package):
    steps = steps_of(pair_package, list(ENTRIES).index("in_a_branch"))
    assert [step["reduction"] for step in steps if step["op"] == "collective"] == ["min"]


class Sharded(torch.nn.Module):
    """Its weights are split over `dp` and gathered for use, and its products are summed over `tp`."""

    def __init__(self, mesh):
        super().__init__()
        self.dp, self.tp = mesh.get_group("dp"), mesh.get_group("tp")
        self.shards = torch.nn.ParameterList(own(8, 16) / 4 for _ in range(3))

    def forward(self, x):
        for shard in self.shards:
            x = x @ functional.all_gather_tensor(shard, 0, self.dp)
        return functional.all_reduce(x, "sum", self.tp)


def new_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


@pytest.fixture(scope="module")
def mesh_package(tmp_path_factory):
    path = tmp_path_factory.mktemp("collectives") / "mesh.ingot"
    with fake_world(4):
        ingot.export(Sharded(new_mesh()), (torch.randn(4, 16),), path, targets=["cpu"], tune=False)
    return path


def on_a_mesh(path):
    with pytest.raises(ingot.InputError, match=r"'dp' needs a process group of the ranks \[[01], [23]\]"):
        ingot.load(path, "cpu")
    mesh = new_mesh()
    with pytest.raises(ingot.InputError, match=r"expected the ranks .* for 'dp'"):
        ingot.load(path, "cpu", groups={"dp": mesh["tp"]})
    with pytest.raises(ingot.InputError, match=r"names 'pp', but .* \['dp', 'tp'\]"):
        ingot.load(path, "cpu", groups={"pp": mesh["tp"]})
    module, x = Sharded(mesh).requires_grad_(False), own(4, 16)
    for groups in (None, {"tp": mesh["tp"]}):
        model = ingot.load(path, "cpu", groups=groups)
        model.update_weights(module.state_dict())
        exporting.agree(model(x), module(x).detach().clone())


def test_one_package_serves_every_rank_of_a_mesh(four, mesh_package):
    assert exporting.plan_of(mesh_package, "cpu")["world"] == {
        "size": 4,
        "communicators": [{"name": "dp", "groups": [[0, 2], [1, 3]]}, {"name": "tp", "groups": [[0, 1], [2, 3]]}],
    }
    four.run(on_a_mesh, mesh_package)


def test_each_gather_starts_one_product_ahead(mesh_package):
    kinds = [step.get("kind", step["op"]) for step in steps_of(mesh_package)]
    assert kinds == ["all_gather", "all_gather", "launch", "all_gather", "launch", "launch", "all_reduce"]


def in_a_larger_world(path):
    with pytest.raises(ingot.PackageError, match=r"a world of 2 rank\(s\), but this one has 4"):
        ingot.load(path, "cpu")
    pairs = new_mesh()["dp"]
    x = own(6, 4)
    got = ingot.load(path, "cpu", groups={"world": pairs}).in_a_branch(x, torch.tensor(True))
    exporting.agree(got, ingot.dist.all_reduce(x, group=pairs))


def test_another_world_is_refused_unless_a_group_stands_for_it(pair_package):
    with Ranks(4) as ranks:
        ranks.run(in_a_larger_world, pair_package)
    with pytest.raises(ingot.InputError, match="init_process_group"):
        ingot.load(pair_package, "cpu")


def own_row(x):
    total = ingot.dist.all_reduce(x[dist.get_rank()].abs(), premul_sum(0.5))
    # To follow this branch, export runs the tape so far, with its collective.
    return total if torch.equal(total, x[0].abs()) else -total


def for_rank_zero(path):
    if dist.get_rank() == 0:
        # The other rank takes no part in the export, nor in loading.
        ingot.export(own_row, (own(2, 4),), path, targets=["cpu"])
        ingot.load(path, "cpu")
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(ingot.PackageError, match="for rank 0 alone, but this is rank 1"):
            ingot.load(path, "cpu")


def test_a_model_that_asks_for_its_rank_serves_only_that_rank(two, tmp_path):
    two.run(for_rank_zero, tmp_path / "own.ingot")


def test_the_rank_counts_in_an_entry_with_no_collective(tmp_path):
    entries = {
        "own": lambda x: x + dist.get_rank(),
        "summed": lambda x: functional.all_reduce(x, "sum", dist.group.WORLD),
    }
    examples, path = dict.fromkeys(entries, (torch.randn(3),)), tmp_path / "model.ingot"
    with fake_world(2):
        ingot.export(entries, examples, path, targets=["cpu"])
        assert exporting.plan_of(path, "cpu")["world"]["rank"] == 0


def with_no_collective(folder):
    x = torch.ones(3)
    exporting.agree(ingot.load(folder / "size.ingot", "cpu")(x), x / 2)
    exporting.agree(ingot.load(folder / "neither.ingot", "cpu")(x), x)
    with pytest.raises(ingot.PackageError, match=r"a world of 1 rank\(s\), but this one has 2"):
        ingot.load(folder / "alone.ingot", "cpu")
    if dist.get_rank() == 1:
        exporting.agree(ingot.load(folder / "rank.ingot", "cpu")(x), x + 1)
    else:
        with pytest.raises(ingot.PackageError, match="for rank 1 alone, but this is rank 0"):
            ingot.load(folder / "rank.ingot", "cpu")


def test_a_model_with_no_collective_serves_only_the_rank_and_the_world_that_it_asked_about(two, tmp_path):
    def export(name, function):
        ingot.export(function, (torch.randn(3),), tmp_path / f"{name}.ingot", targets=["cpu"], tune=False)

    with fake_world(2, rank=1):
        export("rank", lambda x: x + dist.get_rank())
        export("size", lambda x: x / dist.get_world_size())
        export("neither", torch.relu)
    with fake_world(1):
        export("alone", lambda x: x / dist.get_world_size())
    two.run(with_no_collective, tmp_path)
    exporting.agree(ingot.load(tmp_path / "alone.ingot", "cpu")(torch.ones(3)), torch.ones(3))
    with pytest.raises(ingot.InputError, match=r"its place in a world of 2 .*init_process_group"):
        ingot.load(tmp_path / "size.ingot", "cpu")


class Share(torch.nn.Module):
    def __init__(self, rank, lora_rank):
        super().__init__()
        self.parallel, self.lora_rank, self.local_rank = types.SimpleNamespace(tp_rank=rank), lora_rank, dist.get_rank()

    def forward(self, x):
        row = x[0] if self.parallel.tp_rank is None else x[self.parallel.tp_rank]
        return functional.all_reduce(row / self.lora_rank, "sum", dist.group.WORLD)


def test_a_rank_that_was_stored_earlier_counts_if_the_call_reads_it(tmp_path):
    def rank_of(model):
        ingot.export(model.eval(), (torch.randn(4, 3),), tmp_path / "model.ingot", targets=["cpu"], validate=False)
        return exporting.plan_of(tmp_path / "model.ingot", "cpu")["world"].get("rank")

    with fake_world(4, rank=3):
        assert rank_of(Share(new_mesh().get_local_rank("tp"), 8)) == 3
        assert rank_of(Share(None, 8)) is None


def test_another_thread_that_asks_for_its_rank_is_not_the_model_asking():
    recorder = mock.Mock(asked_rank=False)
    with fake_world(2, rank=1), collectives.watching_rank(recorder), concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: dist.get_rank()).result() == 1
    assert not recorder.asked_rank


def test_a_log_line_with_the_rank_is_not_the_model_asking():
    recorder = mock.Mock(asked_rank=False)
    with fake_world(2):
        mesh = init_device_mesh("cpu", (2,))
        with collectives.watching_rank(recorder):
            line = logging.makeLogRecord({"name": "torch", "levelname": "INFO"})
            assert "[rank0]" in torch._logging._internal.TorchLogsFormatter().format(line)
            assert not recorder.asked_rank
            mesh.get_local_rank()
    assert recorder.asked_rank


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: dist.send(x, 1), "c10d.send.* cannot be packaged"),
        (lambda x: dist.all_reduce(x.short()), "no 'sum' of torch.int16"),
        (lambda x: dist.all_reduce(x.int(), dist.ReduceOp.BOR), "no 'bor' of torch.int32"),
        (lambda x: dist.all_reduce(x, dist._make_nccl_premul_sum(0.5)), "use ingot.dist.premul_sum"),
    ],
)
def test_what_a_package_cannot_do_fails_at_export(tmp_path, function, text):
    with fake_world(2), pytest.raises(ingot.ExportError, match=f"test_dist_export.py:.*{text}"):
        ingot.export(function, (torch.ones(4),), tmp_path / "model.ingot", targets=["cpu"])


def rarer_forms():
    """Each op is put in terms of one exchange of flat data, as a plan would run it."""

    def perform(collective, sends, receives):
        counts = list(collective.receive_counts), list(collective.send_counts)
        dist.all_to_all_single(receives[0].view(-1), sends[0].view(-1), *counts)

    rank, everyones = dist.get_rank(), torch.randn(2, 3, 4, dtype=torch.complex64)
    arguments = everyones[rank], 0, 1, dist.group.WORLD.group_name
    moved = translate(torch.ops._dtensor.shard_dim_alltoall.default, arguments, {}, perform)
    assert torch.equal(moved, everyones.reshape(6, 4).chunk(2, 1)[rank])

    outputs = [torch.empty(rank + 1, 4) for _ in range(2)]
    arguments = outputs, list(everyones[rank].real.split([1, 2])), dist.group.WORLD
    translate(torch.ops.c10d.alltoall_.default, arguments, {}, perform)
    torch.testing.assert_close(outputs, [data.real.split([1, 2])[rank] for data in everyones])


def test_resharding_and_lists_become_one_all_to_all(two):
    two.run(rarer_forms)


def test_a_group_is_repeated_across_the_world_only_where_that_fits():
    assert world.tiling([5, 7], 8) == ((0, 2), (1, 3), (4, 6), (5, 7))
    assert world.tiling([3, 2], 4) == ((1, 0), (3, 2))
    assert world.tiling([0, 3], 4) == ((0, 3),)
    assert world.tiling([1, 2], 4) == ((1, 2),)


ONE_EACH = {
    "all_reduce": lambda x: dist.all_reduce(x),
    "reduce": lambda x: dist.reduce(x, 0),
    "broadcast": lambda x: dist.broadcast(x, 1),
    "all_gather": lambda x: dist.all_gather_into_tensor(x.new_empty(8), x),
    "reduce_scatter": lambda x: dist.reduce_scatter_tensor(x.new_empty(2), x),
    "all_to_all": lambda x: dist.all_to_all_single(x.new_empty(4), x),
}


def with_a_silent_peer(path):
    for name in ONE_EACH:
        group = dist.new_group()
        if dist.get_rank() == 0:
            call = ingot.load(path, "cpu", groups={"world": group}, timeout=0.1).entry(name)
            with pytest.raises(
                ingot.DeviceError, match=rf"step '{name}' \(test_dist_export.py:\d+\) on 'world'.* 100ms"
            ):
                call(torch.ones(4))
            with pytest.raises(ingot.DeviceError, match="can't be used again"):
                call(torch.ones(4))
        dist.barrier()


def test_a_peer_that_never_answers_gives_an_error_at_the_timeout(two, tmp_path):
    with fake_world(2):
        ingot.export(ONE_EACH, dict.fromkeys(ONE_EACH, (torch.ones(4),)), tmp_path / "each.ingot", targets=["cpu"])
    two.run(with_a_silent_peer, tmp_path / "each.ingot")


def compiled_by_the_backend():
    torch.compiler.reset()
    step = torch.compile(premultiplied, backend=compile_graph, fullgraph=True, options={"tune": False})
    given = arguments("premultiplied", 6)
    copies = [x.clone() for x in given]
    with mock.patch.object(routes.Grouped, "start", autospec=True, side_effect=routes.Grouped.start) as started:
        torch.testing.assert_close((step(*given), given), (premultiplied(*copies), copies))
    assert started.call_count == 5


def test_the_backend_puts_collectives_in_its_plan(two):
    two.run(compiled_by_the_backend)


def making_nccl_communicators():
    runtime = mock.Mock(device=lambda: "cuda:0")
    with mock.patch.object(connect._core, "Communicator") as made:
        made.new_nccl_id.side_effect = [b"first\0id", b"second"]
        made.nccl.return_value.failed.side_effect = [False, True]
        group = dist.new_group()
        for _ in range(3):
            connect._nccl(runtime, group, 600.0)
    return [call.args[1:4] for call in made.nccl.call_args_list]


def test_ranks_agree_on_an_nccl_id_and_share_its_communicator_until_it_fails(two):
    assert two.run(making_nccl_communicators) == [[(r, 2, b"first\0id"), (r, 2, b"second")] for r in range(2)]


def with_a_dying_peer(path):
    model = ingot.load(path, "cpu", timeout=300)
    dist.barrier()
    if dist.get_rank() == 1:
        # The process must answer the test first, so it ends a moment later.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, 1.0)
        return
    with pytest.raises(ingot.DeviceError, match="on 'world'"):
        model.functional_forms(*arguments("functional_forms", 6))


def test_a_peer_that_dies_gives_an_error(pair_package):
    with Ranks(2) as ranks:
        ranks.run(with_a_dying_peer, pair_package)


def test_the_command_shows_collectives(mesh_package, pair_package, tmp_path):
    listed = command("inspect", mesh_package).stdout
    assert "communicator dp: [0, 2], [1, 3]" in listed
    assert "- float32[64] over tp, sum" in listed
    assert "sum of each rank's data times 0.25" in command("inspect", pair_package).stdout

    drawn = command("graph", mesh_package).stdout
    edges = {tuple(map(int, edge)) for edge in re.findall(r"n(\d+) -> n(\d+)", drawn)}
    assert drawn.count("box3d") == 4
    assert {(0, 1), (0, 2), (1, 4)} <= edges
    assert (1, 2) not in edges

    save_file({"x": torch.randn(4, 16)}, tmp_path / "in.safetensors")
    given = ("--inputs", tmp_path / "in.safetensors", "--device", "cpu")
    timed = command("profile", mesh_package, *given, "--json")
    assert [step["op"] for step in json.loads(timed.stdout)["steps"]].count("collective") == 4
    assert "no other ranks" in timed.stderr
    assert "'dp' is not connected" in command("run", mesh_package, *given, "--outputs", tmp_path / "out").stderr
