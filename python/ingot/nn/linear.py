"""Linear layers: alone, after a norm, and as a whole MLP."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot.nn import activations, chain, fp8
from ingot.nn.arguments import OVERLAP, TENSOR_PARALLEL, TRAINING, WARM_UP, Device, placement, refuse
from ingot.nn.base import Initializer, ScaledLayer, initialize
from ingot.nn.kernels.curves import Activation
from ingot.nn.norms import norm_parameters, reset_norm

Split = Sequence[str] | Mapping[str, int] | None
_COMMON = TENSOR_PARALLEL | OVERLAP | TRAINING
_LINEAR = _COMMON | {"parallel_mode": None, "ub_name": None}
_FP8_RESULTS = {"fp8_output": False, "fp8_grad": False}


def _parts(owner: str, split: Split, width: int) -> dict[str, int]:
    """The prefix of each weight's name, and its rows."""
    if split is None:
        return {"": width}
    sizes = dict(split) if isinstance(split, Mapping) else dict.fromkeys(split, width // max(len(split), 1))
    parts = {name.rstrip("_") + "_": size for name, size in sizes.items()}
    if isinstance(split, str) or sum(parts.values()) != width or min(parts.values(), default=0) <= 0:
        raise ValueError(f"{owner}: expected parameters_split to divide {width} outputs, got {split!r}")
    return parts


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _returned(out: Tensor, biases: Sequence[Tensor] | None, normed: Tensor | None) -> Any:
    """The result, then the bias if it is to be returned, which is empty if there is none, then the norm's result."""
    results = [out]
    if biases is not None:
        results.append(_joined(biases) if biases else out.new_empty(0))
    if normed is not None:
        results.append(normed)
    return out if len(results) == 1 else tuple(results)


class Projection(ScaledLayer):
    """One matmul, whose weight and bias may be kept in several named parts."""

    def _allocate(self, owner: str, shape: tuple[int, int], bias: bool, split: Split, where: Any) -> None:
        self.out_features, self.in_features = shape
        self.use_bias = bias
        parts = _parts(owner, split, self.out_features)
        self.weight_names = tuple(f"{prefix}weight" for prefix in parts)
        self.bias_names = tuple(f"{prefix}bias" for prefix in parts)
        for name, rows in zip(self.weight_names, parts.values()):
            self.register_parameter(name, torch.nn.Parameter(torch.empty(rows, self.in_features, **where)))
        for name, rows in zip(self.bias_names, parts.values()):
            self.register_parameter(name, torch.nn.Parameter(torch.empty(rows, **where)) if bias else None)

    def _weights(self) -> tuple[Tensor, ...]:
        return tuple([getattr(self, name) for name in self.weight_names])

    def _biases(self) -> tuple[Tensor, ...]:
        return tuple([getattr(self, name) for name in self.bias_names if getattr(self, name) is not None])

    def _reset(self, method: Initializer | None) -> None:
        for weight in self._weights():
            initialize(weight, method)
        for bias in self._biases():
            torch.nn.init.zeros_(bias)

    def _matmul(self, biased: bool, apart: bool = False) -> chain.Matmul:
        """With `apart`, each part gives a result of its own, which saves joining the weights and the gradients."""
        weights, biases = self._weights(), self._biases() if biased else ()
        if not apart:
            weights, biases = (_joined(weights),), (_joined(biases),) if biases else ()
        return chain.Matmul(weights, biases, None, self._scaling(0))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"


class Linear(Projection, torch.nn.Linear):
    """`x @ weight.T + bias`. With `return_bias` the bias is returned beside the result instead of being added.

    It is a `torch.nn.Linear`, so PyTorch's tensor-parallel styles apply to it.
    """

    def __init__(
        self, in_features: int, out_features: int, *, init_method: Initializer | None = None, bias: bool = True,
        return_bias: bool = False, params_dtype: torch.dtype | None = None, parameters_split: Split = None,
        device: Device = None, dtype: torch.dtype | None = None, name: str | None = None, **unsupported: Any,
    ) -> None:  # fmt: skip
        as_op = {"tensor_parallel_mode": None, "tensor_parallel_group": None, "accumulate_into_main_grad": False}
        own = {"rng_tracker_name": None, "rng_state_tracker_function": None, "save_original_input": False}
        refuse("Linear", unsupported, _LINEAR | as_op | own)
        where = placement("Linear", device, dtype, params_dtype)
        super().__init__(1, where["device"])
        self.init_method, self.return_bias, self.name = init_method, return_bias, name
        self._allocate("Linear", (out_features, in_features), bias, parameters_split, where)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset(self.init_method)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None, **unsupported: Any) -> Any:  # type: ignore[override]
        refuse("Linear", unsupported, _FP8_RESULTS)
        matmul = self._matmul(not self.return_bias)
        if fp8.current.region is None:
            out = torch.nn.functional.linear(inp, *matmul.weights, *matmul.biases)
        else:
            out = chain.run("Linear", inp, None, [matmul]).outputs[0]
        return _returned(out, self._biases() if self.return_bias else None, None)


class LayerNormLinear(Projection):
    """A norm and a linear layer. It returns the result, then the bias and the norm's result where those are asked."""

    def __init__(
        self, in_features: int, out_features: int, eps: float = 1e-5, *, init_method: Initializer | None = None,
        bias: bool = True, normalization: str = "LayerNorm", return_bias: bool = False,
        params_dtype: torch.dtype | None = None, return_layernorm_output: bool = False, parameters_split: Split = None,
        zero_centered_gamma: bool = False, device: Device = None, name: str | None = None, **unsupported: Any,
    ) -> None:  # fmt: skip
        owner = "LayerNormLinear"
        refuse(owner, unsupported, _LINEAR | {"return_layernorm_output_gathered": False})
        where = placement(owner, device, None, params_dtype)
        super().__init__(1, where["device"])
        self.eps, self.normalization, self.zero_centered_gamma = float(eps), normalization, zero_centered_gamma
        self.init_method, self.name = init_method, name
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output
        self.layer_norm_weight, self.layer_norm_bias = norm_parameters(owner, normalization, (in_features,), where)
        self._allocate(owner, (out_features, in_features), bias, parameters_split, where)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_norm(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma)
        self._reset(self.init_method)

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, *, _fusion: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> Any:  # fmt: skip
        """`_fusion` holds `chain.run`'s options for an enclosing layer, which gets all of its results."""
        refuse("LayerNormLinear", unsupported, _FP8_RESULTS)
        first = chain.Norm(self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        if _fusion is not None:
            return chain.run("LayerNormLinear", inp, first, [self._matmul(True, apart=True)], **_fusion)
        matmuls = [self._matmul(not self.return_bias)]
        results = chain.run("LayerNormLinear", inp, first, matmuls, give_normed=self.return_layernorm_output)
        return _returned(results.outputs[0], self._biases() if self.return_bias else None, results.normed)


class LayerNormMLP(ScaledLayer):
    """A norm, a linear layer, an activation and another linear layer. It returns what `LayerNormLinear` does."""

    def __init__(
        self, hidden_size: int, ffn_hidden_size: int, eps: float = 1e-5, *, return_bias: bool = False,
        init_method: Initializer | None = None, bias: bool = True, normalization: str = "LayerNorm",
        activation: str = "gelu", activation_params: Mapping[str, Any] | None = None,
        output_layer_init_method: Initializer | None = None, params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False, zero_centered_gamma: bool = False, device: Device = None,
        name: str | None = None, **unsupported: Any,
    ) -> None:  # fmt: skip
        owner = "LayerNormMLP"
        own = {"return_layernorm_output_gathered": False, "set_parallel_mode": False, "checkpoint": False}
        refuse(owner, unsupported, _COMMON | WARM_UP | own)
        where = placement(owner, device, None, params_dtype)
        super().__init__(2, where["device"])
        self.eps, self.normalization, self.zero_centered_gamma = float(eps), normalization, zero_centered_gamma
        self.init_method, self.output_layer_init_method, self.name = init_method, output_layer_init_method, name
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output
        self.activation = activation
        self._activation: Activation = activations.named(owner, activation, activation_params)
        self.layer_norm_weight, self.layer_norm_bias = norm_parameters(owner, normalization, (hidden_size,), where)
        inner = ffn_hidden_size * (2 if self._activation.gated else 1)
        self.fc1_weight = torch.nn.Parameter(torch.empty(inner, hidden_size, **where))
        self.fc1_bias = torch.nn.Parameter(torch.empty(inner, **where)) if bias else None
        self.fc2_weight = torch.nn.Parameter(torch.empty(hidden_size, ffn_hidden_size, **where))
        self.fc2_bias = torch.nn.Parameter(torch.empty(hidden_size, **where)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_norm(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma)
        initialize(self.fc1_weight, self.init_method)
        initialize(self.fc2_weight, self.output_layer_init_method)
        for bias in (self.fc1_bias, self.fc2_bias):
            if bias is not None:
                torch.nn.init.zeros_(bias)

    def extra_repr(self) -> str:
        return f"{self.fc2_weight.shape[0]}, {self.fc2_weight.shape[1]}, activation={self.activation!r}"

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, *, _fusion: Mapping[str, Any] | None = None
    ) -> Any:
        first = chain.Norm(self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        inner, outer = (() if bias is None else (bias,) for bias in (self.fc1_bias, self.fc2_bias))
        matmuls = [
            chain.Matmul((self.fc1_weight,), inner, self._activation, self._scaling(0)),
            chain.Matmul((self.fc2_weight,), () if self.return_bias else outer, None, self._scaling(1)),
        ]
        if _fusion is not None:
            return chain.run("LayerNormMLP", inp, first, matmuls, **_fusion)
        results = chain.run("LayerNormMLP", inp, first, matmuls, give_normed=self.return_layernorm_output)
        return _returned(results.outputs[0], outer if self.return_bias else None, results.normed)
