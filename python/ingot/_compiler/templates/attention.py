"""Attention in one pass over the keys, with a running softmax.

Generated functions load the operands, compute the mask, change the scores, and finish and store the result.
"""

import math

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Int, Tile

_CACHED_ELEMENTS = tl.constexpr(1 << 24)
# A mask is searched for hidden blocks where there are more than so many. One that all rows share, in long pieces.
_FEW_STEPS, LONG_SCAN = tl.constexpr(2), tl.constexpr(512)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _power(x: Tile, NATURAL: tl.constexpr) -> Tile:
    return tl.exp2(x * _LOG2_E) if NATURAL else tl.exp2(x)


@triton.jit
def _below(at: Tile, END: tl.constexpr) -> Tile:
    return tl.full(at.shape, True, tl.int1) if at.numel == END else at < END


@triton.jit
def place_of(program: Int, blocks: Int, key_count: Int, WIDTH: tl.constexpr, CAUSAL: tl.constexpr) -> tuple[Int, Int]:
    """The program's block of queries, and its matrix."""
    block, matrix = program % blocks, program // blocks
    if CAUSAL:
        # Late blocks see the most keys, so they start first, in as many heads together as the L2 cache has room for.
        together = tl.maximum(_CACHED_ELEMENTS // WIDTH // tl.maximum(key_count, 1), 1)
        lead = matrix // together * together
        place, count = program - lead * blocks, tl.minimum(together, tl.num_programs(0) // blocks - lead)
        block, matrix = blocks - 1 - place // count, lead + place % count
    return block, matrix


@triton.jit
def _shows(given: Tile) -> Tile:
    return given if given.dtype == tl.int1 else given != float("-inf")


@triton.jit
def _visible(
    MASK: tl.constexpr, parameters: Tile, matrix: Int, row: Tile, row_mask: Tile, end: Int, STEP: tl.constexpr
) -> tuple[Int, Int]:
    """The mask hides every key outside this range from all the rows. It is searched from both ends."""
    lane, begin = tl.arange(0, STEP)[None, :].to(end.dtype), end * 0
    searching = end > _FEW_STEPS * STEP
    while searching:
        start = (end - 1) // STEP * STEP
        seen = _shows(MASK(matrix, row, start + lane, row_mask, start + lane < end, parameters))
        last = tl.max(tl.where(seen & row_mask & (start + lane < end), lane, -1))
        end = start + last + 1
        searching = (last < 0) & (end > 0)
    searching = end > _FEW_STEPS * STEP
    while searching:
        seen = _shows(MASK(matrix, row, begin + lane, row_mask, begin + lane < end, parameters))
        first = tl.min(tl.where(seen & row_mask & (begin + lane < end), lane, STEP))
        begin += first
        searching = (first == STEP) & (begin < end)
    return begin, end


@triton.jit
def _least_of_each(a: Tile, b: Tile, c: Tile, x: Tile, y: Tile, z: Tile) -> tuple[Tile, Tile, Tile]:
    return tl.minimum(a, x), tl.minimum(b, y), tl.minimum(c, z)


@triton.jit
def visible_to_all(
    MASK: tl.constexpr, parameters: Tile, matrix: Int, lane: Tile, end: Int, STEP: tl.constexpr
) -> tuple[Int, Int, Int]:
    """The same for a mask that all rows share; and the first key whose score it changes. A program waits for this, so
    one pass finds all three. `lane` counts up to LONG_SCAN.
    """
    begin, clear = end * 0, end * 0
    if end > _FEW_STEPS * STEP:
        firsts, gaps, changes = lane * 0 + end, lane * 0 + end, lane * 0 + end
        for start in range(0, end, LONG_SCAN):
            key = start + lane
            given = MASK(matrix, None, key, None, key < end, parameters)
            seen, plain = _shows(given) & (key < end), given if given.dtype == tl.int1 else given == 0
            firsts, gaps, changes = _least_of_each(
                firsts,
                gaps,
                changes,
                tl.where(seen, key, end),
                tl.where(seen, end - 1 - key, end),
                tl.where(plain, end, key),
            )
        begin, gap, clear = tl.reduce((firsts, gaps, changes), 0, _least_of_each)
        end -= gap
    return begin, end, clear


@triton.jit
def attention(
    QUERY: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, MASK: tl.constexpr, FACTOR: tl.constexpr,
    RESCORE: tl.constexpr, FINISH: tl.constexpr, parameters: Tile, query_count: Int, key_count: Int, diagonal: Int,
    INDEX: tl.constexpr, PRECISION: tl.constexpr, SCALE: tl.constexpr, NATURAL: tl.constexpr, CAUSAL: tl.constexpr,
    SKIPS: tl.constexpr, BY_ROW: tl.constexpr,
    D: tl.constexpr, DV: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are powers of 2, or of e when NATURAL: the most negative float, a common added mask, would overflow if it
    were rescaled.
    """
    block, matrix = place_of(tl.program_id(0).to(INDEX), tl.cdiv(query_count, ROWS), key_count, D + DV, CAUSAL)
    row, lane = block * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, STEP).to(INDEX)
    depth, column = tl.arange(0, DEPTH).to(INDEX), tl.arange(0, COLUMNS)[None, :].to(INDEX)
    query = QUERY(matrix, row, depth[None, :], row < query_count, _below(depth[None, :], D), parameters)

    end = tl.cast(key_count, INDEX)
    clear = end
    if CAUSAL:
        clear, end = tl.minimum(end, block * ROWS + diagonal + 1), tl.minimum(end, block * ROWS + ROWS + diagonal)
    begin = 0
    # Padding leaves most blocks as they are, and those need no mask.
    SPARES: tl.constexpr = SKIPS and not BY_ROW
    if SPARES:
        begin, end, unchanged = visible_to_all(MASK, parameters, matrix, tl.arange(0, LONG_SCAN).to(INDEX), end, STEP)
        clear = tl.minimum(clear, unchanged)
    elif SKIPS:
        begin, end = _visible(MASK, parameters, matrix, row, row < query_count, end, STEP)
        clear = tl.minimum(clear, end + STEP - 1)
    begin = begin // STEP * STEP
    # Full float32 matmuls compile to long code, so they get the one loop that can do everything.
    ONE_LOOP: tl.constexpr = query.dtype == tl.float32 and PRECISION == "ieee"
    clear = begin if ONE_LOOP else tl.maximum(clear, begin) // STEP * STEP
    RATE: tl.constexpr = SCALE if NATURAL else SCALE * _LOG2_E
    # A positive scale keeps the order of the scores, so it can wait for the subtraction, and share its instruction.
    LATE: tl.constexpr = not NATURAL and RATE > 1e-30

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    largest, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    # Only in the second loop may a block cross the end or the diagonal, or need a mask that all rows share.
    for edge in tl.static_range(1 if ONE_LOOP else 0, 2):
        for start in range(clear if edge else begin, end if edge else clear, STEP):
            key = start + lane
            inside = key < key_count if edge else tl.full([STEP], True, tl.int1)
            k = KEYS(matrix, depth[:, None], key[None, :], _below(depth[:, None], D), inside[None, :], parameters)
            # With so few rows the time is that of the loads, which should then all start at once.
            if ROWS == 16:
                v = VALUES(matrix, key[:, None], column, inside[:, None], _below(column, DV), parameters)
                if MASK is not None and (edge or not SPARES):
                    given = MASK(matrix, row, key[None, :], row < query_count, inside[None, :], parameters)
            score = tl.dot(query, k, input_precision=PRECISION)
            if RESCORE is not None:
                changed = RESCORE(score, matrix, row, key[None, :], row < query_count, inside[None, :], parameters)
                score = tl.broadcast(changed, score)[0]
            if MASK is not None and (edge or not SPARES):
                if ROWS > 16:
                    given = MASK(matrix, row, key[None, :], row < query_count, inside[None, :], parameters)
                if given.dtype != tl.int1:
                    score = tl.fma(score, RATE, tl.broadcast(given, score)[0])
                else:
                    score = tl.where(given, score if LATE else score * RATE, float("-inf"))
            elif not LATE:
                score *= RATE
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
            if ROWS > 16:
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
