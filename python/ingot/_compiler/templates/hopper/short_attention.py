"""Attention over one block of keys. Its time is that of its waits, so it has one round of loads, and no loop."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ingot._compiler.kernels.signature import Int, Ptr, Tile

_ROWS, _LOG2_E = gl.constexpr(64), gl.constexpr(math.log2(math.e))


@gluon.jit
def _shared(x: Tile, down: Tile, across: Tile) -> Ptr:
    whole = gl.broadcast(x, down + across)[0]
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(2 * across.shape[1], 128), 16)
    return gl.allocate_shared_memory(x.dtype, [down.shape[0], across.shape[1]], LAYOUT, whole)


@gluon.jit
def attention(
    QUERY: gl.constexpr, KEYS: gl.constexpr, VALUES: gl.constexpr, MASK: gl.constexpr, FINISH: gl.constexpr,
    parameters: Tile, query_count: Int, key_count: Int, diagonal: Int, SCALE: gl.constexpr, ADDED: gl.constexpr,
    CAUSAL: gl.constexpr, BY_ROW: gl.constexpr, D: gl.constexpr, DV: gl.constexpr, WIDTH: gl.constexpr,
    STEP: gl.constexpr,
) -> None:  # fmt: skip
    """There are at most STEP keys, and the scale is positive. MASK gives bools, or floats that are ADDED."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, STEP, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    blocks = gl.cdiv(query_count, _ROWS)
    matrix, top = gl.program_id(0) // blocks, gl.program_id(0) % blocks * _ROWS
    end = gl.minimum(top + _ROWS + diagonal, key_count) if CAUSAL else key_count

    line, key = (
        top + gl.arange(0, _ROWS, gl.SliceLayout(1, LINES))[:, None],
        gl.arange(0, STEP, gl.SliceLayout(1, LINES))[:, None],
    )
    depth = gl.arange(0, WIDTH, gl.SliceLayout(0, LINES))[None, :]
    q = QUERY(matrix, line, depth, line < query_count, depth < D, parameters)
    k = KEYS(matrix, depth, key, depth < D, key < end, parameters)
    v = VALUES(matrix, key, depth, key < end, depth < DV, parameters)
    row, lane = (
        top + gl.arange(0, _ROWS, gl.SliceLayout(1, SCORES))[:, None],
        gl.arange(0, STEP, gl.SliceLayout(0, SCORES))[None, :],
    )
    if BY_ROW:
        given = MASK(matrix, row, lane, row < query_count, lane < end, parameters)
    elif MASK is not None:
        # Each key's mask is computed once, as a number to add to its scores, or else as their ceiling.
        each = gl.arange(0, STEP, gl.BlockedLayout([1], [32], [4], [0]))
        given = MASK(matrix, None, each, None, each < end, parameters)
        given = given.to(gl.float32) if ADDED else gl.where(given, float("inf"), float("-inf"))
        given = gl.where(each < end, given, float("-inf"))
        by_key = gl.allocate_shared_memory(gl.float32, [STEP], gl.SwizzledSharedLayout(1, 1, 1, [0]), given)
    queries, keys, values = _shared(q, line, depth), _shared(k, key, depth), _shared(v, key, depth)
    hopper.fence_async_shared()
    gl.thread_barrier()

    score = hopper.warpgroup_mma(
        queries, keys.permute((1, 0)), gl.zeros((_ROWS, STEP), gl.float32, SCORES), use_acc=False
    )
    if MASK is not None:
        if not BY_ROW:
            given = by_key.load(gl.SliceLayout(0, SCORES))[None, :]
        if ADDED:
            score = gl.fma(score, gl.full_like(score, SCALE), gl.broadcast(given.to(gl.float32), score)[0])
        else:
            score = gl.where(given, score, float("-inf")) if BY_ROW else gl.minimum(score, given)
    if CAUSAL or BY_ROW or MASK is None:
        score = gl.where(lane <= (gl.minimum(row + diagonal, end - 1) if CAUSAL else end - 1), score, float("-inf"))
    largest = gl.max(score, 1)
    lower = gl.broadcast(gl.where(largest == float("-inf"), 0.0, largest * -1.0)[:, None], score)[0]
    # The most negative float, a common added mask, would overflow if it were rescaled.
    RATE: gl.constexpr = SCALE * _LOG2_E
    weight = gl.exp2((score + lower) * _LOG2_E if ADDED else gl.fma(score, gl.full_like(score, RATE), lower * RATE))
    weights = gl.convert_layout(weight.to(v.dtype), gl.DotOperandLayout(0, SUMS, 2))
    summing = hopper.warpgroup_mma(
        weights, values, gl.zeros((_ROWS, WIDTH), gl.float32, SUMS), use_acc=False, is_async=True
    )

    total, largest = gl.sum(weight, 1), largest if ADDED else largest * SCALE
    share = gl.convert_layout(1 / gl.where(total == 0, 1.0, total), gl.SliceLayout(1, SUMS))[:, None]
    sums, _ = hopper.warpgroup_mma_wait(0, (summing, weights))
    # The next kernel would wait longer for stores that fill only halves of the cache's sectors.
    product = gl.convert_layout(sums * share, LINES)
    largest = gl.convert_layout(largest, gl.SliceLayout(1, LINES))[:, None]
    total = gl.convert_layout(total, gl.SliceLayout(1, LINES))[:, None]
    FINISH(product, largest, total, matrix, line, depth, line < query_count, depth < DV, parameters)
