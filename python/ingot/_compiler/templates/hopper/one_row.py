"""A matmul of one row by a quantised weight, whose time is that of its instructions. Warps share the depth.

The weights take the tensor cores' wide side. A *piece* is one field of a block of depth, and the eight columns of the
narrow side hold eight pieces of the row, so that no thread loads what another does. Each piece of the weights meets all
eight, and only its own column of that product is kept.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ingot._compiler.kernels.signature import Int, Tile
from ingot._compiler.templates.hopper.few_rows import along, gathered, step_of
from ingot._compiler.templates.matmul import corner_of
from ingot._compiler.templates.unpacking import unpacked


@gluon.jit
def _added(total: Tile, weights: Tile, pieces: Tile, own: Tile) -> Tile:
    product = mma_v2(unpacked(weights, pieces.dtype, True), pieces, gl.zeros_like(total))
    return gl.where(own, total + product, total)


@gluon.jit
def _by_share(total: Tile) -> Tile:
    return gl.sum(total, 2).reshape(total.shape[0], 1, total.shape[1])


@gluon.jit
def matmul(
    LEFT: gl.constexpr, RIGHT: gl.constexpr, OTHER: gl.constexpr, PRELOAD: gl.constexpr, FINISH: gl.constexpr,
    parameters: Tile, m: Int, n: Int, K: gl.constexpr, WHOLE_WIDTH: gl.constexpr, DISTANCE: gl.constexpr,
    COLUMNS: gl.constexpr, DEPTH: gl.constexpr, SHARES: gl.constexpr, FIELDS: gl.constexpr, AHEAD: gl.constexpr,
    before: Int = 0,
) -> None:  # fmt: skip
    """The weights stay packed in registers, from so many pieces AHEAD of their use."""
    SHARE: gl.constexpr = DEPTH // SHARES
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SHARES, 1, 1], [1, 16, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, SUMS, SHARE // 4)
    B: gl.constexpr = gl.DotOperandLayout(1, SUMS, SHARE // 4)
    RESULT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, SHARES], [1, 0])
    PIECES: gl.constexpr = (K + DEPTH - 1) // DEPTH * FIELDS

    matrix = gl.to_tensor(0)
    top, first = corner_of(gl.program_id(0) - before, m, n, 1, COLUMNS)
    line = first + along(COLUMNS, 1, A)
    present = gl.full(line.shape, True, gl.int1, A) if WHOLE_WIDTH else line < n
    if DISTANCE != 0:
        line += line // DISTANCE * DISTANCE
    across = along(SHARES, 0, A) * SHARE + along(SHARE, 2, A)
    down = along(SHARES, 0, B) * SHARE + along(SHARE, 1, B)
    row, rows = top + along(1, 0, B), top + gl.arange(0, 1, gl.SliceLayout(1, RESULT))[:, None]
    columns = first + gl.arange(0, COLUMNS, gl.SliceLayout(0, RESULT))[None, :]
    total = gl.zeros((SHARES, COLUMNS, 8), gl.float32, SUMS)
    second = total
    lefts: Tile = ()
    rights, others = lefts, lefts
    for piece in gl.static_range(1 - AHEAD, PIECES):
        if piece + AHEAD <= PIECES:
            field, depth, inside = step_of(across, piece + AHEAD - 1, FIELDS, DEPTH, K)
            rights += (RIGHT(matrix, field, depth, line, inside, present, parameters),)
            if OTHER is not None:
                others += (OTHER(matrix, field, depth, line + DISTANCE, inside, present, parameters),)
        if piece == 0:
            for start in gl.static_range(0, PIECES, 8):
                eight = start + along(8, 2, B)
                depths = eight // FIELDS * DEPTH + down
                lefts += (LEFT(matrix, eight % FIELDS, row, depths, row < m, depths < K, parameters),)
            loaded = PRELOAD(matrix, rows, columns, rows < m, columns < n, parameters)
        if piece >= 0:
            own = along(8, 2, SUMS) == piece % 8
            total = _added(total, rights[piece], lefts[piece // 8], own)
            if OTHER is not None:
                second = _added(second, others[piece], lefts[piece // 8], own)
    total, second = gathered(_by_share(total), None if OTHER is None else _by_share(second), RESULT)
    FINISH(total, second, loaded, first, matrix, rows, columns, rows < m, columns < n, parameters, True)
