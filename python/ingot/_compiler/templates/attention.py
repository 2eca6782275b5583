"""Attention in one pass over the keys, with a running softmax.

Generated functions load the operands, compute the mask, and finish and store the result.
"""

import math

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Int, Tile

_CACHED_ELEMENTS = tl.constexpr(1 << 24)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _power(x: Tile, NATURAL: tl.constexpr) -> Tile:
    return tl.exp2(x * _LOG2_E) if NATURAL else tl.exp2(x)


@triton.jit
def _below(at: Tile, END: tl.constexpr) -> Tile:
    return tl.full(at.shape, True, tl.int1) if at.numel == END else at < END


@triton.jit
def attention(
    QUERY: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, MASK: tl.constexpr, FACTOR: tl.constexpr,
    FINISH: tl.constexpr, parameters: Tile, query_count: Int, key_count: Int, diagonal: Int,
    INDEX: tl.constexpr, PRECISION: tl.constexpr, SCALE: tl.constexpr, NATURAL: tl.constexpr, CAUSAL: tl.constexpr,
    D: tl.constexpr, DV: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are powers of 2, or of e when NATURAL: the most negative float, a common added mask, would overflow if it
    were rescaled.
    """
    program, blocks = tl.program_id(0).to(INDEX), tl.cdiv(query_count, ROWS)
    block, matrix = program % blocks, program // blocks
    if CAUSAL:
        # Late blocks see the most keys, so they start first, in as many heads together as the L2 cache has room for.
        together = tl.maximum(_CACHED_ELEMENTS // (D + DV) // tl.maximum(key_count, 1), 1)
        lead = matrix // together * together
        place, count = program - lead * blocks, tl.minimum(together, tl.num_programs(0) // blocks - lead)
        block, matrix = blocks - 1 - place // count, lead + place % count
    row, lane = block * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, STEP).to(INDEX)
    depth, column = tl.arange(0, DEPTH).to(INDEX), tl.arange(0, COLUMNS)[None, :].to(INDEX)
    query = QUERY(matrix, row, depth[None, :], row < query_count, _below(depth[None, :], D), parameters)

    end = tl.cast(key_count, INDEX)
    clear = end
    if CAUSAL:
        clear, end = tl.minimum(end, block * ROWS + diagonal + 1), tl.minimum(end, block * ROWS + ROWS + diagonal)
    # Full float32 matmuls compile to long code, so they get the one loop that can do everything.
    ONE_LOOP: tl.constexpr = query.dtype == tl.float32 and PRECISION == "ieee"
    clear = 0 if ONE_LOOP else tl.maximum(clear, 0) // STEP * STEP
    RATE: tl.constexpr = SCALE if NATURAL else SCALE * _LOG2_E
    # A positive scale keeps the order of the scores, so it can wait for the subtraction, and share its instruction.
    LATE: tl.constexpr = not NATURAL and RATE > 1e-30

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    largest, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    # Only in the second loop may a block cross the end or the diagonal.
    for edge in tl.static_range(1 if ONE_LOOP else 0, 2):
        for start in range(clear if edge else 0, end if edge else clear, STEP):
            key = start + lane
            inside = key < key_count if edge else tl.full([STEP], True, tl.int1)
            k = KEYS(matrix, depth[:, None], key[None, :], _below(depth[:, None], D), inside[None, :], parameters)
            score = tl.dot(query, k, input_precision=PRECISION)
            if MASK is not None:
                given = MASK(matrix, row, key[None, :], row < query_count, inside[None, :], parameters)
            if NATURAL:
                score = tl.fma(score, RATE, tl.broadcast(given, score)[0])
            elif not LATE:
                score *= RATE
            if MASK is not None and not NATURAL:
                score = tl.where(given, score, float("-inf"))
            if edge:
                seen = lane[None, :] <= tl.minimum(row + diagonal, end - 1) - start if CAUSAL else inside[None, :]
                score = tl.where(seen, score, float("-inf"))
            top = tl.maximum(largest, tl.max(score, 1) * RATE if LATE else tl.max(score, 1))
            base = tl.where(top == float("-inf"), 0.0, top)
            lower = tl.broadcast_to(base[:, None] * -1.0, ROWS, STEP)
            weight = _power(tl.fma(score, RATE, lower) if LATE else score + lower, NATURAL)
            fade = _power(largest - base, NATURAL)
            largest, total = top, tl.fma(total, fade, tl.sum(weight, 1))
            if FACTOR is not None:
                weight *= FACTOR(matrix, row, key[None, :], row < query_count, inside[None, :], parameters)
            v = VALUES(matrix, key[:, None], column, inside[:, None], _below(column, DV), parameters)
            sums = tl.dot(weight.to(v.dtype), v, sums * fade[:, None], input_precision=PRECISION)
    product = sums * (1 / tl.where(total == 0, 1.0, total))[:, None]
    largest = largest if NATURAL else largest * (1 / _LOG2_E)
    FINISH(
        product,
        largest[:, None],
        total[:, None],
        matrix,
        row,
        column,
        row < query_count,
        _below(column, DV),
        parameters,
    )
