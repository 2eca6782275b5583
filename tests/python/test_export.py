"""The main job: a model becomes a package, and bad requests are refused."""

import collections
import dataclasses

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled, dim, plan_of, target
from safetensors import safe_open
from torch import nn
from user_kernels import scale

import ingot


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(12, 20), nn.Linear(20, 5)

    def forward(self, x):
        return self.second(scale(self.first(x).relu(), 3.0)).tanh()

    def reference(self, x):
        return self.second(self.first(x).relu() * 3).tanh()


@pytest.mark.usefixtures("opaque_kernels")
def test_kernels_and_aten_ops_run_at_every_size(tmp_path, device):
    model = Small().to(device)
    shapes = ({0: dim("batch", 0, 300)},)
    report = ingot.export(model, (torch.randn(4, 12, device=device),), tmp_path / "m.ingot", shapes, tune=False)
    assert report.sizes == {"batch": (0, 300)}
    assert report.bytes == (tmp_path / "m.ingot").stat().st_size
    assert "scale_kernel" in report.kernels
    assert report.targets[target(device)].executed
    assert report.max_error < 1e-4
    package = ingot.load(tmp_path / "m.ingot", device)
    for batch in (0, 1, 2, 17, 300):
        x = torch.randn(batch, 12, device=device)
        agree(package(x), model.reference(x))
    with pytest.raises(ingot.InputError, match=r"(?s)x.*301"):
        package(torch.randn(301, 12, device=device))


@pytest.mark.usefixtures("opaque_kernels")
def test_builds_for_absent_gpus(tmp_path):
    report = ingot.export(Small(), (torch.randn(4, 12),), tmp_path / "m.ingot", targets=["sm_80", "sm_100"], tune=False)
    assert list(report.targets) == ["sm_80", "sm_100"]
    assert not report.targets["sm_100"].executed
    assert all(kernel["ptx"] for kernel in plan_of(tmp_path / "m.ingot", "sm_80")["kernels"])
    with pytest.raises(ingot.Error, match=r"(?s)sm_80.*sm_100"):
        ingot.load(tmp_path / "m.ingot", "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("libraries", [[], None])
def test_matmuls(tmp_path, device, dtype, libraries):
    if device == "cpu" and libraries is None:
        pytest.skip("the CPU device has no libraries")

    def matmuls(a, b, c, batched):
        return (
            a @ b,
            torch.addmm(c, a, b).relu(),
            torch.addmm(a[:, :1], a, b, beta=0.5, alpha=-2),
            a.T @ a,
            torch.baddbmm(c[:7], batched, batched.transpose(1, 2)),
            b.T @ b[:, 3:8] + 1,
            a @ b[:, 8:],
        )

    def inputs(rows):
        shapes = ((rows, 1040), (1040, 520), (520,), (rows, 7, 9))
        return tuple(torch.randn(shape, device=device).to(dtype) / 8 for shape in shapes)

    def check(package, count):
        given = inputs(count)
        for got, expected in zip(package(*given), matmuls(*(x.double() for x in given)), strict=True):
            agree(got.double(), expected, 1e-4 if dtype == torch.float32 else 2e-2)

    def uses_library():
        return "cublaslt" in str(plan_of(tmp_path / "model.ingot", target(device)))

    rows = {0: dim()}
    package = compiled(matmuls, inputs(5), tmp_path, device, (rows, None, None, rows), libraries=libraries)
    for count in (1, 33, 70 if device == "cpu" else 2500):
        check(package, count)
    # Where sizes vary, the library's query at each new one would cost 16-bit matmuls more than it gains.
    assert uses_library() == (libraries is None and dtype == torch.float32)
    if libraries is None:
        check(compiled(matmuls, inputs(2500), tmp_path, device), 2500)
        assert uses_library()


Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Scores:
    total: torch.Tensor
    count: int


def test_nested_arguments_keywords_and_scalars(tmp_path, device):
    def model(batch, pair, shift, *, gain=1.0, mode="sum"):
        total = batch["x"] * gain + batch["more"][0] + pair.high - pair.low + shift
        return {"scores": Scores(total, total.shape[0] * 2), "both": (Pair(total[0], pair.low), None), "mode": mode}

    def inputs(n):
        x, more, low, high = torch.randn(4, n, device=device)
        return {"x": x, "more": [more]}, Pair(low, high)

    n = {0: dim()}
    example = dict(zip(("batch", "pair"), inputs(4), strict=True), shift=3, gain=0.5)
    package = compiled(model, example, tmp_path, device, {"batch": {"x": n, "more": [n]}, "pair": Pair(n, n)})
    for keywords in ({"shift": -7, "gain": 0.3}, {"shift": 1}):
        given = inputs(9)
        got, expected = package(*given, **keywords), model(*given, **keywords)
        agree(got["scores"].total, expected["scores"].total)
        agree(got["both"][0], expected["both"][0])
        assert (got["scores"].count, got["both"][1], got["mode"]) == (18, None, "sum")
    with pytest.raises(ingot.InputError, match="mode"):
        package(*inputs(2), 1, mode="mean")


def test_examples_may_differ_in_dtype_and_none(tmp_path, device):
    def model(x, bias=None):
        return scale(x) if bias is None else scale(x) + bias

    x, bias = torch.randn(2, 6, device=device)
    package = compiled(model, [(x,), (x.half(), bias.half())], tmp_path, device)
    agree(package(x + 1), (x + 1) * 2)
    agree(package(x.half(), x.half()), x.half() * 3, 1e-2)
    with pytest.raises(ingot.InputError):
        package(x.double())


def test_a_default_that_one_example_leaves_out_still_varies(tmp_path, device):
    x = torch.randn(3, device=device)
    package = compiled(lambda x, gain=2.0: x * gain, [(x,), (x, 2.0)], tmp_path, device)
    agree((package(x), package(x, gain=5.0)), (x * 2, x * 5))


def automatically(x):
    found = torch.export.AdditionalInputs()
    found.add((x, x))
    found.add((x[1:], x[1:]))
    return found


@pytest.mark.parametrize("shapes", [lambda x: (({0: dim()},) * 2,), lambda x: ({0: dim()},) * 2, automatically])
def test_forms_of_dynamic_shapes_for_starred_arguments(tmp_path, device, shapes):
    x = torch.randn(9, device=device)
    package = compiled(lambda *xs: xs[0] - xs[1], (x[:4], x[4:8]), tmp_path, device, shapes(x[:4]))
    agree(package(x, x * 3), x * -2)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.head = nn.Linear(4, 10, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.zeros(4))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def add(self, ids):
        self.seen += self.embed(ids).sum(0)
        self.calls = self.calls + 1
        return self.seen

    def guess(self):
        return self.head(self.seen / self.calls)


def test_entries_share_tied_weights_and_state(tmp_path, device):
    model = Counter().to(device).requires_grad_(False)
    ids = torch.tensor([1, 2, 3], device=device)
    model.add(ids)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    entries = {"add": model.add, "guess": model.guess}
    package = compiled(entries, {"add": (ids,), "guess": ()}, tmp_path, device, {"add": ({0: dim()},)})
    agree(model.state_dict(), before, 0)
    with safe_open(tmp_path / "model.ingot", "pt") as stored:
        assert {name for name in stored.keys() if "/" not in name} == {"embed.weight", "seen", "calls"}  # noqa: SIM118
    fresh, first_guess = package.new_state(), model.guess()
    kept = []
    for count in (1, 5, 2):
        ids = torch.randint(10, (count,), device=device)
        kept.append((package.add(ids), model.add(ids).clone()))
        agree(package.guess(), model.guess())
    for got, expected in kept:
        agree(got, expected)
    agree(fresh.guess(), first_guess)


@pytest.mark.usefixtures("opaque_kernels")
def test_written_inputs_and_aliased_outputs(tmp_path, device):
    def model(x, y):
        x[1:].mul_(2)
        scale(y, 3.0, out=y)
        z = x + y
        return z, z, z[1:], x, y.view(2, 3).T

    x, y = torch.randn(2, 6, device=device)
    original = x.clone(), y.clone()
    package = compiled(model, (x, y), tmp_path, device)
    agree((x, y), original, 0)
    results = package(x, y)
    original[0][1:] *= 2
    agree((x, y), (original[0], original[1] * 3))
    agree(results, (x + y, x + y, (x + y)[1:], x, y.view(2, 3).T))


def test_foreach_ops(tmp_path, device):
    def model(x, y, z):
        return torch._foreach_add([x, y, z, y * 2], [x, y.cos(), z, y], alpha=2)

    def inputs(n):
        return torch.randn(n, device=device), torch.randn(3, 1500, device=device), torch.randn(7, device=device)

    package, given = compiled(model, inputs(5), tmp_path, device, ({0: dim()}, None, None)), inputs(3000)
    agree(package(*given), model(*given))


@pytest.mark.parametrize("optimize", [True, False])
def test_activations_and_residuals_after_matmuls(tmp_path, device, optimize):
    first, second, third = (nn.Linear(520, 520).to(device).requires_grad_(False) for _ in range(3))

    def model(x):
        y = (
            nn.functional.gelu(first(x))
            + nn.functional.silu(second(x))
            + nn.functional.gelu(third(x), approximate="tanh")
        )
        return x + y @ first.weight, nn.functional.silu(y)

    package = compiled(
        model, (torch.randn(2, 3, 520, device=device),), tmp_path, device, ({1: dim()},), optimize=optimize
    )
    for rows in (1, 40 if device == "cpu" else 3000):
        x = torch.randn(2, rows, 520, device=device)
        agree(package(x), model(x))


def test_inputs_can_be_swapped_and_transposed_in_place(tmp_path, device):
    def model(x, y, square):
        kept = x.clone()
        x.copy_(y)
        y.copy_(kept)
        square.copy_(square.T.clone())

    given = tuple(torch.randn(70, 70, device=device) for _ in range(3))
    expected = given[1].clone(), given[0].clone(), given[2].T.clone()
    compiled(model, given, tmp_path, device)(*given)
    agree(given, expected, 0)


@pytest.mark.parametrize(
    "convert", [lambda m, x: torch.export.export(m, (x,)), lambda m, x: torch.fx.symbolic_trace(m)]
)
def test_exported_programs_and_graph_modules(tmp_path, device, convert):
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8)).to(device)
    x = torch.randn(3, 4, device=device)
    agree(compiled(convert(model, x), (x,), tmp_path, device)(x * 2), model(x * 2))


def test_weights_in_a_separate_file(tmp_path, device):
    model, x = Small().to(device), torch.randn(2, 12, device=device)
    package = compiled(model, (x,), tmp_path, device, weights=tmp_path / "w.safetensors")
    agree(package(x), model.reference(x))
    with safe_open(tmp_path / "w.safetensors", "pt") as stored:
        assert set(stored.keys()) == set(model.state_dict())
    other = Small().to(device)
    package.update_weights(other.state_dict())
    agree(package(x), other.reference(x))


def test_random_ops_draw_afresh_and_repeat_under_a_seed(tmp_path, device):
    def model(x):
        return torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), nn.functional.dropout(x, 0.25), x + 1

    x = torch.ones(4000, device=device)
    package = compiled(model, (x,), tmp_path, device)
    torch.manual_seed(5)
    draws = [package(x) for _ in range(5)]
    assert len({tuple(draw[which][:4].tolist()) for draw in draws for which in (0, 1)}) == 10
    uniform, _, normal, dropped, _ = draws[-1]
    agree(
        torch.stack([uniform.mean(), normal.std(), (dropped == 0).float().mean()]).cpu(),
        torch.tensor([0.5, 1, 0.25]),
        0.04,
    )
    torch.manual_seed(5)
    agree(package(x), draws[0], 0)


def two_unsupported(x):
    values = torch.linalg.eigvalsh(x)
    return values + torch.linalg.svdvals(x)


def test_unsupported_ops_are_all_listed_and_the_old_file_stays(tmp_path):
    path = tmp_path / "m.ingot"
    ingot.export(torch.neg, (torch.ones(3),), path, targets=["cpu"], validate=False)
    old, line = path.read_bytes(), two_unsupported.__code__.co_firstlineno
    with pytest.raises(
        ingot.ExportError, match=rf"(?s)test_export.py:{line + 1}: .*eigh.*test_export.py:{line + 2}: .*svd"
    ):
        ingot.export(two_unsupported, (torch.randn(3, 3),), path, targets=["cpu"])
    assert path.read_bytes() == old
    assert list(tmp_path.iterdir()) == [path]


def test_every_kind_of_unsupported_op_is_listed_together(tmp_path):
    def model(x):
        return torch.linalg.eigvalsh(torch.special.airy_ai(torch.linalg.svdvals(x)).expand(3, 3))

    with pytest.raises(ingot.ExportError) as refusal:
        ingot.export(model, (torch.randn(3, 3),), tmp_path / "m.ingot", targets=["cpu"])
    assert all(name in str(refusal.value) for name in ("svd", "airy_ai", "eigh"))


def test_host_ops_are_served_from_torch(tmp_path, device):
    x = torch.randn(3, 3, device=device)
    package = compiled(
        two_unsupported, (x,), tmp_path, device, host_ops=["aten::_linalg_eigh", torch.ops.aten._linalg_svd]
    )
    agree(package(x * 2), two_unsupported(x * 2))


def test_an_op_that_pytorch_has_only_on_gpus(tmp_path, device):
    def model(experts):
        return torch.histc(experts if experts.is_cuda else experts.float(), bins=4, min=0, max=3)

    experts = torch.randint(4, (50,), dtype=torch.int32, device=device)
    agree(compiled(model, (experts,), tmp_path, device)(experts), experts.bincount(minlength=4).int())


class Remembering(nn.Module):
    def __init__(self, *, matters):
        super().__init__()
        self.calls, self.table, self.matters = 0, None, matters

    def forward(self, x):
        self.calls += 1
        if self.table is None:
            self.table = torch.arange(4.0, device=x.device)
        return x * self.table * (self.calls if self.matters else 1)


def test_state_in_python_is_kept_only_where_results_depend_on_it(tmp_path, device):
    x, model = torch.randn(4, device=device), Remembering(matters=False)
    agree(compiled(model, (x,), tmp_path, device)(x), x * torch.arange(4.0, device=device))
    assert (model.calls, model.table) == (0, None)
    package, eager = compiled(Remembering(matters=True), (x,), tmp_path, device), Remembering(matters=True)
    agree([package(x) for _ in range(20)], [eager(x) for _ in range(20)])


def inconsistent(x):
    y = x.sin()
    z = y + (1 if type(x) is torch.Tensor else 2)
    return z.cos()


def test_a_mismatch_names_the_first_step_that_differs(tmp_path):
    line = inconsistent.__code__.co_firstlineno + 2
    with pytest.raises(
        ingot.ExportError,
        match=rf"output 0 .*first step that differs is aten.add.* at test_export.py:{line}: the largest error is 1",
    ):
        ingot.export(inconsistent, (torch.randn(8),), tmp_path / "m.ingot", targets=["cpu"])
    assert not list(tmp_path.iterdir())


@triton.jit
def assembly_kernel(out):
    lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, is_pure=True, pack=1)
    tl.store(out, lane)


def test_a_kernel_with_no_cpu_form_is_named(tmp_path):
    def model(x):
        assembly_kernel[(1,)](x)
        return x

    with pytest.raises(ingot.ExportError, match=r"(?s)test_export.py:\d+.*assembly_kernel"):
        ingot.export(model, (torch.zeros(1, dtype=torch.int32),), tmp_path / "m.ingot", targets=["cpu"])


def test_the_implicit_cpu_target_is_dropped_with_a_note(tmp_path, gpu):
    def model(x):
        assembly_kernel[(1,)](x)
        return x

    report = ingot.export(model, (torch.ones(1, dtype=torch.int32, device=gpu),), tmp_path / "m.ingot")
    assert list(report.targets) == [target(gpu)]
    assert "cpu target was dropped" in report.notes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"examples": torch.ones(2, 12)}, "tuple of arguments"),
        ({"examples": ()}, "does not fit the model's parameters"),
        ({"examples": (object(),)}, "input 'x' is a object"),
        ({"examples": (torch.ones(2, 5),)}, r"test_export.py:\d+"),
        ({"targets": ["sm_12"]}, "unknown target 'sm_12'"),
        ({"libraries": ["blas"]}, "unknown library 'blas'"),
        ({"dynamic_shapes": {"y": None}}, "names 'y'"),
        ({"dynamic_shapes": ({2: dim()},)}, "which has 2"),
        ({"dynamic_shapes": ({0: dim("b", 4, 9)},)}, r"x.shape\[0\] is 2 in the example, outside"),
        ({"path": "no/such/folder/m.ingot"}, "cannot write"),
    ],
)
def test_bad_requests(tmp_path, change, message):
    request = {"model": Small(), "examples": (torch.ones(2, 12),), "path": tmp_path / "m.ingot", "targets": ["cpu"]}
    with pytest.raises(ingot.ExportError, match=message):
        ingot.export(**request | change)
