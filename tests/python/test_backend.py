"""`torch.compile(backend="ingot")` against eager PyTorch."""

import copy
import importlib.metadata
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree
from torch import Tensor, nn
from user_kernels import copy_2d_kernel, scale, scale_kernel

import ingot
from ingot._backend import build, runner
from ingot._compiler.triton.anywhere import launch


class Seen:
    """What the backend did: the ops that it left to PyTorch, and the plans that ran."""

    def __init__(self):
        self.runners = []

    @property
    def left(self):
        return {op for made in self.runners for op in made.left}

    @property
    def plans(self):
        return [plan for made in self.runners for segment in made.segments for plan in segment.plans]

    @property
    def calls(self):
        return [plan.model.stats()["calls"] for plan in self.plans]


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    torch.compiler.reset()
    found, make = Seen(), runner.Runner.__init__
    monkeypatch.setattr(runner.Runner, "__init__", lambda self, *a: (found.runners.append(self), make(self, *a))[1])
    return found


def ours(function, **options):
    ingot.op  # noqa: B018 (a checkout that is not installed offers the backend at the first use of a name)
    return torch.compile(function, backend="ingot", **({"fullgraph": True, "options": {"tune": False}} | options))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


@torch.no_grad()
def test_one_plan_serves_all_sizes_and_reads_live_weights(device, seen):
    model = Block().to(device)
    fast = ours(model, dynamic=True)
    for rows in (5, 70, 2):
        x = torch.randn(rows, 3, 16, device=device)
        agree(fast(x), model(x))
    model.up.weight.mul_(2)
    agree(fast(x), model(x))
    model.down.weight = nn.Parameter(torch.randn(16, 32, device=device))
    model.norm.bias.data = torch.randn(16, device=device)
    agree(fast(x), model(x))
    assert (seen.left, seen.calls) == (set(), [5])


def test_gradients_come_from_a_second_plan(device, seen):
    model = Block().to(device)
    reference, x = copy.deepcopy(model), torch.randn(6, 16, device=device, requires_grad=True)
    y, expected = ours(model)(x).mul_(2), reference(x) * 2
    agree(y, expected)
    agree(
        *(torch.autograd.grad(r.square().sum(), (x, *m.parameters())) for r, m in ((y, model), (expected, reference)))
    )
    assert (seen.left, seen.calls) == (set(), [1, 1])


def test_inputs_are_written_and_results_alias_as_in_eager_mode(device, seen):
    def step(x, total):
        total[1:].add_(x.sum(0)[1:])
        y = x.T * 2
        return x[1], y, y[:, :2], total, x.shape[0]

    x, total = torch.randn(4, 3, device=device), torch.randn(3, device=device)
    with torch.inference_mode():
        expected = step(x, kept := total.clone())
        got = ours(step)(x, total)
    agree((got, total), (expected, kept))
    assert [t.stride() for t in got[:4]] == [t.stride() for t in expected[:4]]
    assert [got[i].data_ptr() for i in (0, 2, 3)] == [x[1].data_ptr(), got[1].data_ptr(), total.data_ptr()]
    assert (seen.left, seen.calls) == (set(), [1])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.usefixtures("opaque_kernels")
def test_a_bare_kernel_sees_the_strides_that_it_saw_in_eager_mode(device, seen, dynamic):
    def step(x, whole):
        out = whole[:, 1 : 1 + x.shape[1]]
        copy_2d_kernel[(x.shape[0],)](x, out, *x.stride(), *out.stride(), x.shape[1], BLOCK=8)
        return scale(whole * 1, 0.5)

    fast = ours(step, dynamic=dynamic)
    for rows in (4, 10) if dynamic else (4,):
        x, whole = torch.randn(rows + 1, 14, device=device)[1:, ::2], torch.randn(rows + 2, 11, device=device)[2:]
        expected = whole.clone()
        expected[:, 1:8] = x + 1
        agree((fast(x, whole), whole), (expected / 2, expected))
    assert (seen.left, len(seen.plans)) == (set(), 1)


@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=[], restore_value=["first"])
@triton.jit
def overwrite_then_read(first, alias, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(first + at, at.to(tl.float32), at < n)
    tl.debug_barrier()
    tl.store(out + at, tl.load(alias + at, at < n) * 2, at < n)


def test_views_that_overlap_still_do_inside_an_autotuned_kernel(device, seen):
    def step(x):
        y, out = x + 1, torch.empty(18, device=x.device)
        overwrite_then_read[lambda meta: (triton.cdiv(18, meta["BLOCK"]),)](y[2:], y.view(2, 10).view(-1)[2:], out, 18)
        return out

    agree(ours(step, options={"cache": False})(torch.randn(20, device=device)), torch.arange(18.0, device=device) * 2)
    assert not seen.left


@ingot.op("test_backend::store", mutates=("keys", "values"))
def store(keys: Tensor, values: Tensor, row: Tensor) -> Tensor:
    keys[1], values[1] = row, -row
    return row


def test_an_op_writes_two_halves_of_one_cache(device, seen):
    cache, row = torch.randn(3, 2, 4, device=device), torch.randn(4, device=device)
    expected = cache.clone()
    expected[1, 0], expected[1, 1] = row, -row
    for function, given in (
        (lambda cache, row: store(*cache.unbind(1), row) + cache[1, 1], lambda cache: [cache]),
        (lambda k, v, row: store(k, v, row) + v[1], lambda cache: cache.unbind(1)),
    ):
        written = cache.clone()
        agree((ours(function)(*given(written), row), written), (torch.zeros_like(row), expected))
    assert not seen.left


@ingot.op("test_backend::bump", mutates=("counts",))
def bump(counts: Tensor, x: Tensor) -> Tensor:
    addresses.append(int(counts.data_ptr()))
    counts.add_(1)
    return torch.from_numpy(x.cpu().numpy() * 3).to(x.device)


addresses = []
bump.register_fake(lambda counts, x: torch.empty_like(x))


@ingot.op("test_backend::signed")
def signed(x: Tensor) -> Tensor:
    return x.clone() if x.sum() > 0 else -x


signed.register_fake(lambda x: torch.empty_like(x))


@ingot.op("test_backend::draw")
def draw(x: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.rand(x.shape, generator=generator, device=x.device)


def test_pytorch_runs_what_a_plan_cannot_hold(device, seen):
    def step(x, counts, generator):
        y = bump(counts, x.sin()) + draw(x, generator)
        return signed(y - 1) * counts

    fast = ours(step)
    for shift in (1.0, -1.0):
        x, counts = torch.rand(4, device=device) * shift, torch.ones(4, device=device)
        expected = step(x, counts.clone(), torch.Generator(device).manual_seed(3))
        agree((fast(x, counts, torch.Generator(device).manual_seed(3)), counts), (expected, torch.full_like(x, 2)))
        assert addresses[-1] == counts.data_ptr()
    names = {"test_backend.bump.default", "test_backend.draw.objects", "test_backend.signed.default"}
    assert seen.left == names
    assert seen.calls == [2, 2, 2]


def test_an_op_with_no_form_and_attention_s_gradient_are_left_to_pytorch(device, seen):
    def step(q):
        return torch.linalg.matrix_exp(nn.functional.scaled_dot_product_attention(q, q, q)).sum()

    q = torch.randn(1, 2, 8, 8, device=device, requires_grad=True)
    got, expected = ours(step)(q), step(q)
    agree((got, torch.autograd.grad(got, q)), (expected, torch.autograd.grad(expected, q)), 1e-3)
    assert any("attention" in op for op in seen.left)


def test_a_size_that_a_plan_refuses_gets_another(device, seen):
    @ingot.op("test_backend::by_size")
    def by_size(x: Tensor) -> Tensor:
        return x + 1 if x.shape[0] < 8 else x * 2

    by_size.register_fake(lambda x: torch.empty_like(x))
    fast = ours(lambda x: by_size(x), dynamic=True)
    for n in (3, 20, 4, 21):
        agree(fast(x := torch.randn(n, device=device)), by_size(x))
    assert seen.calls == [2, 2]


def test_values_steer_a_graph(device, seen):
    def step(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 2, (x,))[:n]

    fast = ours(step)
    for sign, n in ((1, 3), (-1, 5), (1, 0)):
        x, count = torch.rand(6, device=device) * sign, torch.tensor(n, device=device)
        agree(fast(x, count), (x + 1 if sign > 0 else x * 2)[:n])
    assert (seen.left, len(seen.plans)) == (set(), 1)


def test_the_cache_on_disk_knows_an_op_by_its_body(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    lowered, lower = [], build.compile_trace
    monkeypatch.setattr(build, "compile_trace", lambda *args, **kwargs: (lowered.append(1), lower(*args, **kwargs))[1])
    x = torch.randn(8, device=device)

    def run(factor):
        @ingot.op("test_backend::edited")
        def edited(x: Tensor) -> Tensor:
            out = torch.empty_like(x)
            launch(scale_kernel, (1,), x, out, factor, 8, BLOCK=8)
            return out

        torch.compiler.reset()
        agree(ours(lambda x: edited(x))(x), x * factor)
        return len(lowered)

    assert [run(2.0), run(2.0), run(3.0)] == [1, 1, 2]
    for package in tmp_path.rglob("*.ingot"):
        package.write_bytes(package.read_bytes()[:-9])
    assert run(2.0) == 3


def test_bad_options_are_named():
    for options, message in (({"options": {"tuning": 1}}, "no option 'tuning'"), ({"options": {"tune": 2}}, "tune")):
        torch.compiler.reset()
        with pytest.raises(Exception, match=message):
            ours(lambda x: x + 1, **options)(torch.ones(2))


def test_the_entry_point_needs_no_import():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="ingot"):
        pytest.skip("the distribution is not installed")
    code = "import torch; print(torch.compile(lambda x: x * 2, backend='ingot')(torch.ones(2)).tolist())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "[2.0, 2.0]"
