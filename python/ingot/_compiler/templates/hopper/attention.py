"""Attention with no mask but a causal one, or one of padding. One warp loads, and each group of four has 64 queries.

A group starts a block's scores and the last block's weighted values together, and takes the softmax while the tensor
cores work on the second.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.templates.attention import LONG_SCAN, place_of, visible_to_all
from ingot._compiler.templates.hopper import ring

_ROWS, _LOG2_E = gl.constexpr(64), gl.constexpr(math.log2(math.e))


@gluon.jit
def _load(k: Ptr, v: Ptr, keys: Ptr, values: Ptr, loads: Ptr, item: Int, head: Int, begin: Int, steps: Int) -> None:
    STEP: gl.constexpr = k.block_shape[2]
    for turn in range(steps):
        stage = ring.claim(loads, turn)
        full = loads[0].index(stage)
        mbarrier.expect(full, 2 * STEP * k.block_shape[3] * 2)
        tma.async_copy_global_to_shared(k, [item, head, begin + turn * STEP, 0], full, keys.index(stage))
        tma.async_copy_global_to_shared(v, [item, head, begin + turn * STEP, 0], full, values.index(stage))


@gluon.jit
def _softmax(score: Tile, largest: Tile, total: Tile, RATE: gl.constexpr) -> tuple[Tile, Tile, Tile, Tile]:
    top = gl.maximum(largest, gl.max(score, 1) * RATE)
    base = gl.where(top == float("-inf"), 0.0, top)
    lower, _ = gl.broadcast(base[:, None] * -1.0, score)
    weight, fade = gl.exp2(gl.fma(score, gl.full_like(score, RATE), lower)), gl.exp2(largest - base)
    return weight, fade, top, gl.fma(total, fade, gl.sum(weight, 1))


@gluon.jit
def _masked(MASK: gl.constexpr, parameters: Tile, score: Tile, matrix: Int, start: Int, last: Tile, end: Int) -> Tile:
    lane = gl.arange(0, score.shape[1], gl.SliceLayout(0, score.type.layout))[None, :]
    seen = lane <= last - start
    if MASK is not None:
        seen &= MASK(matrix, None, start + lane, None, start + lane < end, parameters)
    return gl.where(seen, score, float("-inf"))


@gluon.jit
def _attend(
    QUERY: gl.constexpr, MASK: gl.constexpr, FINISH: gl.constexpr, parameters: Tile, queries: Ptr, keys: Ptr,
    values: Ptr, loads: Ptr, matrix: Int, top: Int, begin: Int, unchanged: Int, steps: Int, query_count: Int,
    key_count: Int, diagonal: Int, RATE: gl.constexpr, CAUSAL: gl.constexpr,
) -> None:  # fmt: skip
    """Its steps start at the key `begin`, and the mask shows those below `unchanged`."""
    STAGES: gl.constexpr = keys.shape[0]
    STEP: gl.constexpr = keys.shape[3]
    D: gl.constexpr = keys.shape[4]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, STEP, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row, depth = (
        top + gl.arange(0, _ROWS, gl.SliceLayout(1, LINES))[:, None],
        gl.arange(0, D, gl.SliceLayout(0, LINES))[None, :],
    )
    queries.store(QUERY(matrix, row, depth, row < query_count, depth < D, parameters))
    hopper.fence_async_shared()
    gl.thread_barrier()

    row = top + gl.arange(0, _ROWS, gl.SliceLayout(1, SCORES))[:, None]
    last = gl.minimum(row + diagonal, key_count - 1) if CAUSAL else key_count - 1
    clear = gl.maximum(((gl.minimum(top + diagonal + 1, unchanged) if CAUSAL else unchanged) - begin) // STEP, 1)
    zeros, sums = gl.zeros((_ROWS, STEP), gl.float32, SCORES), gl.zeros((_ROWS, D), gl.float32, SUMS)
    total = gl.zeros([_ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    score = hopper.warpgroup_mma(
        queries, keys.index(ring.take(loads, 0)).reshape((STEP, D)).permute((1, 0)), zeros, use_acc=False
    )
    score = _masked(MASK, parameters, score, matrix, begin, last, key_count)
    weight, fade, largest, total = _softmax(score, total - float("inf"), total, RATE)
    weights = gl.convert_layout(weight.to(queries.dtype), WEIGHTS)
    # Only in the second loop may a block cross the end or the diagonal, or need the mask.
    for edge in gl.static_range(2):
        for turn in range(clear if edge else 1, steps if edge else clear):
            key = keys.index(ring.take(loads, turn)).reshape((STEP, D)).permute((1, 0))
            scoring = hopper.warpgroup_mma(queries, key, zeros, use_acc=False, is_async=True)
            summing = hopper.warpgroup_mma(
                weights, values.index((turn - 1) % STAGES).reshape((STEP, D)), sums, is_async=True
            )
            score = hopper.warpgroup_mma_wait(1, (scoring,))
            if edge:
                score = _masked(MASK, parameters, score, matrix, begin + turn * STEP, last, key_count)
            weight, fade, largest, total = _softmax(score, largest, total, RATE)
            sums, _ = hopper.warpgroup_mma_wait(0, (summing, weights))
            mbarrier.arrive(loads[1].index((turn - 1) % STAGES))
            sums *= gl.convert_layout(fade, gl.SliceLayout(1, SUMS))[:, None]
            weights = gl.convert_layout(weight.to(queries.dtype), WEIGHTS)
    sums = hopper.warpgroup_mma(weights, values.index((steps - 1) % STAGES).reshape((STEP, D)), sums)

    total = gl.convert_layout(total, gl.SliceLayout(1, SUMS))[:, None]
    largest = gl.convert_layout(largest, gl.SliceLayout(1, SUMS))[:, None] * (1 / _LOG2_E)
    row, column = (
        top + gl.arange(0, _ROWS, gl.SliceLayout(1, SUMS))[:, None],
        gl.arange(0, D, gl.SliceLayout(0, SUMS))[None, :],
    )
    product = sums * (1 / gl.where(total == 0, 1.0, total))
    FINISH(product, largest, total, matrix, row, column, row < query_count, column < D, parameters)


@gluon.jit
def attention(
    QUERY: gl.constexpr, MASK: gl.constexpr, FINISH: gl.constexpr, parameters: Tile, k: Ptr, v: Ptr,
    query_count: Int, key_count: Int, diagonal: Int, HEADS: gl.constexpr, GROUP: gl.constexpr, SCALE: gl.constexpr,
    CAUSAL: gl.constexpr, ROWS: gl.constexpr, STAGES: gl.constexpr, REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    """`k` and `v` describe [batch, heads / GROUP, keys, d]. The scale is positive, and ROWS is 64 or 128.

    MASK gives bools, which are the same for all queries.
    """
    STEP: gl.constexpr = k.block_shape[2]
    D: gl.constexpr = k.block_shape[3]
    RATE: gl.constexpr = SCALE * _LOG2_E
    block, matrix = place_of(gl.program_id(0), gl.cdiv(query_count, ROWS), key_count, 2 * D, CAUSAL)
    top = block * ROWS
    end = gl.to_tensor(gl.minimum(top + ROWS + diagonal, key_count) if CAUSAL else key_count)
    begin, unchanged = gl.to_tensor(0), end
    if MASK is not None:
        lane = gl.arange(0, LONG_SCAN, gl.BlockedLayout([4], [32], [4], [0]))
        begin, end, unchanged = visible_to_all(MASK, parameters, matrix, lane, end, STEP)
        begin = gl.minimum(begin, end) // STEP * STEP
    steps = gl.cdiv(gl.maximum(end - begin, 1), STEP)
    queries = gl.allocate_shared_memory(k.dtype, [ROWS // _ROWS, _ROWS, D], gl.NVMMASharedLayout(128, 16))
    keys = gl.allocate_shared_memory(k.dtype, [STAGES] + k.block_shape, k.layout)  # noqa: RUF005
    values = gl.allocate_shared_memory(k.dtype, [STAGES] + v.block_shape, v.layout)  # noqa: RUF005
    loads = ring.barriers(STAGES, ROWS // _ROWS)
    item, head = matrix // HEADS, matrix % HEADS // GROUP
    if ROWS == _ROWS:
        gl.warp_specialize(
            [
                (_attend, (QUERY, MASK, FINISH, parameters, queries.index(0), keys, values, loads, matrix, top,
                           begin, unchanged, steps, query_count, key_count, diagonal, RATE, CAUSAL)),
                (_load, (k, v, keys, values, loads, item, head, begin, steps)),
            ],
            [1], [24],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_attend, (QUERY, MASK, FINISH, parameters, queries.index(0), keys, values, loads, matrix, top,
                           begin, unchanged, steps, query_count, key_count, diagonal, RATE, CAUSAL)),
                (_attend, (QUERY, MASK, FINISH, parameters, queries.index(1), keys, values, loads, matrix, top + _ROWS,
                           begin, unchanged, steps, query_count, key_count, diagonal, RATE, CAUSAL)),
                (_load, (k, v, keys, values, loads, item, head, begin, steps)),
            ],
            [4, 1], [REGISTERS, 24],
        )  # fmt: skip
