"""The liger-kernel package, unedited, against plain PyTorch."""

import copy

import pytest
import torch
import transformers
from exporting import agree, compiled, dim, kernels, plan_of, target
from lifting import check, with_edges
from torch.nn import functional

import ingot

liger = pytest.importorskip("liger_kernel.transformers")
ops = pytest.importorskip("liger_kernel.transformers.functional")


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]


def test_norms_and_softmax_over_rows_and_widths(tmp_path, device):
    def model(x, weight, bias):
        return ops.liger_rms_norm(x, weight, 1e-6), ops.liger_layer_norm(x, weight, bias, 1e-5), ops.liger_softmax(x)

    def inputs(rows, width):
        return torch.randn(rows, width, device=device), *torch.randn(2, width, device=device)

    width = dim("width", 100, 300 if device == "cpu" else 3000)
    package = compiled(model, inputs(4, 128), tmp_path, device, ({0: dim("rows"), 1: width}, {0: width}, {0: width}))
    for size in ((1, 100), (7, 129), (16, 256), (33, width.max)):
        x, weight, bias = inputs(*size)
        norms = functional.rms_norm(x, size[1:], weight, 1e-6), functional.layer_norm(x, size[1:], weight, bias)
        agree(package(x, weight, bias), (*norms, x.softmax(-1)))


def test_gated_activations(tmp_path, device):
    """Their width is a constexpr, so the package holds the widths of its examples."""

    def model(x, y):
        return ops.liger_swiglu(x, y), ops.liger_geglu(x, y)

    examples = [tuple(torch.randn(2, 4, width, device=device)) for width in (64, 100)]
    package = compiled(model, examples, tmp_path, device, ({0: dim()}, {0: dim()}))
    for size in ((1, 100), (7, 64), (33, 100)):
        x, y = torch.randn(2, *size, device=device)
        agree(package(x, y), (functional.silu(x) * y, functional.gelu(x, approximate="tanh") * y))


def test_lifted_kernels_round_as_the_launched_ones_do(tmp_path, device):
    def model(x, weight):
        norms = ops.liger_rms_norm(-x, weight, 1e-6), ops.liger_layer_norm(-x, weight, weight, 1e-5)
        return *norms, ops.liger_swiglu(-x, x), ops.liger_geglu(-x, x)

    calls = [(torch.randn(rows, 24, device=device), torch.randn(24, device=device)) for rows in (4, 9)]
    calls.append((with_edges(torch.randn(9, 24, device=device)), calls[0][1]))
    calls = [(x.bfloat16(), weight.bfloat16()) for x, weight in calls]
    report = check(model, calls, tmp_path, device, ({0: dim()}, None), tolerance=0 if device == "cpu" else 1e-2)
    assert (len(report.lifted), report.not_lifted) == (4, {})


@pytest.mark.usefixtures("opaque_kernels")
def test_rope(tmp_path, device):
    def inputs(batch, length):
        angles = torch.randn(1, length, 8, device=device).repeat(1, 1, 2)
        return *(torch.randn(batch, heads, length, 16, device=device) for heads in (4, 2)), angles.cos(), angles.sin()

    batch, length = dim("batch", 1, 8), dim("length", 1, 512)
    shapes = ({0: batch, 2: length}, {0: batch, 2: length}, {1: length}, {1: length})
    package = compiled(
        lambda q, k, cos, sin: liger.liger_rotary_pos_emb(q, k, cos, sin), inputs(2, 5), tmp_path, device, shapes
    )
    for size in ((1, 1), (3, 17), (1, 64)):
        q, k, cos, sin = inputs(*size)
        expected = rotated(q, cos, sin), rotated(k, cos, sin)
        agree(package(q, k, cos, sin), expected)


def test_cross_entropy(tmp_path, device):
    def inputs(rows):
        labels = torch.randint(50, (rows,), device=device)
        labels[1::3] = -100
        return torch.randn(rows, 50, device=device), labels

    rows = {0: dim()}
    package = compiled(liger.LigerCrossEntropyLoss(), inputs(6), tmp_path, device, (rows, rows))
    for count in (1, 2, 16, 41):
        logits, labels = inputs(count)
        agree(package(logits, labels), functional.cross_entropy(logits, labels))
    with pytest.raises(ingot.InputError, match=r"cross_entropy\.py"):
        package(logits, labels + 500)


def test_a_patched_llama(tmp_path, device, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=100, use_cache=False, **sizes)
    plain = transformers.LlamaForCausalLM(config).to(device).eval().requires_grad_(False)
    requests = [torch.randint(100, size, device=device) for size in ((1, 1), (2, 16), (3, 45))]
    expected = [plain(tokens).logits for tokens in requests]
    patched, module = copy.deepcopy(plain), transformers.models.llama.modeling_llama
    # Liger patches the module's globals; these calls have them put back afterwards.
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(module, name, getattr(module, name))
    liger.apply_liger_kernel_to_llama(model=patched)
    package = compiled(patched, (requests[1],), tmp_path, device, ({0: dim("batch", 1, 8), 1: dim("length", 1, 256)},))
    names = " ".join(kernel["name"] for kernel in kernels(tmp_path, device))
    assert all(part in names for part in ("rms_norm_forward", "rope", "swiglu"))
    liftings = plan_of(tmp_path / "model.ingot", target(device))["liftings"]
    assert {not each["reason"] for each in liftings} == {True}
    for tokens, logits in zip(requests, expected, strict=True):
        agree(package(tokens).logits, logits)
