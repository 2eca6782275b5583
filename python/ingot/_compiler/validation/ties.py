"""Decides near ties the other way. A tie is where a value is within its own rounding error of changing a decision."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ingot._torch import pytree
from ingot._torch.dispatch import schema_of

_STEPS = {
    *("gt", "ge", "lt", "le", "sign", "sgn", "signbit", "heaviside", "bucketize", "searchsorted"),
    *("floor", "ceil", "round", "trunc", "frac", "floor_divide", "remainder", "fmod", "threshold", "hardshrink"),
}
_RANKINGS = {"topk", "sort", "argmax", "argmin", "max", "min"}
_ORDER_STATISTICS = {"kthvalue", "median", "nanmedian", "mode"}
# A margin is this many times the error that was seen, which is only one draw.
_SPREAD = 5
# So many values together show how large errors are.
_NEIGHBOURS = 8


def _margin(narrow: torch.Tensor, wide: torch.Tensor) -> torch.Tensor:
    """How far rounding may have moved each element: not at all, where both precisions agree exactly."""
    if not wide.is_floating_point() or wide.numel() == 0:
        return torch.zeros_like(wide)
    error = (narrow.to(wide.dtype) - wide).abs().nan_to_num(0, 0, 0)
    length = wide.shape[-1] if wide.ndim and wide.shape[-1] >= _NEIGHBOURS else wide.numel()
    seen, size = error.where(error > 0, torch.nan).reshape(-1, length), wide.abs().reshape(-1, length)
    usual = seen.nanmedian(-1, keepdim=True).values.maximum((seen / size).nanmedian(-1, keepdim=True).values * size)
    usual = usual.maximum(size * torch.finfo(narrow.dtype).eps / 4).nan_to_num(0, 0, 0).view(wide.shape)
    return _SPREAD * error.maximum(usual).where(error > 0, 0)


class Ties:
    """Round 0 turns the ties that decide what a ranking keeps, round 1 its other ties, and later ones a random half."""

    def __init__(self, number: int, random: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._number, self._random = number, random

    def _some(self, tied: torch.Tensor) -> torch.Tensor:
        return tied if self._number < 2 else tied & (self._random(tied) < 0.5)

    def turned(self, op: Any, name: str, narrow: Any, wide: Any, result: Any) -> torch.Tensor | None:
        """The op's last result with its ties turned, if it decides anything. Both hold (arguments, keywords)."""
        last = result[-1] if isinstance(result, tuple) and result else result
        if not isinstance(last, torch.Tensor) or last.numel() == 0:
            return None
        if last.dtype == torch.int64 and (name in _ORDER_STATISTICS or name in _RANKINGS):
            given = dict(zip((a.name for a in schema_of(op).arguments), narrow[0])) | narrow[1]
            if name in _ORDER_STATISTICS:
                return self._other_occurrence(given, result) if isinstance(result, tuple) else None
            has_indices = isinstance(result, tuple) or name.startswith("arg")
            return self._ranking(name, given, wide[0][0], last) if has_indices and given["self"].ndim else None
        to_integer = name in ("_to_copy", "copy") and not (last.is_floating_point() or last.is_complex())
        if name in _STEPS or narrow[1].get("rounding_mode") or (to_integer and last.dtype != torch.bool):
            return self._step(op, narrow, wide, last)
        return self._equality(narrow[0], wide[0], last) if name in ("eq", "ne") else None

    def _step(self, op: Any, narrow: Any, wide: Any, result: torch.Tensor) -> torch.Tensor | None:
        pairs = enumerate(zip(narrow[0], wide[0], strict=True))
        margins = {i: _margin(a, b) for i, (a, b) in pairs if isinstance(b, torch.Tensor) and b.is_floating_point()}
        if not any(margin.any() for margin in margins.values()):
            return None

        def shifted(sign: int) -> torch.Tensor:
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, wide)
            moved = [x + sign * (-1) ** i * margins[i] if i in margins else x for i, x in enumerate(args)]
            found: torch.Tensor = op(*moved, **kwargs).to(result.dtype)
            return found

        up, down = shifted(1), shifted(-1)
        farther = torch.where(
            (up.double() - result.double()).abs() >= (down.double() - result.double()).abs(), up, down
        )
        tied = farther != result
        if result.dtype == torch.bool and len(margins) == 2 and torch.Tag.pointwise in op.tags:
            # A value is not tied with itself, as it would seem in `x >= x.max()`.
            tied &= wide[0][0] != wide[0][1]
        return torch.where(self._some(tied), farther, result)

    def _equality(self, narrow: Any, wide: Any, result: torch.Tensor) -> torch.Tensor | None:
        margins = [_margin(a, b) for a, b in zip(narrow, wide) if isinstance(b, torch.Tensor) and b.is_floating_point()]
        if not margins:
            return None
        gap = (wide[0] - wide[1]).abs()
        near = (gap > 0) & (gap <= sum(margins))
        return torch.where(self._some(near), result == 0, result != 0).to(result.dtype)

    def _ranking(self, name: str, given: dict[str, Any], wide: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        narrow, axis = given["self"], given.get("dim", None if name.startswith("arg") else -1)
        if axis is None:
            narrow, wide, axis = narrow.flatten(), wide.flatten(), 0
        narrow, wide = narrow.movedim(axis, -1), wide.movedim(axis, -1)
        kept = narrow.shape[-1] if name == "sort" else given.get("k", 1)
        descending = given.get("descending", False) if name == "sort" else given.get("largest", "min" not in name)
        order = narrow.sort(stable=True, descending=descending).indices[..., : kept + _NEIGHBOURS].clone()
        values = narrow.gather(-1, order)
        margin = _margin(values, wide.gather(-1, order)).double()
        gap, allowed = values.double().diff().abs().nan_to_num(0, torch.inf), margin[..., 1:] + margin[..., :-1]
        # Of equal values, `topk` and an unstable sort may give any first.
        any_order = name == "topk" or (name == "sort" and not given.get("stable"))
        tied = (gap <= allowed) & ((allowed > 0) | any_order)
        tied &= (
            torch.arange(tied.shape[-1], device=tied.device) - kept + 1 + (self._number if kept > 1 else 0)
        ) % 2 == 0
        tied = self._some(tied)
        swapped = order.clone()
        swapped[..., :-1] = torch.where(tied, order[..., 1:], order[..., :-1])
        swapped[..., 1:] = torch.where(tied, order[..., :-1], swapped[..., 1:])
        turned = swapped[..., :kept].movedim(-1, axis).reshape(indices.shape)
        return turned if given.get("sorted", True) or self._number % 2 else turned.flip(axis)

    def _other_occurrence(self, given: dict[str, Any], result: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
        """The first or the last place of the value that was found, since any of them is right."""
        x, axis = given["self"], given.get("dim", -1)
        if x.ndim == 0:
            return None
        equal = (x == (result[0] if result[0].ndim == x.ndim else result[0].unsqueeze(axis))).byte()
        place = x.shape[axis] - 1 - equal.flip(axis).argmax(axis) if self._number % 2 else equal.argmax(axis)
        found: torch.Tensor = place.reshape(result[1].shape)
        return found
