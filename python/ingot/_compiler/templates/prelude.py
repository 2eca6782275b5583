"""The names that a generated kernel may use."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ingot._compiler.kernels.signature import Int, Tile
from ingot._compiler.templates import attention, epilogues, matmul
from ingot._compiler.triton.checks import reported as reported

matmul_template, attention_template = matmul.matmul, attention.attention
after_library_template, after_splits_template = epilogues.after_library, epilogues.after_splits


@triton.jit
def add(a: Tile, b: Tile) -> Tile:
    return a + b


@triton.jit
def mul(a: Tile, b: Tile) -> Tile:
    return a * b


@triton.jit
def minimum(a: Tile, b: Tile) -> Tile:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def logaddexp(a: Tile, b: Tile) -> Tile:
    # Equal infinities are no distance apart.
    return maximum(a, b) + libdevice.log1p(libdevice.exp(tl.where(a == b, 0.0, -tl.abs(a - b))))


@triton.jit
def lanes(COUNT: tl.constexpr, row: Tile) -> Tile:
    """It takes `row`, as `sums_of_runs` does, because in Gluon the result needs that tile's layout."""
    return tl.arange(0, COUNT)[None, :]


@triton.jit
def sums_of_runs(x: Tile, RUN: tl.constexpr, row: Tile) -> Tile:
    return tl.sum(x.reshape(x.shape[0], x.shape[1] // RUN, RUN), 2)


@triton.jit
def floor_div(x: Tile, divisor: Int) -> Tile:
    return x // divisor - (x % divisor < 0).to(x.dtype)


@triton.jit
def floor_mod(x: Tile, divisor: Int) -> Tile:
    return x - floor_div(x, divisor) * divisor


@triton.jit
def random_bits(key: Tile, counter: Tile) -> Tile:
    key, counter = tl.broadcast(key, counter)
    low, high, _, _ = tl.randint4x(key, counter)
    return high.to(tl.uint32).to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64)


@triton.jit
def is_any(holds: Tile) -> Tile:
    return tl.max(holds.to(tl.int32)) != 0


@triton.jit
def one_of(values: Tile, chosen: Tile) -> Tile:
    return tl.max(tl.where(chosen, values, -(2**63)))
