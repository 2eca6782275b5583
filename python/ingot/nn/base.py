"""What the layers share as modules: extra state, and the FP8 state of those that have matmuls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ingot.nn import fp8

Initializer = Callable[[Tensor], Any]
_EXTRA = "_extra_state"


def initialize(weight: Tensor, method: Initializer | None) -> None:
    with torch.no_grad():
        weight.normal_(0.0, 0.023) if method is None else method(weight)


class Layer(torch.nn.Module):
    """Loads a checkpoint with or without the `_extra_state` that Transformer Engine gives every module."""

    def _load_extra_state(self, state: Any, key: str) -> None:
        if state is not None and not (isinstance(state, Tensor) and state.numel() == 0):
            raise ValueError(
                f"{key} holds state in another library's format, which cannot be read. Leave it out to load the "
                "weights alone; FP8 scales then start again."
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *others: Any
    ) -> None:
        key = prefix + _EXTRA
        # PyTorch hands each module a copy of the caller's dict.
        state = state_dict.pop(key, None)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *others)
        if key in missing:
            missing.remove(key)
        self._load_extra_state(state, key)


class ScaledLayer(Layer):
    """A layer with matmuls, which `fp8_autocast` runs in FP8."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Copies and unpickled modules come through here too, but not through __init__.
        module = super().__new__(cls)
        fp8.enrol(module)
        return module

    def __init__(self, matmuls: int, device: torch.device) -> None:
        # Linear derives from torch.nn.Linear too, whose constructor would allocate weights of its own.
        torch.nn.Module.__init__(self)
        self._scalings = tuple(fp8.Scaling(device) for _ in range(matmuls))

    def _fit_scalings(self, length: int = 0, *, idle: bool = False) -> None:
        """The state follows the weights, which a sharding wrapper may move without telling the module.

        An idle layer's weights may only be parked on the host, so then its state stays on the GPU.
        """
        weight = next(self.parameters(), None)
        for scaling in self._scalings:
            if weight is None or (idle and weight.is_cpu and scaling.forward.is_cuda):
                scaling.fit(scaling.forward.device, length)
            else:
                scaling.fit(weight.device, length)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._fit_scalings()
        return self

    def _scaling(self, matmul: int) -> fp8.Scaling | None:
        """The matmul's state, if it is to run in FP8 now."""
        region = fp8.current.region
        if region is None:
            fp8.check_not_recomputing()
            return None
        if torch.compiler.is_dynamo_compiling():
            fp8.fit_all(region.recipe.amax_history_len)
        else:
            self._fit_scalings(region.recipe.amax_history_len)
        fp8.use(self._scalings[matmul], region)
        return self._scalings[matmul]

    @property
    def fp8_meta(self) -> dict[str, fp8.Scales]:
        """A copy of the scales and histories, with 3 forward and 2 backward columns for each matmul."""
        length = max(scaling.length for scaling in self._scalings)
        forward = torch.cat([scaling.forward for scaling in self._scalings]).t()
        backward = torch.cat([scaling.backward for scaling in self._scalings]).t()
        return {
            "scaling_fwd": fp8.Scales(forward[0], forward[1 : 1 + length]),
            "scaling_bwd": fp8.Scales(backward[0], backward[1 : 1 + length]),
        }

    def _states(self) -> list[Tensor]:
        return [state for scaling in self._scalings for state in (scaling.forward, scaling.backward)]

    def get_extra_state(self) -> Tensor:
        return torch.cat(self._states())

    def set_extra_state(self, state: Any) -> None:
        self._load_extra_state(state, _EXTRA)

    def _load_extra_state(self, state: Any, key: str) -> None:
        if not (isinstance(state, Tensor) and state.is_floating_point() and state.dim() == 2):
            super()._load_extra_state(state, key)
            return
        slots = [len(own) for own in self._states()]
        if state.dtype != torch.float32 or len(state) != sum(slots) or state.shape[1] < 2:
            raise ValueError(f"expected {key} of float32 [{sum(slots)}, n], got {state.dtype} {list(state.shape)}")
        self._fit_scalings(state.shape[1] - 1)
        for own, given in zip(self._states(), state.split(slots)):
            own.copy_(torch.nn.functional.pad(given, (0, own.shape[1] - given.shape[1])))
