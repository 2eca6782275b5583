"""The layers under each compiler. The other files check their eager results against formulas."""

import os
import subprocess
import sys

import pytest
import torch
from exporting import agree, compiled, dim
from layer_formulas import near, randomized, with_gradients
from test_kernels_gpus import TARGET, Compiler
from torch.utils._python_dispatch import TorchDispatchMode

import ingot.nn
from ingot import nn
from ingot._backend.runner import Runner
from ingot._compiler.capture.bodies import DEFINITIONS
from ingot._compiler.triton.intercept import intercept

WIDTH, INNER = 48, 80


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def test_a_default_layer_with_rope_compiles_as_a_user_wrote_it():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = ingot.nn.TransformerLayer(128, 128, 8)
    rope_layer = nn.RotaryPositionEmbedding(128 // 8)
    inputs = torch.randn(8, 128).to(device)
    freqs = rope_layer.forward(128)
    layer.to(device)

    whole = torch.compile(layer, fullgraph=True)
    output = whole(inputs, rotary_pos_emb=freqs)
    output.square().sum().backward()
    assert output.shape == (8, 128)
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in layer.parameters())
    assert not torch.equal(output, whole(inputs, rotary_pos_emb=freqs))


def test_without_dropout_a_compiled_layer_equals_eager_at_every_length(device):
    layer = randomized(nn.TransformerLayer(128, 128, 8, hidden_dropout=0, attention_dropout=0, device=device))
    freqs = nn.RotaryPositionEmbedding(16).to(device)(128)

    def run(x):
        return layer(x, rotary_pos_emb=freqs)

    whole = torch.compile(run, fullgraph=True, dynamic=True)
    for index, length in enumerate((9, 70)):
        inputs = [torch.randn(length, 128, device=device, requires_grad=True)]
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = with_gradients(whole, inputs, layer.parameters())
        near(got, with_gradients(run, inputs, layer.parameters()))


def test_with_registration_off_the_layers_run_eagerly_and_compiling_names_the_switch():
    program = """
import torch
from ingot import nn

layer, x = nn.LayerNormLinear(48, 80, device="cpu"), torch.randn(70, 48)
layer(x).sum().backward()
print(layer.bias.grad.mean().item())
torch.compile(layer, backend="eager")(x)
"""
    environment = os.environ | {"INGOT_USE_TORCH_CUSTOM_OPS": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout == "70.0\n", done.stderr
    assert "op ingot::norm cannot be compiled: INGOT_USE_TORCH_CUSTOM_OPS" in done.stderr


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.angles = nn.RotaryPositionEmbedding(8)
        self.layer = nn.TransformerLayer(WIDTH, INNER, 6, 2, hidden_dropout=0, attention_dropout=0)
        self.router, self.norm = nn.LayerNormLinear(WIDTH, 4, normalization="RMSNorm"), nn.RMSNorm(WIDTH)
        self.expert = nn.Sequential(nn.Linear(WIDTH, 2 * INNER), nn.SwiGLU(), nn.Linear(INNER, WIDTH))

    def forward(self, x):
        x = self.layer(x, rotary_pos_emb=self.angles(x.shape[0]))
        scores = self.router(x).softmax(1)
        probs, experts = scores.topk(2)
        rows, row_map = nn.moe_permute(x, experts, map_type="index")
        x = nn.moe_unpermute(self.expert(rows), row_map, probs, map_type="index")
        rows, row_map = nn.moe_permute(x, scores >= probs[:, 1:], 2 * x.shape[0])
        return self.norm(nn.moe_unpermute(rows, row_map, scores))


def test_export_covers_a_range_of_lengths(device, tmp_path):
    model = randomized(Everything().to(device))
    loaded = compiled(model, (torch.randn(9, WIDTH, device=device),), tmp_path, device, ({0: dim(high=200)},))
    for length in (1, 16, 70):
        x = torch.randn(length, WIDTH, device=device)
        agree(loaded(x), model(x), 1e-3)


@torch.no_grad()
def test_our_backend_runs_every_layer_in_its_plan(device, monkeypatch):
    model, x = randomized(Everything().to(device)), torch.randn(35, WIDTH, device=device)
    runners, make = [], Runner.__init__
    monkeypatch.setattr(Runner, "__init__", lambda self, *args: (runners.append(self), make(self, *args))[1])
    agree(torch.compile(model, backend="ingot", fullgraph=True, options={"tune": False})(x), model(x), 1e-3)
    assert [(len(runner.segments), list(runner.left)) for runner in runners] == [(1, [])]


def test_fp8_inference_exports_and_compiles_with_the_scales_it_learned(device, tmp_path):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 products")
    layer, x = randomized(nn.LayerNormMLP(WIDTH, INNER, device=device)), torch.randn(70, WIDTH, device=device)
    with torch.no_grad():
        layer.fc2_weight *= 1e-4
        layer.fc2_bias.zero_()

    def run(x):
        with nn.fp8_autocast():
            return layer(x) * 1e4

    assert not run(x).any(), "such weights vanish at the first scale of 1"
    before = layer.get_extra_state()
    loaded = compiled(run, (x,), tmp_path, device)
    assert torch.equal(layer.get_extra_state(), before)
    with torch.no_grad():
        results = [loaded(x), torch.compile(run, backend="ingot", fullgraph=True, options={"tune": False})(x)]
        near(results, [run(x)] * 2, 2e-2)
        near(results, [layer(x) * 1e4] * 2, 0.15)


class Calls(TorchDispatchMode):
    """Keeps the first call of each op of ours."""

    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ingot":
            self.found.setdefault(op, args)
        return op(*args, **(kwargs or {}))


def test_every_op_passes_opcheck(device):
    model, x = Everything().to(device), torch.randn(35, WIDTH, device=device, requires_grad=True)
    with Calls() as calls:
        nn.GELU()(model(x)).sum().backward()
        if device == "cpu" or torch.cuda.get_device_capability() >= (8, 9):
            with nn.fp8_autocast():
                out = model.layer.layernorm_mlp(x)
            out.sum().backward()
    differentiable = {"rope", "norm", "activation", "moe_spread", "moe_merge"}
    for op, args in calls.found.items():
        name = op.__name__.removesuffix(".default")

        def fresh(tensor, name=name):
            return tensor.detach().clone().requires_grad_(tensor.requires_grad and name in differentiable)

        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, fresh, args))
    ours = {name for name, op in DEFINITIONS.items() if op.body.__module__.startswith("ingot.nn.")}
    assert {op.name() for op in calls.found} == ours or device == "cuda"


def test_an_op_called_as_compiled_code_calls_it_marks_what_it_writes_and_ignores_autocast(device):
    state, x = torch.ones(1, 3, device=device), torch.randn(4, 4, device=device)
    with torch.no_grad():
        torch.ops.ingot.update_scales(state, None, 2, 448.0, 0.0, False)
        with torch.autocast(device):
            product = torch.ops.ingot.sum_of_matmuls([x], [x])
    assert (state.tolist(), state._version) == ([[448, 0, 1]], 1)
    assert torch.equal(product, x @ x)


def test_full_size_kernels_compile_for_a_gpu_within_the_smallest_shared_memory():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, requires_grad=dtype == torch.bfloat16)

    with torch.device("meta"), intercept(compiler := Compiler(TARGET)):
        wide, narrow = (nn.LayerNormMLP(n, 4 * n, activation="swiglu").bfloat16() for n in (4096, 1024))
        with nn.fp8_autocast():
            results = [wide(empty(4096, 4096))]
        offsets, angles = empty(9, dtype=torch.int64), empty(4096, 1, 1, 64, dtype=torch.float32)
        rows, row_map = nn.moe_permute(empty(4096, 4096), empty(4096, 64, dtype=torch.bool), 8192)
        results += [
            nn.moe_unpermute(rows, row_map, empty(4096, 64)),
            nn.apply_rotary_pos_emb(empty(4096, 32, 128), angles, "thd", offsets[1:], True, True, offsets, 2, 1),
        ]
        sum(result.sum() for result in results).backward()
        narrow(empty(4096, 1024))
    assert len(compiler.binaries) > 20
    assert max(binary.fields["shared"] for binary in compiler.binaries) <= TARGET.shared_memory
