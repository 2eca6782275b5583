"""A sequence of modules that fuses neighbours."""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from ingot._torch.tensors import has_hooks
from ingot.nn import chain, fp8
from ingot.nn.activations import Curve
from ingot.nn.arguments import FLOATS, Device, autocast, placement, refuse, working_dtype
from ingot.nn.base import Layer
from ingot.nn.kernels.curves import Activation
from ingot.nn.linear import Linear
from ingot.nn.norms import Normalization


def _default_init(weight: Tensor) -> None:
    torch.nn.init.kaiming_uniform_(weight, a=math.sqrt(5))


class BasicLinear(Linear):
    """A linear layer with no bias, initialized as PyTorch's is."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        options.setdefault("init_method", _default_init)
        super().__init__(in_features, out_features, bias=False, **options)


class Bias(Layer):
    """Adds a vector along the last axis."""

    def __init__(
        self, size: int, *, device: Device = None, dtype: torch.dtype | None = None, **unsupported: Any
    ) -> None:
        super().__init__()
        refuse("Bias", unsupported, {"tensor_parallel": False, "tensor_parallel_group": None})
        self.bias = torch.nn.Parameter(torch.zeros(size, **placement("Bias", device, dtype, None)))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.bias)

    def forward(self, inp: Tensor) -> Tensor:
        return autocast(inp) + autocast(self.bias)


class AddExtraInput(Layer):
    """Adds the next of the extra inputs of its `Sequential`."""

    def __init__(self, **unsupported: Any) -> None:
        super().__init__()
        refuse("AddExtraInput", unsupported, {"in_place": False})

    def forward(self, inp: Tensor, extra: Tensor) -> Tensor:
        return inp + extra


class MakeExtraOutput(Layer):
    """Passes its input on, and makes it the next of the extra outputs of its `Sequential`."""

    def __init__(self, **unsupported: Any) -> None:
        super().__init__()
        refuse("MakeExtraOutput", unsupported, {"in_place": False})

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:
        return inp, inp


_ROLES: tuple[tuple[Any, str], ...] = (
    (AddExtraInput, "add"), (MakeExtraOutput, "tap"), (Normalization, "norm"), (Linear, "linear"), (Bias, "bias"),
    (Curve, "curve"), (torch.nn.GELU, "curve"), (torch.nn.ReLU, "curve"), (torch.nn.SiLU, "curve"),
)  # fmt: skip


def _role(module: Any) -> str:
    """What a chain can make of the module. One with hooks or a `forward` of its own must be called."""
    if has_hooks(module) or "forward" in module.__dict__:
        return "other"
    for kind, role in _ROLES:
        if isinstance(module, kind) and type(module).forward is kind.forward:
            unfit = (role == "norm" and module.weight.dim() > 1) or (role == "linear" and module.return_bias)
            return "other" if unfit else role
    return "other"


def _activation(module: Any) -> Activation:
    if isinstance(module, Curve):
        return module._activation
    if isinstance(module, torch.nn.GELU):
        return Activation("gelu" if module.approximate == "tanh" else "exact_gelu")
    return Activation("relu" if isinstance(module, torch.nn.ReLU) else "swish")


def _fits(extra: Tensor, x: Tensor, width: int) -> bool:
    """Whether a kernel can add it: PyTorch's own addition is left to broadcast and to promote."""
    return extra.dtype == (working_dtype(x) or x.dtype) and tuple(extra.shape) == (*x.shape[:-1], width)


class _Run:
    """One call's way through the modules."""

    def __init__(self, modules: list[Any], inputs: list[Tensor]) -> None:
        self.modules, self.roles = modules, [_role(module) for module in modules]
        self.at, self.inputs = 0, inputs
        self.outputs: list[Tensor] = []

    def _ahead(self, *roles: str) -> bool:
        return tuple(self.roles[self.at : self.at + len(roles)]) == roles

    def _take(self) -> Any:
        self.at += 1
        return self.modules[self.at - 1]

    def _matmul(self) -> chain.Matmul:
        matmul: chain.Matmul = self._take()._matmul(True)
        biases = matmul.biases
        if not biases and self._ahead("bias") and self.modules[self.at].bias.shape[0] == matmul.weights[0].shape[0]:
            biases = (self._take().bias,)
        activation = _activation(self._take()) if self._ahead("curve") else None
        return chain.Matmul(matmul.weights, biases, activation, matmul.scaling)

    def fused(self, x: Tensor) -> Tensor | None:
        """Runs the longest chain that starts here, if there is one."""
        if x.dim() == 0 or x.dtype not in FLOATS:
            return None
        start, width = self.at, x.shape[-1]
        addend = residual = first = None
        if (self._ahead("add", "norm") or self._ahead("add", "tap", "norm")) and _fits(self.inputs[0], x, width):
            self._take()
            addend = self.inputs.pop(0)
        tapped = self._ahead("tap", "norm")
        if tapped:
            self._take()
        if self._ahead("norm"):
            first = self._take()._norm()
        matmuls = []
        while self._ahead("linear"):
            matmul = self._matmul()
            matmuls.append(matmul)
            gated = matmul.activation is not None and matmul.activation.gated
            width = matmul.weights[0].shape[0] // (2 if gated else 1)
        if matmuls and self._ahead("add") and _fits(self.inputs[0], x, width):
            self._take()
            residual = self.inputs.pop(0)
        if self.at == start or (self.at == start + 1 and fp8.current.region is None):
            self.at = start
            return None
        results = chain.run("Sequential", x, first, matmuls, addend=addend, residual=residual, give_stream=tapped)
        if tapped:
            self.outputs.append(results.stream)
        return results.outputs[0]

    def single(self, x: Any) -> Any:
        module = self._take()
        if isinstance(module, AddExtraInput):
            return module(x, self.inputs.pop(0))
        if isinstance(module, MakeExtraOutput):
            x, extra = module(x)
            self.outputs.append(extra)
            return x
        return module(x)


class Sequential(torch.nn.Sequential):
    """Runs modules in order, with one kernel for neighbours where it can. Any module may be a member.

    Each `AddExtraInput` takes one more argument of the call, and each `MakeExtraOutput` adds one more result.
    """

    def __init__(self, *modules: Any) -> None:
        named = len(modules) == 1 and isinstance(modules[0], dict)
        super().__init__(*([OrderedDict(modules[0])] if named else modules))

    def __add__(self, other: torch.nn.Sequential) -> "Sequential":
        return Sequential(*self, *other)

    def forward(self, input: Any, *extra_inputs: Tensor) -> Any:
        modules = list(self._modules.values())
        needed = sum([isinstance(module, AddExtraInput) for module in modules])
        if len(extra_inputs) != needed:
            raise TypeError(f"Sequential: expected {needed} extra inputs, got {len(extra_inputs)}")
        run, x = _Run(modules, list(extra_inputs)), input
        while run.at < len(modules):
            out = run.fused(x) if isinstance(x, Tensor) else None
            x = run.single(x) if out is None else out
        return (x, *run.outputs) if run.outputs else x
