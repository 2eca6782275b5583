"""Spreads a call's one seed into the seeds of its random ops."""

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Int, Ptr


@triton.jit
def draw_seeds(out: Ptr, counter: Ptr, seed: Int, count: Int) -> None:
    first = tl.load(counter)
    for start in range(0, count, 64):
        index = start + tl.arange(0, 64)
        low, high, _, _ = tl.randint4x(seed, (first + index).to(tl.int32))
        bits = (high.to(tl.uint32).to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)
        tl.store(out + index, bits, mask=index < count)
    tl.debug_barrier()
    tl.store(counter, first + count)
