"""The activations, by name and as members of a `Sequential`. A gated one applies its curve to the first half."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ingot.nn.arguments import autocast, check_float, one_of, refuse
from ingot.nn.base import Layer
from ingot.nn.kernels.curves import Activation
from ingot.nn.kernels.pointwise import activation

_QUICK = 1.702
_BY_NAME = {
    "gelu": Activation("gelu"),
    "geglu": Activation("gelu", True),
    "glu": Activation("sigmoid", True),
    "qgelu": Activation("swish", False, _QUICK),
    "qgeglu": Activation("swish", True, _QUICK),
    "relu": Activation("relu"),
    "reglu": Activation("relu", True),
    "srelu": Activation("squared_relu"),
    "sreglu": Activation("squared_relu", True),
    "silu": Activation("swish"),
    "swiglu": Activation("swish", True),
    "clamped_swiglu": Activation("swish", True, _QUICK, 7.0),
}
_UNSUPPORTED = {"cache_quantized_input": False, "glu_interleave_size": None, "glu_linear_offset": 1.0}


def named(owner: str, name: str, options: Mapping[str, Any] | None = None) -> Activation:
    one_of(owner, "activation", name, _BY_NAME)
    kind, rest = _BY_NAME[name], dict(options or {})
    if name == "clamped_swiglu":
        kind = kind._replace(alpha=float(rest.pop("alpha", kind.alpha)), limit=float(rest.pop("limit", kind.limit)))
        if not kind.limit > 0:
            raise ValueError(f"{owner}: expected a positive limit, got {kind.limit}")
    refuse(f"{owner}'s activation {name!r}", rest, _UNSUPPORTED)
    return kind


class Curve(Layer):
    _name: str

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._activation = named(type(self).__name__, self._name, options)

    def forward(self, inp: Tensor) -> Tensor:
        x = autocast(inp)
        check_float(self._name, "an input", x)
        if x.dim() == 0 or (self._activation.gated and x.shape[-1] % 2 != 0):
            needed = "an even width" if self._activation.gated else "at least one axis"
            raise ValueError(f"{self._name}: expected an input with {needed}, got shape {list(x.shape)}")
        return activation(x, *self._activation)


class GELU(Curve):
    """The tanh approximation."""

    _name = "gelu"


class GEGLU(Curve):
    """`GELU(a) * b`."""

    _name = "geglu"


class GLU(Curve):
    """`sigmoid(a) * b`."""

    _name = "glu"


class QGELU(Curve):
    """`x * sigmoid(1.702 * x)`."""

    _name = "qgelu"


class QGEGLU(Curve):
    """`QGELU(a) * b`."""

    _name = "qgeglu"


class ReLU(Curve):
    """`max(x, 0)`."""

    _name = "relu"


class ReGLU(Curve):
    """`ReLU(a) * b`."""

    _name = "reglu"


class SReLU(Curve):
    """`max(x, 0) ** 2`."""

    _name = "srelu"


class SReGLU(Curve):
    """`SReLU(a) * b`."""

    _name = "sreglu"


class SiLU(Curve):
    """`x * sigmoid(x)`."""

    _name = "silu"


class SwiGLU(Curve):
    """`SiLU(a) * b`."""

    _name = "swiglu"


class ClampedSwiGLU(Curve):
    """`a * sigmoid(alpha * a) * (b + 1)`, with `a` at most `limit` and `b` within it. They default to 1.702 and 7."""

    _name = "clamped_swiglu"
