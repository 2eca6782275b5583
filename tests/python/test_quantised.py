"""Quantised weights give what their libraries give, and stay packed in the file and on the device."""

import copy
import json

import pytest
import safetensors.torch
import torch
import transformers as t
from exporting import agree, compiled, dim, variants
from language_models import SMALL, build, exported, greedy, ids, slow
from packages import command
from torch import nn
from torch.utils._pytree import tree_map_only

import ingot

INPUTS, OUTPUTS = 256, 192
ROWS = ({0: dim(high=300)},)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def layer(device="cpu", dtype=torch.float32):
    return nn.Sequential(nn.Linear(INPUTS, OUTPUTS)).to(device, dtype).eval()


def check_packed(package, folder, bits):
    """After a call with one row. A matrix of floats would show in the memory of weights or of temporaries."""
    stats, most = package.stats(), INPUTS * OUTPUTS * (bits + 2.5) / 8
    assert stats["weight_bytes"] < most
    # A GPU's arena grows by pages that are larger than this matrix.
    assert package.device != "cpu" or stats["arena_bytes"] < INPUTS * OUTPUTS // 2
    stored = safetensors.torch.load_file(folder / "model.ingot")
    assert sum(x.nbytes for name, x in stored.items() if not name.startswith("__")) < most


def check_rows(package, reference, folder, bits, like, tolerance=1e-4):
    for count in (1, 7, 300):
        x = torch.randn(count, INPUTS).to(like)
        got, expected = package(x).float(), reference(x).float()
        assert (got - expected).norm() <= tolerance * expected.norm()
        if count == 1:
            check_packed(package, folder, bits)


def torchao_config(name):
    import torchao.quantization as q

    return {
        "int8": lambda: q.Int8WeightOnlyConfig(version=2),
        "int8 and activations": q.Int8DynamicActivationInt8WeightConfig,
        "int4": lambda: q.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=q.PerGroup(32)),
        "float8": q.Float8WeightOnlyConfig,
    }[name]()


@pytest.mark.parametrize("name", ["int8", "int8 and activations", "int4", "float8"])
def test_torchao(name, tmp_path, device):
    from torchao.quantization import quantize_

    model, other, x = layer(device), layer(device), torch.randn(4, INPUTS, device=device)
    quantize_(model, torchao_config(name))
    quantize_(other, torchao_config(name))
    package = compiled(model, (x,), tmp_path, device, ROWS)
    # This int4 of torchao's takes a byte for each number.
    check_rows(package, model, tmp_path, 8, x, 1e-3)
    package.update_weights(other.state_dict())
    agree(package(x), other(x), 1e-3)


class Scaled(torch.Tensor):
    """A subclass that only answers the dispatcher, and may hold another."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, sizes, strides):
        return Scaled(parts["codes"], parts["scale"])

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return Scaled(op(args[0].codes), op(args[0].scale))
        return op(*tree_map_only(Scaled, lambda x: x.codes * x.scale, args), **kwargs)


def test_any_subclass(tmp_path, device):
    class Tagged(nn.Parameter):
        pass

    model, x = layer(device), torch.randn(4, INPUTS, device=device)
    codes = torch.randint(-128, 128, (OUTPUTS, INPUTS), dtype=torch.int8, device=device)
    weight = Scaled(Scaled(codes, torch.rand(OUTPUTS, 1, device=device)), torch.rand(1, INPUTS, device=device))
    model[0].weight, model[0].bias = nn.Parameter(weight, False), Tagged(model[0].bias)
    package = compiled(model, (x,), tmp_path, device, ROWS)
    check_rows(package, model, tmp_path, 8, x)
    package.update_weights({"0.weight.codes.codes": codes.neg_()})
    agree(package(x), model(x), 1e-2)
    agree(compiled(lambda x: x @ weight.t(), (x,), tmp_path, device)(x), x @ weight.t(), 1e-2)


def test_what_hides_its_values_is_refused(tmp_path):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs) * 2

    x, weight = torch.randn(4, INPUTS), torch.ones(INPUTS).as_subclass(Doubling)
    with pytest.raises(ingot.ExportError, match=r"a Doubling changes what ops do.*__tensor_flatten__"):
        compiled(lambda x: x + weight, (x,), tmp_path, "cpu")
    with pytest.warns(Warning, match="deprecated"):
        old = torch.ao.quantization.quantize_dynamic(layer(), {nn.Linear})
    with pytest.raises(ingot.ExportError, match=r"'0' is quantised by torch\.ao\.quantization.*quantize='int8'"):
        compiled(old, (x,), tmp_path, "cpu")


def test_the_op_for_int8_weights(tmp_path, device):
    codes, scales = torch.randint(-128, 128, (OUTPUTS, INPUTS), dtype=torch.int8), torch.rand(OUTPUTS) / 100
    x, held = torch.randn(4, INPUTS, device=device), (codes.to(device), scales.to(device))
    package = compiled(lambda x: torch._weight_int8pack_mm(x, *held), (x,), tmp_path, device, ROWS)
    check_rows(package, lambda x: torch._weight_int8pack_mm(x.cpu(), codes, scales).to(device), tmp_path, 8, x)


def compress(model, preset, ignore=(), **changes):
    """As a tool for quantising leaves a model, with scales that differ and zero points that are not 0."""
    from compressed_tensors import ModelCompressor, quantization

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=list(ignore))
    quantization.apply_quantization_config(model, config, show_progress=False)
    top = 448 if scheme.weights.type == "float" else 2 ** (scheme.weights.num_bits - 1)
    for module in (module for module in model.modules() if hasattr(module, "quantization_scheme")):
        module.weight_scale.uniform_(0.8, 1.2).mul_(module.weight.abs().max() / top)
        if not scheme.weights.symmetric:
            module.weight_zero_point.random_(-2, 3)
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


@pytest.mark.parametrize(
    ("preset", "changes", "bits"),
    [
        ("W4A16", {}, 4),
        ("W4A16_ASYM", {"group_size": 64}, 4),
        ("W8A8", {}, 8),
        ("FP8", {}, 8),
        ("FP8_DYNAMIC", {}, 8),
        pytest.param("W8A16", {}, 8, marks=slow),
        pytest.param("FP8_BLOCK", {}, 8, marks=slow),
    ],
)
def test_compressed_tensors(preset, changes, bits, tmp_path, device):
    model, x = layer(device), torch.randn(4, INPUTS, device=device)
    compress(model, preset, **changes)
    # Its first call expands the model's weights. Export takes it either way.
    if bits == 8:
        model(x)
    before = copy.deepcopy(model.state_dict())
    package = compiled(model, (x,), tmp_path, device, ROWS)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    check_rows(package, model, tmp_path, bits, x, 1e-3)


@pytest.mark.parametrize("preset", ["W4A16", *(pytest.param(name, marks=slow) for name in ("W8A8", "FP8_DYNAMIC"))])
def test_a_compressed_checkpoint_generates(preset, tmp_path, device):
    model = build("llama")
    compressor = compress(model, preset, ["lm_head"], **{"group_size": 32} if preset == "W4A16" else {})
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    model = t.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    lm = exported(model, tmp_path, device)
    assert lm.stats()["weight_bytes"] < 1.05 * (tmp_path / "model.safetensors").stat().st_size
    assert lm.generate([ids(9)], 12) == [greedy(model, ids(9), 12)]


def test_a_form_that_ingot_lacks_is_refused(tmp_path):
    model = layer()
    compress(model, "W4A16", num_bits=3)
    with pytest.raises(ingot.ExportError, match="'0' is stored as pack-quantized with 3 bits"):
        compiled(model, (torch.ones(1, INPUTS),), tmp_path, "cpu")


def unpacked(stored, name):
    """From the file, by the manual's account of the forms."""
    codes, scale = stored[f"{name}_packed"], stored[f"{name}_scale"].float()
    if codes.dtype != torch.int32:
        return codes.float() * scale
    codes = torch.cat([codes.long() // 16**part % 16 for part in range(8)], 1)
    group = torch.arange(codes.shape[1]) % scale.shape[1]
    return codes * scale[:, group] + stored[f"{name}_offset"].float()[:, group]


@pytest.mark.parametrize(
    ("kind", "dtype", "bits", "error"),
    [("int8", torch.float16, 8, 0.01), ("fp8", torch.float32, 8, 0.03), ("int4", torch.bfloat16, 4, 0.09)],
)
def test_quantize(kind, dtype, bits, error, tmp_path, device):
    model, x = layer(device, dtype), torch.randn(4, INPUTS).to(device, dtype)
    weight, path = model[0].weight.normal_(std=0.02), tmp_path / "model.ingot"
    weight[0], weight[1] = 0, 0.25
    package = compiled(model, (x,), tmp_path, device, ROWS, quantize=kind)
    assert model[0].weight is weight
    rounded = unpacked(safetensors.torch.load_file(path), "0.weight").to(weight)
    assert 0 < (rounded - weight)[2:].float().norm() < error * weight[2:].float().norm()
    agree(rounded[:2], weight[:2].data, 1e-6)
    check_rows(package, lambda x: nn.functional.linear(x, rounded, model[0].bias), tmp_path, bits, x, 5e-3)
    assert all(len(variant["steps"]) == 1 for variant in variants(tmp_path, device))

    safetensors.torch.save_file({"input": x[:1].cpu()}, tmp_path / "in.safetensors")
    done = command("profile", path, "--inputs", tmp_path / "in.safetensors", "--device", device, "--json")
    assert bits <= json.loads(done.stdout)["steps"][0]["bytes"] * 8 / weight.numel() < bits + 2.5

    package.update_weights({"0.weight": -2 * weight, "0.bias": -2 * model[0].bias})
    assert (package(x) + 2 * model(x)).float().norm() < 2 * error * model(x).float().norm()
    with pytest.raises(ingot.InputError, match=r"'0\.weight': expected floats of shape \[192, 256\]"):
        package.update_weights({"0.weight": weight.T})


@pytest.mark.parametrize(
    ("model", "kind", "message"),
    [
        (layer(), "int3", "expected None or one of 'int8', 'fp8', 'int4', got 'int3'"),
        (nn.ReLU(), "int8", "the model has no linear layer"),
        (torch.relu, "int8", "as a module or its methods"),
    ],
)
def test_quantize_refuses(model, kind, message, tmp_path):
    with pytest.raises(ingot.ExportError, match=message):
        compiled(model, (torch.ones(1, INPUTS),), tmp_path, "cpu", quantize=kind)


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=slow)])
def test_a_quantised_language_model(name, tmp_path, device):
    tied = t.LlamaForCausalLM(t.LlamaConfig(**SMALL, tie_word_embeddings=True))
    model, path = (tied if name == "llama" else build(name)).to(device).eval(), tmp_path / "m.ingot"
    report = ingot.lm.export(model, path, 48, quantize="int4", tune=False)
    assert "quantize='int4' changed the logits by" in str(report)
    lm, stored = ingot.lm.load(path, device), safetensors.torch.load_file(path)
    assert lm.stats()["weight_bytes"] < (1 if name == "llama" else 1.5) * model.num_parameters()
    reference = copy.deepcopy(model)
    for weight in (key.removesuffix("_packed") for key in stored if key.endswith("_packed")):
        turned = name == "gpt2" and weight != "lm_head.weight"
        reference.get_parameter(weight).copy_(unpacked(stored, weight).T if turned else unpacked(stored, weight))
    expected = reference(torch.tensor([ids(9)], device=device)).logits[:, -1].cpu()
    agree(torch.from_numpy(lm.logits([ids(9)])), expected, 1e-3)
    lm.update_weights(model.state_dict())
    assert lm.generate([ids(9)], 12) == [greedy(reference, ids(9), 12)]
