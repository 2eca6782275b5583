"""Makes another call from an example: other sizes, and other values of the kind that each input seems to hold.

The kind is a guess, so a call may be invalid. Run it under a `Screen`, which finds that out before a GPU does.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any

import torch

from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.shapes import Dimension, Size

# Beyond this a float is taken for part of a mask, as -1e4 and finfo.min are.
_MASKING = 1e4
_WIDEST_PERMUTATION = 1 << 20
_INDEX_TYPES = (torch.int64, torch.int32, torch.int16)


class Vary(enum.IntEnum):
    """What differs from the example besides its sizes. Each is likelier to be valid than the one before."""

    EVERYTHING = 0
    FLOATS = 1
    NOTHING = 2


@dataclasses.dataclass(eq=False)
class MadeUp(Example):
    """`stretched` says that its offsets or lengths had to describe a longer part than any of the example's, and
    `repeated` that it has equal indices where the example's were all different."""

    stretched: bool = False
    repeated: bool = False


def _resized(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Cut, or repeated, along each axis."""
    if tensor.numel() == 0:
        return tensor.new_zeros(shape)
    for axis in sorted(range(tensor.ndim), key=lambda axis: shape[axis] / tensor.shape[axis]):
        if shape[axis] > tensor.shape[axis]:
            tensor = torch.cat([tensor] * math.ceil(shape[axis] / tensor.shape[axis]), axis)
        tensor = tensor.narrow(axis, 0, shape[axis])
    return tensor


def _ascends(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 0 and tensor.shape[-1] > 1 and bool((tensor.diff() >= 0).all())


def _is_distinct(tensor: torch.Tensor) -> bool:
    return len(tensor.unique()) == tensor.numel()


@dataclasses.dataclass
class _Maker:
    """`sizes` maps each size of the example that varies to what it becomes."""

    sizes: dict[int, int]
    vary: Vary
    seed: int
    keep_repeats: bool
    stretched: bool = False
    repeated: bool = False

    def _random(self, device: torch.device) -> dict[str, Any]:
        self.seed += 1
        return {"generator": torch.Generator(device).manual_seed(self.seed), "device": device}

    def tensor(self, example: torch.Tensor, shape: list[int], vary_floats: bool) -> torch.Tensor:
        values = example.detach()
        if values.numel() == 0 or 0 in shape:
            values = values.new_zeros(shape)
        elif values.is_complex():
            parts = [self.tensor(part, shape, vary_floats).double() for part in (values.real, values.imag)]
            values = torch.complex(*parts)
        elif not values.is_floating_point():
            values = self._integers(values.long(), shape, indexes=values.dtype in _INDEX_TYPES)
        else:
            values = values if values.dtype == torch.float64 else values.float()
            values = self._floats(values, shape) if vary_floats else _resized(values, shape)
        # The package, and so a kernel, sees the example's order of axes.
        dense = example.is_contiguous() or 0 in example.stride()
        order = list(range(example.ndim)) if dense else example.dim_order()
        return torch.empty_permuted(shape, order, dtype=example.dtype, device=example.device).copy_(values)

    def _floats(self, x: torch.Tensor, shape: list[int]) -> torch.Tensor:
        low, high = float(x.min()), float(x.max())
        random: dict[str, Any] = self._random(x.device) | {"dtype": x.dtype}
        bold = self.vary is Vary.EVERYTHING
        if not (low > -_MASKING and math.isfinite(high)):
            return _resized(x, shape)
        if low == high:
            if bold:
                return low + torch.randn(shape, **random) * (abs(low) or 1)
            return (low or 1) * (0.25 + 0.75 * torch.rand(shape, **random))
        square = x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1
        if (x.numel() > 2 and ((x == low) | (x == high)).all()) or (square and torch.equal(x, x.mT)):
            return _resized(x, shape)
        if low < 0 < high:
            made = x.mean() + x.std() * torch.randn(shape, **random)
            made = made if bold and not -1 <= low < high <= 1 else made.clamp(low, high)
        else:
            made = low + (high - low) * torch.rand(shape, **random)
        if low >= 0 and ((x.sum(-1) - 1).abs() < 0.01).all():
            return made / made.sum(-1, keepdim=True)
        made = made.round() if not bold and torch.equal(x, x.round()) else made
        return made.sort().values if _ascends(x) else made

    def _integers(self, x: torch.Tensor, shape: list[int], *, indexes: bool) -> torch.Tensor:
        low, high = int(x.min()), int(x.max())
        if indexes and x.ndim and (made := self._tied_to_a_size(x, shape, low, high)) is not None:
            return made
        bold = self.vary is Vary.EVERYTHING
        made = self._other_integers(x, shape, low, high, indexes) if bold else _resized(x, shape)
        # These may be indices into an axis that varies, or lengths along it.
        bound = min((size for size in self.sizes if size >= high), default=None)
        if indexes and high > 1 and bound is not None and self.sizes[bound] < bound:
            made = made.clamp(max=max(self.sizes[bound] - (high < bound), 0))
        self.repeated |= indexes and _is_distinct(x) and not _is_distinct(made)
        return made

    def _tied_to_a_size(self, x: torch.Tensor, shape: list[int], low: int, high: int) -> torch.Tensor | None:
        """Offsets into an axis, lengths that add up to one, or positions along the tensor's own."""
        steps = torch.arange(shape[-1], device=x.device)
        counts = x.shape[-1] > 1 and bool((x.diff() == 1).all())
        if low == 0 and high in self.sizes and _ascends(x) and (x[..., 0] == 0).all() and (x[..., -1] == high).all():
            return self._offsets(self.sizes[high], shape[-1], int(x.diff().max()), x.device).expand(shape)
        if counts:
            return _resized(x[..., :1], [*shape[:-1], 1]) + steps
        if low >= 0 and high > 1 and int(x.sum()) in self.sizes and high not in self.sizes:
            return self._offsets(self.sizes[int(x.sum())], math.prod(shape) + 1, high, x.device).diff().view(shape)
        if x.shape[-1] > 2 and high > 1 and _ascends(x):
            # Each keeps its distance from the one before, and an end that was inside an axis stays inside.
            gaps = _resized(x.diff(), [*shape[:-1], shape[-1] - 1])
            made = torch.cat([_resized(x[..., :1], [*shape[:-1], 1]), gaps], -1).cumsum(-1)
            bound = min((size for size in self.sizes if size >= high), default=None)
            return made if bound is None else made.clamp(max=self.sizes[bound])
        return None

    def _offsets(self, total: int, count: int, longest: int, device: torch.device) -> torch.Tensor:
        """From 0 to `total`. No part is longer than `longest` or than an even split needs, and none is newly empty."""
        parts = max(count - 1, 1)
        self.stretched |= total > parts * longest
        offsets = torch.arange(count, device=device) * total // parts
        if self.vary is Vary.EVERYTHING and count > 2:
            slack = max(min(longest - math.ceil(total / parts), total // parts - 1), 0)
            offsets[1:-1] += torch.randint(slack + 1, (count - 2,), **self._random(device))
        return offsets

    def _other_integers(self, x: torch.Tensor, shape: list[int], low: int, high: int, indexes: bool) -> torch.Tensor:
        random, count = self._random(x.device), math.prod(shape)
        distinct = x.numel() > 1 and _is_distinct(x)
        if distinct and count <= high - low + 1 <= _WIDEST_PERMUTATION:
            return low + torch.randperm(high - low + 1, **random)[:count].view(shape)
        if count == 1 and x.numel() == 1 and indexes:
            # A token or a position. A smaller one is the likelier to be valid.
            step = 1 + (self.seed >> 16) % 2
            return x.view(shape) + (-step if low > step else step)
        if self.keep_repeats or not shape or high - low >= 2**62:
            return _resized(x, shape)
        if low == high:
            # As a mask is padded on the right: each row keeps at least its first element.
            kept = torch.randint(1, shape[-1] + 1, (*shape[:-1], 1), **random)
            return torch.where(torch.arange(shape[-1], device=x.device) < kept, low, low - 1 if low > 0 else low + 1)
        if (low, high) == (0, 1):
            return _resized(x, shape)[torch.randperm(shape[0], **random)]
        return low + torch.randint(high - low + 1, shape, **random)


def example_at(
    example: Example,
    point: Mapping[Dimension, int] | None = None,
    vary: Vary = Vary.NOTHING,
    seed: int = 0,
    *,
    keep_repeats: bool = False,
    keep_scalars: bool = False,
) -> MadeUp:
    """The example with the dimensions in `point` at those values. An int that equals a size follows that size.

    With `keep_repeats`, for kernels that may write where an index says, inputs get no new equal integers unless the
    floats that go with them are equal too. With `keep_scalars`, no int or float changes unless it is a size.
    """
    moved = example.point | dict(point or {})

    def size(spec: int | Size) -> int:
        return spec if isinstance(spec, int) else spec.scale * moved[spec.dimension] + spec.offset

    pairs = list(zip(example.inputs, example.leaves, strict=True))
    # Where two sizes were equal, the later input's counts: offsets usually come after what they divide.
    sizes = {n: size(s) for spec, leaf in pairs if spec.sizes for s, n in zip(spec.sizes, leaf.shape) if s != n}
    maker = _Maker(sizes, vary, seed << 16, keep_repeats)
    repeats = keep_repeats and any(
        spec.kind == "tensor" and not leaf.is_floating_point() and math.prod(map(size, spec.sizes)) > leaf.numel()
        for spec, leaf in pairs
    )
    leaves = []
    for spec, leaf in pairs:
        if spec.kind == "tensor":
            leaf = maker.tensor(leaf, list(map(size, spec.sizes)), vary < Vary.NOTHING and not repeats)
        elif isinstance(spec.value, Size):
            if not spec.value.dimension.is_size and spec.value.dimension not in (point or {}) and not keep_scalars:
                step = 1 + seed % 2 if vary is Vary.EVERYTHING else 0
                moved[spec.value.dimension] = sizes.get(leaf, leaf + step) if leaf > 1 else leaf + step
            leaf = size(spec.value)
        elif spec.kind == "float" and spec.value is None and vary is Vary.EVERYTHING and not keep_scalars:
            leaf = leaf * 0.75 or 0.5
        leaves.append(leaf)
    return MadeUp(leaves, example.inputs, moved, example.arrange, maker.stretched, maker.repeated)
