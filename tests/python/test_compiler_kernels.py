"""What generated kernels fuse, how wide their accesses are, what the tuner gets of them, and how their checks fail."""

import inspect
import re
import subprocess
import sys
import uuid

import pytest
import safetensors
import torch
from exporting import agree, as_if_tuned, compiled, dim, kernels, launch_early, plan_of
from launched import launched
from torch.nn import functional

import ingot
from ingot._compiler.tune import records, timing


def look_up(ids, table):
    return functional.embedding(ids, table).softmax(-1)


WHERE = rf"test_compiler_kernels.py:{inspect.getsourcelines(look_up)[1] + 1}: embedding: "


@pytest.mark.parametrize("index", [50, -1, 2**40, -(2**63)])
def test_a_failed_check_names_the_op_its_line_and_the_value(tmp_path, index):
    ids, table = torch.arange(40), torch.randn(50, 16)
    package = compiled(look_up, (ids, table), tmp_path, "cpu", ({0: dim()}, None), validate=False)
    with pytest.raises(ingot.Error, match=rf"{WHERE}.*: got {index}$"):
        package(torch.tensor([3, 4, index, 5]), table)
    agree(package(ids[:3], table), look_up(ids[:3], table))


def test_a_failed_check_on_a_gpu_prints_the_op_its_line_and_the_value(tmp_path, gpu):
    """In a process of its own, since the GPU's context is lost."""
    compiled(look_up, (torch.arange(4, device=gpu), torch.randn(50, 16, device=gpu)), tmp_path, gpu, validate=False)
    script = (
        "import sys, ingot, torch; model = ingot.load(sys.argv[1], 'cuda'); "
        "model(torch.tensor([3, 4, 1234, 5]).cuda(), torch.zeros(50, 16).cuda()); torch.cuda.synchronize()"
    )
    ended = subprocess.run([sys.executable, "-c", script, tmp_path / "model.ingot"], capture_output=True, text=True)
    assert ended.returncode != 0
    assert re.search(WHERE, ended.stderr)
    assert re.search(rf"{WHERE}.*: 1234\n", ended.stdout)


def test_kernels_that_feed_one_kernel_of_their_shape_become_part_of_it(tmp_path, device):
    def model(a, b, c):
        return sum(functional.layer_norm(x, [37]) for x in (a, b, c))

    shapes = [{0: dim(low=0)}] * 3
    package = compiled(model, tuple(torch.randn(3, 4, 37, device=device).clone()), tmp_path, device, shapes)
    assert len(launched(tmp_path, device)) == 1
    for rows in (0, 1, 33):
        agree(package(*(given := torch.randn(3, rows, 37, device=device))), model(*given))


def test_sibling_matmuls_write_their_parts_of_a_stack_in_one_launch(tmp_path, device):
    heads = torch.nn.ModuleList(torch.nn.Linear(20, 8) for _ in range(3)).to(device).requires_grad_(False)

    def model(x):
        return torch.stack([head(x).relu() for head in heads], 1)

    package = compiled(model, (torch.randn(4, 20, device=device),), tmp_path, device, ({0: dim(low=0, high=200)},))
    assert [name.endswith("_x3") for name in launched(tmp_path, device)] == [True]
    for rows in (0, 1, 67):
        agree(package(x := torch.randn(rows, 20, device=device)), model(x))


def test_an_update_in_place_and_a_write_beside_it(tmp_path):
    def model(x):
        doubled = x.flip(1) * 2
        x[2:4] += doubled[1:3] * 3
        x[:2] = doubled[2:4] * 3
        return doubled

    got, expected = torch.arange(24).view(6, 4), torch.arange(24).view(6, 4)
    package = compiled(model, (got.clone(),), tmp_path, "cpu", validate=False)
    agree((package(got), got), (model(expected), expected))


def test_a_check_of_few_indices_needs_no_kernel_of_its_own(tmp_path):
    def model(x, picked):
        return torch.cat([x, x[:, picked]], 1)

    x, picked = torch.randn(5, 8), torch.tensor([7, -8, 2])
    package = compiled(model, (x, picked), tmp_path, "cpu", ({0: dim()}, None), validate=False)
    assert len(launched(tmp_path, "cpu")) == 1
    agree(package(x[:1], picked), model(x[:1], picked))
    for wrong in ([8, 0, 0], [0, 0, -9]):
        with pytest.raises(ingot.Error, match="out of range"):
            package(x[:1], torch.tensor(wrong))


def test_the_tuner_may_pick_any_config_of_a_generated_kernel(tmp_path, device, monkeypatch):
    times = iter(range(1000, 0, -100))
    monkeypatch.setattr(records, "_CACHED", f"{uuid.uuid4()}.json")
    monkeypatch.setattr(timing, "time_calls", lambda *args: next(times))
    x = torch.randn(9, 700, device=device)
    compiled(torch.tanh, (x,), tmp_path, device)
    untuned = kernels(tmp_path, device)[0]["config"]
    agree(compiled(torch.tanh, (x,), tmp_path, device, tune="full")(x), x.tanh())
    assert kernels(tmp_path, device)[0]["config"] != untuned


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = torch.nn.LayerNorm(768), torch.nn.Linear(768, 128)

    def forward(self, x):
        heads = self.up(self.norm(x)).relu().unflatten(2, (2, 64)).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads), x * 2


def exported(path, target, model, example, shapes=None):
    ingot.export(model, example, path, shapes, [target], tune=False, validate=False, libraries=[])
    return plan_of(path, target)["kernels"]


def test_every_access_is_16_bytes_wide_though_the_sizes_vary(tmp_path):
    """A matmul's bias is the exception: each thread needs only two neighbours of it."""
    shapes = ({0: dim("batch", 1, 32), 1: dim("length", 2, 512)},)
    found = exported(path := tmp_path / "m.ingot", "sm_80", Layer().half(), (torch.randn(2, 32, 768).half(),), shapes)
    assert {kernel["name"].partition("_")[0] for kernel in found} == {"reduction", "matmul", "attention"}
    with safetensors.safe_open(path, "np") as package:
        for kernel in found:
            ptx = package.get_tensor(f"__ingot__/kernel/{kernel['ptx']}").tobytes().decode()
            accesses = set(re.findall(r"\b(?:ld|st)\.global[\w.:]*", ptx))
            if kernel["name"].startswith("reduction"):
                assert accesses == {"ld.global.v4.b32", "st.global.v4.b32"}
            else:
                assert "cp.async.cg" in ptx
                assert not any(access.endswith(".b16") for access in accesses if access.startswith("st"))


def test_templates_and_checks_take_programmatic_dependent_launch(tmp_path, monkeypatch):
    launch_early(monkeypatch, "tail")
    layer = Layer().half()
    example = torch.randn(2, 32, 768).half(), torch.tensor([1, 0])
    found = exported(tmp_path / "m.ingot", "sm_90", lambda x, ids: layer(x[ids]), example)
    assert len(found) >= 3
    assert all(kernel["pdl"] for kernel in found)


def test_unlike_kernels_that_are_independent_share_a_launch(tmp_path, device):
    def model(x, y, ids, table):
        return x.exp(), y.softmax(-1), (y.T + 1).contiguous(), functional.embedding(ids, table), x.sum()

    def example(n, m):
        x, y, table = (torch.randn(shape, device=device) for shape in (n, (m, 40), (50, 16)))
        return x, y, torch.randint(50, (3,), device=device), table

    shapes = {0: dim(low=0, high=500)}, {0: dim("m", 0, 300)}, None, None
    package = compiled(model, example(5, 7), tmp_path, device, shapes, validate=False)
    assert len(launched(tmp_path, device)) == 1
    for sizes in ((5, 7), (500, 300), (0, 33), (257, 0), (1, 1)):
        agree(package(*(inputs := example(*sizes))), model(*inputs))


@pytest.mark.parametrize(("width", "launches"), [(3, 1), (200, 2)])
def test_a_costly_part_of_a_wide_concatenation_is_computed_by_itself(tmp_path, device, width, launches):
    def model(x, angle):
        return torch.cat([x, torch.stack([angle.cos(), angle.sin(), (2 * angle).cos(), (2 * angle).sin()], 1)], 1)

    def example(n):
        return torch.randn(n, width, device=device), torch.randn(n, device=device)

    rows = {0: dim(low=0)}
    package = compiled(model, example(50), tmp_path, device, (rows, rows), validate=False)
    assert len(launched(tmp_path, device)) == launches
    for n in (0, 1, 333):
        agree(package(*(inputs := example(n))), model(*inputs))


def test_a_tuned_plan_gives_a_program_several_of_very_many_short_rows(tmp_path, device, monkeypatch):
    def model(x):
        return functional.layer_norm(x, (520,))

    as_if_tuned(monkeypatch)
    x = torch.randn(9001, 520, device=device)
    ingot.export(
        model, (x[:3],), path := tmp_path / "model.ingot", ({0: dim(high=9001)},), ["sm_90"], tune=False, validate=False
    )
    assert sorted(re.findall(r"ROWS\W+(\d+)", str(plan_of(path, "sm_90")["kernels"]))) == ["1", "2"]
    if device == "cuda":
        package = compiled(model, (x[:3],), tmp_path, device, ({0: dim(high=9001)},), validate=False)
        for rows in (4096, 4097, 9001):
            agree(package(x[:rows]), model(x[:rows]))
