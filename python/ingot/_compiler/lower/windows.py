"""The windows of a pooling op, along the last axes of a tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lower.tensor import Number, Shape, Tensor


@dataclasses.dataclass(frozen=True)
class Windows:
    """Along one axis. Window w has every `gap`th element of [start(w), end(w)), which may reach into the padding."""

    start: Callable[[Index], Index]
    end: Callable[[Index], Index]
    # The most elements of one window.
    taps: Number
    # The last window that starts at or before an element, and the most windows that span one.
    last: Callable[[Index], Index]
    overlap: Number
    gap: int = 1


def fixed(taps: Number, stride: Number, padding: int = 0, gap: int = 1) -> Windows:
    span = Index(gap) * (taps - 1) + 1
    return Windows(
        start=lambda w: w * stride - padding,
        end=lambda w: w * stride - padding + span,
        taps=taps,
        last=lambda i: (i + padding) // stride,
        overlap=(span - 1) // stride + 1,
        gap=gap,
    )


def adaptive(size: Index, count: Index) -> Windows:
    """`count` windows that share `size` elements as evenly as they can."""
    size, count = _ir.maximum(size, 1), _ir.maximum(count, 1)
    if size % count == 0:
        return fixed(_ir.maximum(size // count, 1), _ir.maximum(size // count, 1))
    return Windows(
        start=lambda w: w * size // count,
        end=lambda w: ((w + 1) * size + count - 1) // count,
        taps=(size + 2 * count - 2) // count,
        last=lambda i: ((i + 1) * count - 1) // size,
        overlap=(count + 2 * size - 2) // size,
    )


def unfolded(x: Tensor, axes: dict[int, Windows], shape: Shape, fill: Any) -> Tensor:
    """The elements of each window of a result of this shape, along one more axis for each of `axes`."""

    def at(*point: Index) -> list[Index]:
        taps = dict(zip(axes, point[x.ndim :]))
        return [axes[a].start(i) + axes[a].gap * taps[a] if a in axes else i for a, i in enumerate(point[: x.ndim])]

    def margins(*point: Index) -> list[Index]:
        return [windows.end(point[a]) - 1 - at(*point)[a] for a, windows in axes.items()]

    return x.padded([*shape, *(windows.taps for windows in axes.values())], at, fill, margins)


def covering(y: Tensor, axes: dict[int, Windows], shape: Shape, fill: Any) -> Tensor:
    """The reverse: for each element of an operand of this shape, what `y` has for the windows that span it."""

    def at(*point: Index) -> list[Index]:
        back = dict(zip(axes, point[y.ndim :]))
        return [axes[a].last(i) - back[a] if a in axes else i for a, i in enumerate(point[: y.ndim])]

    def margins(*point: Index) -> list[Index]:
        return [windows.end(at(*point)[a]) - 1 - point[a] for a, windows in axes.items()]

    return y.padded([*shape, *(windows.overlap for windows in axes.values())], at, fill, margins)


def last_axes(x: Tensor, windows: Sequence[Windows]) -> dict[int, Windows]:
    return dict(enumerate(windows, x.ndim - len(windows)))
