"""Compares one tensor with eager's, row by row. Rows that fail stay open for evidence that rounding explains them."""

from __future__ import annotations

import math
from typing import Any

import torch

# A difference of this fraction of an element, or of its row's usual size, needs no explanation.
_FLOORS = {torch.float64: 1e-6, torch.float32: 1e-4}
# A row's error may be this many times eager's own, and up to `_ELEMENT` times in a short row or in one element.
_ROW, _ELEMENT = 3, 8
_LOOSE = 0.1
_CHUNK = 1 << 23
# PyTorch gives fewer elements than this to one thread. On a busy machine, an op on all threads waits milliseconds.
_HOST_CHUNK = (1 << 15) - 1


def _tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """A row lies along the last axis that has more than one element."""
    length = next((size for size in reversed(tensor.shape) if size != 1), 1)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()).reshape(-1, 2 * length)
    return tensor.reshape(-1, length)


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """0 between equal infinities or two NaNs, and infinite between one of these and anything else."""
    if not a.is_floating_point():
        return torch.where(a != b, torch.inf, 0.0)
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill_(same, 0)


def _norm(x: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float64)
    return norm


class Comparison:
    """`usual` is eager's own relative error in this tensor, where an earlier call has shown it."""

    def __init__(self, got: Any, expected: Any, usual: float = 0.0) -> None:
        got, expected = _tensor(got), _tensor(expected)
        self.usual = usual
        self.largest = self.relative = 0.0
        # Counts the places that differ where a tie, rounding or memory that nothing wrote leaves eager's value open.
        self.excused = 0
        # By how many times the worst open row exceeds what is allowed.
        self.excess = 0.0
        self.shape, self._dtype = expected.shape, expected.dtype.to_real()
        self.other_form = ""
        self._open = torch.empty(0, dtype=torch.int64)
        if got.dtype != expected.dtype or got.shape != expected.shape:
            forms = (f"{x.dtype} {list(x.shape)}" for x in (got, expected))
            self.other_form, self.excess = "it is {}, where eager gives {}".format(*forms), math.inf
        elif got.numel():
            device = expected.device if got.is_cpu else got.device
            self._compare(_rows(got).to(device), _rows(expected).to(device))

    @property
    def is_open(self) -> bool:
        return bool(self.other_form) or len(self._open) > 0

    def _working(self, x: torch.Tensor) -> torch.Tensor:
        if not self._dtype.is_floating_point:
            return x.long()
        return x.double() if self._dtype == torch.float64 else x.float()

    def _compare(self, got: torch.Tensor, expected: torch.Tensor) -> None:
        errors = sizes = 0.0
        failing, counted = [], 0
        step = got.is_cpu * _HOST_CHUNK // got.shape[1] or max(_CHUNK // got.shape[1], 1)
        for start in range(0, len(got), step):
            a, b = (x[start : start + step] for x in (got, expected))
            a, b = self._working(a), self._working(b)
            if torch.equal(a, b):
                continue
            if a.is_floating_point():
                sizes, counted = sizes + float(_norm(b.nan_to_num(0, 0, 0)).square().sum()), counted + len(b)
            # A call writes few rows of a cache.
            unequal = (a != b).any(1).nonzero()[:, 0]
            a, b = (a, b) if len(unequal) == len(a) else (a.index_select(0, unequal), b.index_select(0, unequal))
            error = _distance(a, b)
            if a.is_floating_point():
                finite = error.nan_to_num(0, 0)
                self.largest = max(self.largest, float(finite.max()))
                errors += float(_norm(finite).square().sum())
            failing.append(start + unequal[self._excess(error, b)[:, 0] > 1])
        self.relative = math.sqrt(errors / sizes) if sizes else 0.0
        self._row_size = math.sqrt(sizes / max(counted, 1))
        if failing and len(rows := torch.cat(failing)):
            self._open, self._got, self._expected = rows, got[rows], expected[rows]
            self._own: tuple[torch.Tensor, torch.Tensor] | None = None
            self.excess = math.inf

    def _excess(
        self, error: torch.Tensor, expected: torch.Tensor, own: tuple[torch.Tensor, torch.Tensor] | None = None
    ) -> torch.Tensor:
        """For each row, its error over what is allowed. `own` has eager's error by element, and its norm by row.

        Only elements that differ count towards a row's size and error, so that a mask of -1e9 loosens nothing.
        """
        error = error if own is None else error.masked_fill(own[0].isinf(), 0)
        if not self._dtype.is_floating_point:
            return error.amax(-1, keepdim=True)
        differs, info = error > 0, torch.finfo(self._dtype)
        count = differs.sum(-1, keepdim=True).clamp(min=1)
        size = expected.abs().nan_to_num_(0, 0).mul_(differs)
        floor = _FLOORS.get(self._dtype) or min(2 * info.eps, 0.25)
        # A GPU flushes the smallest 32-bit floats to zero.
        least = info.tiny * (1 if info.tiny < 1e-30 else 2 * info.eps)
        over = (error - floor * size.maximum(size.mean(-1, keepdim=True) * size.shape[1] / count) - least).clamp_(min=0)
        norm = self.usual * _norm(size) if own is None else own[1]
        each = (_ELEMENT * norm / count.sqrt()).to(over.dtype)
        each = each if own is None else each.maximum(_ROW * own[0])
        by_row = _norm(over) / ((_ROW + (_ELEMENT - _ROW) / count.sqrt()) * norm)
        return (over / each).nan_to_num_(0, torch.inf).amax(-1, keepdim=True).maximum(by_row.nan_to_num(0, torch.inf))

    def _open_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = _rows(tensor)
        return rows[self._open.to(rows.device)].to(self._open.device)

    def is_repeated_by(self, again: Any, precise: Any) -> bool:
        """Whether another eager run gave most open rows as before, to within its own error. NaN and 0 are blanks."""
        again, precise = _tensor(again), _tensor(precise)
        if again.shape != self.shape or self.other_form:
            return again.shape == self.shape
        expected = self._working(self._expected)
        again, precise = (self._open_rows(x).to(expected.dtype) for x in (again, precise))
        again, precise = (x.where(~again.isnan() & (again != 0), expected) for x in (again, precise))
        second = Comparison(again.to(self._dtype), self._expected)
        second.explain(expected + (precise - again).nan_to_num(0, 0, 0))
        return 2 * len(second._open) <= len(self._open)

    def assume(self, relative: float) -> None:
        """Takes this for eager's own error."""
        if not self.other_form and self._dtype.is_floating_point:
            second = Comparison(self._got, self._expected, relative)
            self._open, self._got, self._expected = (x[second._open] for x in (self._open, self._got, self._expected))
            self._own = None

    def explain(self, other: Any) -> None:
        """Closes the rows that are near enough to eager's, seeing that `other` is an equally right result."""
        other = _tensor(other)
        if other.shape != self.shape:
            # A tie decides the size.
            self.excused, self.other_form, self._open = max(math.prod(self.shape), 1), "", self._open[:0]
            return
        if self.other_form or not self.is_open:
            return
        other = self._open_rows(other)
        step = max(_CHUNK // other.shape[1], 1)
        parts = [self._explain(slice(start, start + step), other) for start in range(0, len(other), step)]
        kept, each, norm, usual = map(torch.cat, zip(*(part[:4] for part in parts), strict=True))
        self.excess = max(part[4] for part in parts)
        if self._own is None:
            self.usual = float(usual.nan_to_num(0, 0).median())
        self._own = each, norm
        self._open, self._got, self._expected = self._open[kept], self._got[kept], self._expected[kept]

    def _explain(self, rows: slice, other: torch.Tensor) -> Any:
        got, expected = self._working(self._got[rows]), self._working(self._expected[rows])
        error = _distance(got, expected)
        wide = other[rows].to(torch.float64 if other.dtype == torch.float64 else expected.dtype)
        each = _distance(wide, expected.to(wide.dtype)).to(error.dtype)
        usual = _norm(each.nan_to_num(0, 0)) / _norm(expected.float().nan_to_num(0, 0, 0))
        each = each.where(error > 0, 0)
        norm = _norm(each.nan_to_num(0, 0))
        if self._own is not None:
            each, norm = each.maximum(self._own[0][rows]), norm.maximum(self._own[1][rows])
        excess = self._excess(error, expected, (each, norm))[:, 0]
        kept = excess > 1
        # A row that is next to zero has been compared well enough, as its error is small beside the other rows.
        loose = (_ROW * usual >= 1) & (_ROW * norm >= _LOOSE * self._row_size)
        self.excused += int(each[~kept].isinf().sum()) + int(loose[~kept].sum())
        return kept, each[kept], norm[kept], usual[:, 0], float(excess.max())

    @property
    def problem(self) -> str:
        """Describes the first open row."""
        if self.other_form or not self.is_open:
            return self.other_form
        got, expected = self._working(self._got), self._working(self._expected)
        error = _distance(got, expected)
        error = error if self._own is None else error.masked_fill(self._own[0].isinf(), 0)
        total, length = math.prod(self.shape), error.shape[1]
        row, column = divmod(int(error.argmax()), length)
        found = f"{got[row, column].item():.6g} where eager gives {expected[row, column].item():.6g}"
        where = f"row {int(self._open[row])}, element {column} is {found}"
        if not self._dtype.is_floating_point:
            return f"{int(error.isinf().sum())} of {total} elements differ, and no tie explains it: {where}"
        if error[row, column].isinf():
            return f"{int(error.isinf().sum())} of {total} elements differ in being NaN or infinite: {where}"
        own = (
            ""
            if self._own is None
            else f", and rounding explains {float(self._own[0][row].nan_to_num(0, 0).max()):.2g}"
        )
        return f"the largest error is {float(error[row, column]):.3g}{own}: {where}"
