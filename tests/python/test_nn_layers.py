import copy
from unittest import mock

import layer_formulas as formulas
import pytest
import torch
from layer_formulas import FULL, first_norm, follows, near, randomized, with_gradients, within
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from ingot import nn
from ingot._compiler.triton.eager import CPU_LAUNCHER

# A width whose float32 products go to the library, with their activations in a kernel apart.
DEEP = 528


def sample(*shape, device, dtype=torch.float32):
    return torch.randn(*shape, device=device, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize(
    ("kind", "shape", "zero_centered", "dtype"),
    [
        (nn.LayerNorm, (3, 5, 48), False, torch.float32),
        (nn.RMSNorm, (3, 5, 48), False, torch.float32),
        (nn.LayerNorm, (300, 1030), True, torch.float32),
        (nn.RMSNorm, (70, 48), True, torch.bfloat16),
        (nn.RMSNorm, (0, 48), False, torch.float32),
    ],
)
def test_norms(device, kind, shape, zero_centered, dtype):
    layer = randomized(kind(shape[-1], 0.1, zero_centered_gamma=zero_centered, device=device, params_dtype=dtype))
    x = (torch.randn(shape[::-1], device=device, dtype=dtype) + 3).permute(*reversed(range(len(shape))))
    follows(
        layer,
        lambda p, x: formulas.norm(x, p["weight"], p.get("bias"), 0.1, zero_centered),
        [x.requires_grad_()],
        tolerance=2e-5 if dtype == torch.float32 else 1e-2,
    )


def test_a_norm_over_several_axes(device):
    layer = randomized(nn.LayerNorm((6, 8), device=device))
    follows(layer, lambda p, x: functional.layer_norm(x, (6, 8), *p.values()), [sample(5, 6, 8, device=device)])


@pytest.mark.parametrize(
    "name", ["GELU", "GEGLU", "GLU", "QGELU", "QGEGLU", "ReLU", "ReGLU", "SReLU", "SReGLU", "SiLU", "SwiGLU"]
)
def test_activations(device, name):
    x = (torch.randn(2, 35, 2 * 70, device=device) * 4).requires_grad_()
    follows(getattr(nn, name)(), lambda _, x: formulas.ACTIVATIONS[name.lower()](x), [x])


def test_linear_with_named_parts_and_a_returned_bias(device):
    layer = randomized(nn.Linear(8, 12, parameters_split={"a": 4, "b_": 8}, return_bias=True, device=device))

    def formula(p, x):
        return x @ torch.cat([p["a_weight"], p["b_weight"]]).T, torch.cat([p["a_bias"], p["b_bias"]])

    follows(layer, formula, [sample(3, 8, device=device)])
    assert nn.Linear(8, 4, bias=False, return_bias=True, device=device)(sample(3, 8, device=device))[1].numel() == 0


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_layer_norm_linear_returns_the_bias_and_the_norm(device, normalization):
    options = {"normalization": normalization, "return_bias": True, "return_layernorm_output": True}
    layer = randomized(nn.LayerNormLinear(48, 20, device=device, **options))
    follows(
        layer,
        lambda p, x: (first_norm(p, x) @ p["weight"].T, p["bias"], first_norm(p, x)),
        [sample(3, 5, 48, device=device)],
    )


@pytest.mark.parametrize(
    ("width", "activation"),
    [(48, "gelu"), (48, "swiglu"), (DEEP, "gelu")]
    + [(width, name) for width in (48, DEEP) for name in formulas.ACTIVATIONS if FULL],
)
def test_layer_norm_mlp(device, width, activation):
    layer = randomized(nn.LayerNormMLP(width, 80, activation=activation, device=device))
    curve = formulas.ACTIVATIONS[activation]
    follows(layer, lambda p, x: formulas.mlp(p, first_norm(p, x), curve), [sample(2, 35, width, device=device)])


def test_clamped_swiglu_takes_its_parameters(device):
    options = {"limit": 0.5, "alpha": 1.2}
    layer = randomized(nn.LayerNormMLP(48, 80, activation="clamped_swiglu", activation_params=options, device=device))
    follows(
        layer,
        lambda p, x: formulas.mlp(p, first_norm(p, x), lambda x: formulas.clamped_swiglu(x, **options)),
        [sample(70, 48, device=device)],
    )


@pytest.mark.parametrize("trained", ["fc2_weight", "fc1_bias", "layer_norm_weight"])
def test_frozen_parameters_and_a_constant_input(device, trained):
    layer = randomized(nn.LayerNormMLP(48, 80, device=device)).requires_grad_(False)
    getattr(layer, trained).requires_grad_()
    follows(layer, lambda p, x: formulas.mlp(p, first_norm(p, x)), [torch.randn(70, 48, device=device)])


def test_a_second_derivative_is_refused():
    x, model = sample(3, 8, device="cpu"), nn.Sequential(nn.Linear(8, 8)) + nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(model.cpu()(x).sum(), x, create_graph=True)


def test_autocast_computes_in_its_dtype_and_keeps_the_parameters(device):
    layer = randomized(nn.LayerNormMLP(48, 80, device=device))
    inside = torch.autocast(device, torch.bfloat16)(layer.forward)
    follows(inside, lambda p, x: formulas.mlp(p, first_norm(p, x)), [sample(70, 48, device=device)], layer, 3e-2)
    assert inside(sample(70, 48, device=device)).dtype == torch.bfloat16


class Launches(TorchDispatchMode):
    """Counts PyTorch's ops that compute, and each kernel launched within an op of ours."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with mock.patch.object(CPU_LAUNCHER, "launch", wraps=CPU_LAUNCHER.launch) as launched:
            result = op(*args, **(kwargs or {}))
        computes = not (op.is_view or op is torch.ops.aten._unsafe_view.default)
        self.count += launched.call_count if op.namespace == "ingot" else computes
        return result


def one_by_one(modules, x, *extras):
    extras, outputs = list(extras), []
    for module in modules:
        x = module(x, extras.pop(0)) if isinstance(module, nn.AddExtraInput) else module(x)
        if isinstance(module, nn.MakeExtraOutput):
            x, extra = x
            outputs.append(extra)
    return x, *outputs


def launches(function, inputs):
    with Launches() as forward:
        results = formulas.leaves(function(*inputs))
    grads = [torch.ones_like(result) for result in results]
    wanted = [*inputs, *getattr(function, "parameters", tuple)()]
    with Launches() as backward:
        torch.autograd.grad(results, wanted, grads)
    return forward.count, backward.count


def linear(p, x, name):
    return functional.linear(x, p[f"{name}.weight"], p.get(f"{name}.bias"))


# The members, their extra inputs, a formula, and the launches forward and backward: fused, and one by one.
FUSIONS = {
    "bias and activation": (
        lambda: [nn.BasicLinear(48, 80), nn.Bias(80), nn.GELU()],
        [],
        lambda p, x: formulas.gelu(linear(p, x, 0) + p["1.bias"]),
        ((1, 3), (3, 4)),
    ),
    "PyTorch's activation": (
        lambda: [nn.Linear(48, 80), torch.nn.GELU()],
        [],
        lambda p, x: functional.gelu(linear(p, x, 0)),
        ((1, 3), (2, 4)),
    ),
    "bias and residual": (
        lambda: [nn.Linear(48, 80), nn.AddExtraInput()],
        [80],
        lambda p, x, extra: linear(p, x, 0) + extra,
        ((1, 3), (2, 3)),
    ),
    "add and norm": (
        lambda: [nn.AddExtraInput(), nn.MakeExtraOutput(), nn.RMSNorm(48)],
        [48],
        lambda p, x, extra: (formulas.norm(x + extra, p["2.weight"]), x + extra),
        ((1, 1), (2, 2)),
    ),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_sequential_follows_its_formula_when_it_fuses(device, name):
    members, extras, formula, _ = FUSIONS[name]
    model = randomized(nn.Sequential(*members()).to(device))
    follows(model, formula, [sample(2, 35, width, device=device) for width in (48, *extras)])


@pytest.mark.parametrize("name", FUSIONS)
def test_sequential_launches_fewer_kernels_than_its_members(name):
    members, extras, _, expected = FUSIONS[name]
    model = nn.Sequential(*members()).cpu()
    inputs = [sample(30, width, device="cpu") for width in (48, *extras)]

    def apart(*args):
        return one_by_one(model, *args)

    apart.parameters = model.parameters
    assert (launches(model, inputs), launches(apart, inputs)) == expected


@pytest.mark.parametrize("width", [48, DEEP])
def test_a_long_sequential_with_foreign_members_hooks_and_broadcasts(device, width):
    members = [
        nn.MakeExtraOutput(), nn.LayerNorm(width), nn.Linear(width, 160), nn.SwiGLU(), nn.Linear(80, width),
        torch.nn.Tanh(), nn.Linear(width, 80), nn.AddExtraInput(), nn.Linear(80, 80), nn.ReLU(), nn.AddExtraInput(),
    ]  # fmt: skip
    model = randomized(nn.Sequential(*members).to(device))
    model[9].register_forward_hook(lambda module, inputs, output: 2 * output)

    def formula(p, x, first, second):
        inner = formulas.ACTIVATIONS["swiglu"](linear(p, formulas.norm(x, **within(p, "1")), 2))
        return 2 * linear(p, linear(p, linear(p, inner, 4).tanh(), 6) + first, 8).relu() + second, x

    follows(model, formula, [sample(*shape, device=device) for shape in ((70, width), (70, 80), (80,))])
    with pytest.raises(TypeError, match="expected 2 extra inputs, got 0"):
        model(sample(70, width, device=device))


def test_names_shapes_and_first_values_of_parameters():
    def shapes(module):
        return {name: list(value.shape) for name, value in module.state_dict().items() if name != "_extra_state"}

    assert shapes(nn.RMSNorm(hidden_size=8)) == {"weight": [8]}
    assert shapes(nn.Linear(8, 4, bias=False)) == {"weight": [4, 8]}
    assert shapes(nn.LayerNormLinear(8, 4)) == {
        "layer_norm_weight": [8], "layer_norm_bias": [8], "weight": [4, 8], "bias": [4],
    }  # fmt: skip
    layer = nn.LayerNormMLP(64, 96, normalization="RMSNorm", activation="geglu", zero_centered_gamma=True)
    assert shapes(layer) == {
        "layer_norm_weight": [64], "fc1_weight": [192, 64], "fc1_bias": [192], "fc2_weight": [64, 96], "fc2_bias": [64],
    }  # fmt: skip
    assert layer.fc1_weight.std().item() == pytest.approx(0.023, rel=0.05)
    assert not layer.layer_norm_weight.any()
    assert nn.Linear(2, 2, init_method=torch.nn.init.ones_).weight.sum() == 4
    assert layer.fc1_weight.is_cuda == torch.cuda.is_available()


def test_an_unsupported_option_may_be_turned_off():
    layer = nn.TransformerLayer(8, 8, 2, tp_size=1, tp_group=None, ub_overlap_ag=False, ub_bulk_dgrad=True)
    assert layer.state_dict().keys() == nn.TransformerLayer(8, 8, 2).state_dict().keys()


def test_checkpoints_load_with_any_empty_extra_state(device):
    with torch.device("meta"):
        late = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 80))
    model = randomized(copy.deepcopy(late).to_empty(device=device))
    weights, empty = dict(model.named_parameters()), torch.empty(0, dtype=torch.uint8)
    late.to_empty(device=device).load_state_dict(weights)
    late.load_state_dict(weights | {"0._extra_state": empty, "1._extra_state": None})
    x = [sample(70, 48, device=device)]
    near(with_gradients(late, x), with_gradients(model, x), 0)
    with pytest.raises(ValueError, match=r"1\._extra_state holds state in another library's format"):
        late.load_state_dict(weights | {"1._extra_state": torch.ones(9, dtype=torch.uint8)})


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (lambda **o: nn.Linear(4, 4, **o), "parallel_mode", "column"),
        (lambda **o: nn.Linear(4, 4, **o), "fuse_wgrad_accumulation", True),
        (lambda **o: nn.Linear(4, 4, device="cpu")(torch.ones(4), **o), "fp8_output", True),
        (lambda **o: nn.LayerNormLinear(4, 4, **o), "tp_size", 2),
        (lambda **o: nn.LayerNormMLP(4, 4, **o), "set_parallel_mode", True),
        (lambda **o: nn.LayerNormMLP(4, 4, activation_params=o), "glu_interleave_size", 32),
        (lambda **o: nn.RMSNorm(4, **o), "sequence_parallel", True),
        (lambda **o: nn.AddExtraInput(**o), "in_place", True),
        (lambda **o: nn.DotProductAttention(2, 4, **o), "softmax_type", "learnable"),
        (lambda **o: nn.TransformerLayer(4, 4, 2, **o), "tp_group", object()),
        (lambda **o: nn.TransformerLayer(4, 4, 2)(torch.ones(3, 4), **o), "inference_params", object()),
        (lambda **o: nn.DelayedScaling(**o), "fp8_dpa", True),
        (lambda **o: nn.fp8_autocast(**o).__enter__(), "calibrating", True),
        (lambda **o: nn.moe_unpermute(torch.ones(1, 1), torch.ones(1), **o), "pad_offsets", torch.ones(2)),
    ],
)
def test_an_unsupported_option_is_refused_by_name(make, name, value):
    with pytest.raises(NotImplementedError, match=f"does not support {name}"):
        make(**{name: value})
    with pytest.raises(TypeError, match="colour"):
        make(colour=1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.LayerNormMLP(4, 4, activation="mish"), ValueError, "activation to be one of"),
        (lambda: nn.LayerNormLinear(4, 4, normalization="Batch"), ValueError, "normalization"),
        (lambda: nn.Linear(4, 5, parameters_split=("a", "b")), ValueError, "parameters_split"),
        (lambda: nn.RMSNorm(4, device="cpu")(torch.ones(2, 5)), ValueError, r"ends in \[4\], got \[2, 5\]"),
        (lambda: nn.RMSNorm(4, device="meta")(torch.ones(2, 4)), ValueError, "the weight on cpu"),
        (lambda: nn.LayerNormMLP(4, 4, device="cpu")(torch.ones(2, 5)), ValueError, "width 4, got 5"),
        (lambda: nn.LayerNormMLP(4, 4, device="cpu")(torch.ones(2, 4).half()), TypeError, "float32.*float16"),
        (lambda: nn.SwiGLU()(torch.ones(2, 5)), ValueError, "even width"),
    ],
)
def test_bad_input_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()
