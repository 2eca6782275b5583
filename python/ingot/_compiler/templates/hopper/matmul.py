"""A persistent matmul in which one warp loads, eight multiply, and four finish the tile before.

The tile passes through shared memory once it is rounded, so the rest of the epilogue costs the tensor cores no time.
Its two halves are the two sums of each thread, or else neighbours.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.templates.hopper import ring
from ingot._compiler.templates.matmul import corner_of

_SIDE, _CHUNK = gl.constexpr(128), gl.constexpr(32)


@gluon.jit
def _load(
    a: Ptr, b: Ptr, c: Ptr, lefts: Ptr, rights: Ptr, others: Ptr, loads: Ptr, tiles: Tile, m: Int, n: Int, k: Int,
    COLUMNS: gl.constexpr, DISTANCE: gl.constexpr,
) -> None:  # fmt: skip
    """With a distance, `b` has an axis for the blocks of twice so many columns."""
    DEPTH: gl.constexpr = lefts.shape[2]
    turn = 0
    for tile in range(tiles[0], tiles[1], tiles[2]):
        top, first = corner_of(tile, m, n, _SIDE, COLUMNS)
        block, line = (0, first) if DISTANCE == 0 else (first // DISTANCE, first % DISTANCE)
        for start in range(0, k, DEPTH):
            stage = ring.claim(loads, turn)
            full = loads[0].index(stage)
            mbarrier.expect(full, 3 * _SIDE * DEPTH * 2)
            tma.async_copy_global_to_shared(b, [block, line, start], full, rights.index(stage))
            tma.async_copy_global_to_shared(
                c, [block, line + DISTANCE + COLUMNS - _SIDE, start], full, others.index(stage)
            )
            tma.async_copy_global_to_shared(a, [top, start], full, lefts.index(stage))
            turn += 1


@gluon.jit
def _multiply(
    ROUND: gl.constexpr, parameters: Tile, lefts: Ptr, rights: Ptr, others: Ptr, loads: Ptr, staged: Ptr, handed: Ptr,
    tiles: Tile, m: Int, n: Int, k: Int, COLUMNS: gl.constexpr,
) -> None:  # fmt: skip
    STAGES: gl.constexpr = lefts.shape[0]
    DEPTH: gl.constexpr = lefts.shape[2]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, _SIDE, 16])
    turn, done = 0, 0
    for tile in range(tiles[0], tiles[1], tiles[2]):
        zeros = gl.zeros((_SIDE, _SIDE), gl.float32, LAYOUT)
        total, second = hopper.warpgroup_mma_init(zeros), hopper.warpgroup_mma_init(zeros)
        for start in range(0, k, DEPTH):
            stage = ring.take(loads, turn)
            right, other = rights.index(stage).reshape((_SIDE, DEPTH)), others.index(stage).reshape((_SIDE, DEPTH))
            total = hopper.warpgroup_mma(lefts.index(stage), right.permute((1, 0)), total, is_async=True)
            second = hopper.warpgroup_mma(lefts.index(stage), other.permute((1, 0)), second, is_async=True)
            sums = hopper.warpgroup_mma_wait(2, (total, second))
            total, second = hopper.warpgroup_mma_init(sums[0]), hopper.warpgroup_mma_init(sums[1])
            mbarrier.arrive(loads[1].index((turn + STAGES - 1) % STAGES), pred=start > 0)
            turn += 1
        top, first = corner_of(tile, m, n, _SIDE, COLUMNS)
        row = top + gl.arange(0, _SIDE, gl.SliceLayout(1, LAYOUT))[:, None]
        column = first + gl.arange(0, _SIDE, gl.SliceLayout(0, LAYOUT))[None, :]
        x, y = hopper.warpgroup_mma_wait(0, (total, second))
        mbarrier.arrive(loads[1].index((turn + STAGES - 1) % STAGES))
        ring.claim(handed, done)
        rounded = ROUND(x, y, top * 0, row, column, row < m, column < n, parameters)
        staged.index(0).store(rounded[0])
        if COLUMNS > _SIDE:
            rounded = ROUND(y, y, top * 0, row, column + _SIDE, row < m, column + _SIDE < n, parameters)
        staged.index(1).store(rounded[1])
        gl.thread_barrier()
        mbarrier.arrive(handed[0].index(0))
        done += 1  # noqa: SIM113


@gluon.jit
def _finish(
    FINISH: gl.constexpr, parameters: Tile, staged: Ptr, handed: Ptr, tiles: Tile, m: Int, n: Int, COLUMNS: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    done = 0
    for tile in range(tiles[0], tiles[1], tiles[2]):
        top, first = corner_of(tile, m, n, _SIDE, COLUMNS)
        ring.take(handed, done)
        for half in gl.static_range(COLUMNS // _SIDE):
            column = first + half * _SIDE + gl.arange(0, _SIDE, gl.SliceLayout(0, LAYOUT))[None, :]
            for chunk in gl.static_range(0, _SIDE, _CHUNK):
                row = top + chunk + gl.arange(0, _CHUNK, gl.SliceLayout(1, LAYOUT))[:, None]
                x = staged.index(half).slice(chunk, _CHUNK).load(LAYOUT)
                y = x if COLUMNS > _SIDE else staged.index(1).slice(chunk, _CHUNK).load(LAYOUT)
                FINISH(x, y, None, first, top * 0, row, column, row < m, column < n, parameters, True)
        gl.thread_barrier()
        mbarrier.arrive(handed[1].index(0))
        done += 1  # noqa: SIM113


@gluon.jit
def matmul(
    ROUND: gl.constexpr, FINISH: gl.constexpr, parameters: Tile, a: Ptr, b: Ptr, c: Ptr, m: Int, n: Int, k: Int,
    programs: Int, DISTANCE: gl.constexpr, COLUMNS: gl.constexpr, STAGES: gl.constexpr, before: Int = 0,
) -> None:  # fmt: skip
    """`b` and `c` describe the transposes of the right operands of the two halves."""
    lefts = gl.allocate_shared_memory(a.dtype, [STAGES] + a.block_shape, a.layout)  # noqa: RUF005
    rights = gl.allocate_shared_memory(b.dtype, [STAGES] + b.block_shape, b.layout)  # noqa: RUF005
    others = gl.allocate_shared_memory(b.dtype, [STAGES] + b.block_shape, b.layout)  # noqa: RUF005
    staged = gl.allocate_shared_memory(a.dtype, [2, _SIDE, _SIDE], gl.NVMMASharedLayout(128, 16))
    loads, handed = ring.barriers(STAGES, 1), ring.barriers(1, 1)
    tiles = gl.program_id(0) - before, gl.cdiv(m, _SIDE) * gl.cdiv(n, COLUMNS), programs
    gl.warp_specialize(
        [
            (_multiply, (ROUND, parameters, lefts, rights, others, loads, staged, handed, tiles, m, n, k, COLUMNS)),
            (_finish, (FINISH, parameters, staged, handed, tiles, m, n, COLUMNS)),
            (_load, (a, b, b if c is None else c, lefts, rights, others, loads, tiles, m, n, k, COLUMNS, DISTANCE)),
        ],
        [4, 1],
        [136, 24],
    )
