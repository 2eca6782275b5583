"""What a compiled graph takes on trust from ops and kernels: the values that they read, and what they write or draw."""

import concurrent.futures
import math
import queue
import types

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from user_kernels import scale_kernel

import ingot
import ingot.joint
from ingot._compiler.triton.anywhere import launch

X = torch.arange(4.0)
settings = types.ModuleType("settings")
settings.GAIN, settings.shift, settings.calls = tl.constexpr(2.0), 0, 0


@pytest.fixture(autouse=True)
def fresh_graphs():
    torch.compiler.reset()


def compiled(function, backend="ingot"):
    ingot.op  # noqa: B018
    return torch.compile(
        function, backend=backend, fullgraph=True, options={"tune": False} if backend == "ingot" else None
    )


@triton.jit
def helper(x):
    return x * settings.GAIN


@triton.jit
def other_helper(x):
    return x - 1


@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})
@triton.jit
def gained(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, helper(tl.load(x + at, at < n)), at < n)


@ingot.op("trusted::shifted")
def shifted(x: Tensor) -> Tensor:
    launch(gained, (1,), x, out := torch.empty_like(x), x.numel())
    return out + settings.shift


def bare(x):
    gained.fn[(1,)](x, out := torch.empty_like(x), 4, BLOCK=4)
    return out


@pytest.mark.parametrize("function", [bare, lambda x: shifted(x)], ids=["bare", "in an op"])
def test_a_kernels_constants_and_helpers_are_followed(function, monkeypatch):
    fast = compiled(function)
    assert torch.equal(fast(X), X * 2)
    monkeypatch.setattr(settings, "GAIN", tl.constexpr(3.0))
    assert torch.equal(fast(X), X * 3)
    monkeypatch.setitem(globals(), "helper", other_helper)
    assert torch.equal(fast(X), X - 1)


def test_what_an_ops_body_reads_is_followed_however_often_it_changes(monkeypatch):
    monkeypatch.setattr("ingot._backend.runner._MOST_CHANGES", 1)
    fast, step = compiled(lambda x: shifted(x)), ingot.joint.compile(shifted, (X,), passes=["ingot"])
    for shift in range(4):
        monkeypatch.setattr(settings, "shift", shift)
        assert torch.equal(fast(X), X * 2 + shift)
        assert shift > 1 or torch.equal(step(X), X * 2 + shift)


def test_a_body_that_changes_python_runs_at_each_call():
    @torch.library.custom_op("trusted::counted", mutates_args=())
    def counted(x: Tensor) -> Tensor:
        settings.calls += 1
        return x + settings.calls

    counted.register_fake(torch.empty_like)
    fast, before = compiled(lambda x: counted(x)), settings.calls
    assert [fast(X)[0].item() - before for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(("backend", "fake"), [("aot_eager", False), ("aot_eager", True), ("ingot", True)])
def test_a_kernels_undeclared_write_is_refused(backend, fake):
    @ingot.op("trusted::undeclared")
    def undeclared(x: Tensor, out: Tensor) -> Tensor:
        launch(gained, (1,), x, out[1:], x.numel())
        return x * 2

    if fake:
        undeclared.register_fake(lambda x, out: torch.empty_like(x))
    with pytest.raises(Exception, match=r"writes 'out', so mutates must name it|writes an argument that it does not"):
        compiled(lambda x: undeclared(x, out := torch.zeros(5)) + out[1:], backend)(X)


def test_looking_for_writes_fixes_no_size():
    graphs = []
    fast = torch.compile(lambda x: shifted(x), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    for size in (3, 9, 40):
        assert torch.equal(fast(x := torch.randn(size)), x * 2)
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", "ingot"])
def test_a_random_op_with_a_fake_is_not_recomputed_with_other_numbers(backend):
    @ingot.op("trusted::noise")
    def noise(x: Tensor) -> Tensor:
        return torch.rand_like(x)

    noise.register_fake(torch.empty_like)
    fast = compiled(lambda x: checkpoint(lambda x: x * noise(x.detach()), x, use_reentrant=False), backend)
    with pytest.raises(ingot.ExportError, match="draws random numbers"):
        fast(X.clone().requires_grad_()).sum().backward()


class Counter:
    def __init__(self):
        self.calls, self.width = 0, 2


@ingot.op("trusted::head")
def head(x: Tensor, counter: Counter) -> Tensor:
    counter.calls += 1
    return x[: counter.width] * counter.calls


def test_an_objects_number_may_not_change_a_shape():
    fast, counter = compiled(lambda x, c: head(x, c) * c.width, "aot_eager"), Counter()
    assert [fast(X, counter).tolist() for _ in range(2)] == [[0, 2], [0, 4]]
    fast = compiled(lambda x, c: (y := head(x, c)) * len(y), "aot_eager")
    fast(X, counter)
    counter.width = 3
    with pytest.raises(ingot.InputError, match=r"gives \[\[3\]\] where its graph expects \[\[2\]\].*Counter.width"):
        fast(X, counter)


def test_a_number_that_an_op_changes_may_be_read_only_before_it():
    before, counter = compiled(lambda x, c: c.calls + head(x, c), "aot_eager"), Counter()
    assert [before(X, counter).tolist() for _ in range(2)] == [[0, 1], [1, 3]]
    with pytest.raises(ingot.InputError, match=r"changes Counter\.calls, which the compiled function reads afterwards"):
        compiled(lambda x, c: head(x, c) + c.calls, "aot_eager")(X, counter)


def looks():
    """What a compilation replaces for itself."""
    found = [getattr(torch.cuda, name) for name in ("synchronize", "current_stream", "get_device_properties")]
    found += [torch.cuda.is_available(), torch.manual_seed, torch.compiler.is_compiling(), math.sqrt, math.log2]
    found += [triton.JITFunction.run, triton.runtime.Autotuner.run, triton.next_power_of_2.fn]
    found += [torch.nn.Module.__call__, torch.nn.Linear.__getattribute__, torch.nn.Linear.__setattr__]
    return [*found, launch(scale_kernel, (1,), X, out := torch.empty(4), 2.0, 4, BLOCK=4), out.tolist()]


@pytest.mark.parametrize("by", ["backend", "joint"])
def test_other_threads_see_no_patch_of_a_compilation(by):
    seen, expected = queue.SimpleQueue(), looks()

    @ingot.op("trusted::looking")
    def looking(x: Tensor) -> Tensor:
        pool.submit(lambda: seen.put(looks())).result()
        return x + 1

    class Looking(torch.nn.Linear):
        def forward(self, x):
            pool.submit(lambda: seen.put(looks())).result()
            # The first trace fails here, and the second pretends to be Dynamo's.
            return super().forward(x) if torch.compiler.is_compiling() or x.sum() else x

    looking.register_fake(torch.empty_like)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        if by == "joint":
            ingot.joint.compile(Looking(4, 4), (X,))
        else:
            assert torch.equal(compiled(lambda x: looking(x))(X), X + 1)
    assert not seen.empty()
    while not seen.empty():
        assert seen.get() == expected
