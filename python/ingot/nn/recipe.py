"""The settings of FP8 with delayed scaling."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable

from torch import Tensor

from ingot.nn.arguments import one_of, refuse

DEFAULT_HISTORY = 1024


class Format(enum.Enum):
    """HYBRID casts gradients to e5m2, and all else to e4m3. No GPU multiplies two e5m2 matrices."""

    E4M3 = "E4M3"
    E5M2 = "E5M2"
    HYBRID = "HYBRID"


@dataclasses.dataclass(frozen=True)
class DelayedScaling:
    """Scales each tensor by the largest magnitudes that it had in earlier steps.

    `amax_compute_algo` may be a function of the history, [length, tensors]. `scaling_factor_compute_algo` takes the
    amax, the old scale, the format's largest number and this recipe.
    """

    margin: float = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = DEFAULT_HISTORY
    amax_compute_algo: str | Callable[[Tensor], Tensor] = "max"
    scaling_factor_compute_algo: Callable[[Tensor, Tensor, float, DelayedScaling], Tensor] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def __post_init__(self) -> None:
        attention = {"fp8_dpa": self.fp8_dpa, "fp8_mha": self.fp8_mha}
        refuse("DelayedScaling", attention, {"fp8_dpa": False, "fp8_mha": False})
        one_of("DelayedScaling", "fp8_format", self.fp8_format, (Format.HYBRID, Format.E4M3))
        if not callable(self.amax_compute_algo):
            one_of("DelayedScaling", "amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        if self.amax_history_len < 1:
            raise ValueError(f"DelayedScaling: expected a positive amax_history_len, got {self.amax_history_len}")
