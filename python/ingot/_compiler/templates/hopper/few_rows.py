"""A matmul of few rows, whose time is that of its loads. Each warp has a share of the depth.

The loop is unrolled, and the left operand goes straight to the registers that the tensor cores read. So a thread has
many loads in flight, and asks for its weights while the kernel before this one still runs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.templates.matmul import corner_of
from ingot._compiler.templates.unpacking import unpacked


@gluon.jit
def along(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> Tile:
    """The coordinates on one of three axes."""
    if AXIS == 0:
        at = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        at = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        at = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return at


@gluon.jit
def step_of(
    lane: Tile, STEP: gl.constexpr, FIELDS: gl.constexpr, DEPTH: gl.constexpr, K: gl.constexpr
) -> tuple[Int, Tile, Tile]:
    """Its field, its depths, and which of those exist."""
    START: gl.constexpr = STEP // FIELDS * DEPTH
    inside = gl.full(lane.shape, True, gl.int1, lane.type.layout) if START + DEPTH <= K else START + lane < K
    return gl.to_tensor(STEP % FIELDS), START + lane, inside


@gluon.jit
def _staged(lines: Ptr, down: Tile, present: Tile, DEPTH: gl.constexpr, K: gl.constexpr) -> Ptr:
    """Starts to copy each block of these lines to shared memory."""
    BLOCKS: gl.constexpr = (K + DEPTH - 1) // DEPTH
    SHAPE: gl.constexpr = [BLOCKS, down.shape[0], down.shape[1], lines.shape[2]]
    held = gl.allocate_shared_memory(lines.dtype.element_ty, SHAPE, gl.SwizzledSharedLayout(8, 1, 1, [1, 2, 0]))
    for block in gl.static_range(BLOCKS):
        _, depth, inside = step_of(down, block, 1, DEPTH, K)
        async_copy.async_copy_global_to_shared(held.index(block), lines + depth, inside & present)
    async_copy.commit_group()
    return held


@gluon.jit
def _block(weights: Tile, STEP: gl.constexpr, STAGED: gl.constexpr, LAYOUT: gl.constexpr) -> Tile:
    return weights.index(STEP).load(LAYOUT) if STAGED else weights[STEP]


@gluon.jit
def _dot(a: Tile, b: Tile, total: Tile) -> Tile:
    return mma_v2(a, unpacked(b, a.dtype, True), total)


@gluon.jit
def gathered(total: Tile, second: Tile, LAYOUT: gl.constexpr) -> tuple[Tile, Tile]:
    """The sums of the warps' shares. Side by side, both cross between the warps at once."""
    SHARES: gl.constexpr = total.shape[0]
    EACH: gl.constexpr = LAYOUT.size_per_thread[1]
    DOWN: gl.constexpr = LAYOUT.threads_per_warp[0]
    if second is None:
        ONE: gl.constexpr = gl.BlockedLayout([SHARES, 1, EACH], [1, DOWN, 32 // DOWN], [1, SHARES, 1], [2, 1, 0])
        total = gl.sum(gl.convert_layout(total, ONE), 0)
        second = total
    else:
        BOTH: gl.constexpr = gl.BlockedLayout(
            [SHARES, 1, EACH, 2], [1, DOWN, 32 // DOWN, 1], [1, SHARES, 1, 1], [3, 2, 1, 0]
        )
        total, second = gl.split(gl.sum(gl.convert_layout(gl.join(total, second), BOTH), 0))
    return gl.convert_layout(total, LAYOUT), gl.convert_layout(second, LAYOUT)


@gluon.jit
def matmul(
    LEFT: gl.constexpr, RIGHT: gl.constexpr, OTHER: gl.constexpr, PRELOAD: gl.constexpr, FINISH: gl.constexpr,
    parameters: Tile, b: Ptr, c: Ptr, m: Int, n: Int, K: gl.constexpr, STRIDE: gl.constexpr, WHOLE_WIDTH: gl.constexpr,
    DISTANCE: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, DEPTH: gl.constexpr, SHARES: gl.constexpr,
    FIELDS: gl.constexpr, RIGHT_AHEAD: gl.constexpr, LEFT_AHEAD: gl.constexpr, before: Int = 0,
) -> None:  # fmt: skip
    """A step is one field of a block of depth, and each operand is loaded so many steps AHEAD of its use.

    `b` and `c`, if given, are the right operands, whose lines are STRIDE apart. A tile's lines then wait in shared
    memory, and not in registers.
    """
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SHARES, 1, 1], [1, 16, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, SUMS, 8)
    B: gl.constexpr = gl.DotOperandLayout(1, SUMS, 8)
    EACH: gl.constexpr = min(max(ROWS * COLUMNS // (32 * SHARES), 1), 8)
    RESULT: gl.constexpr = gl.BlockedLayout([1, EACH], [32 * EACH // COLUMNS, COLUMNS // EACH], [SHARES, 1], [1, 0])
    STEPS: gl.constexpr = (K + DEPTH - 1) // DEPTH * FIELDS

    matrix = gl.to_tensor(0)
    top, first = corner_of(gl.program_id(0) - before, m, n, ROWS, COLUMNS)
    row, line = top + along(ROWS, 1, A), first + along(COLUMNS, 2, B)
    present = gl.full(line.shape, True, gl.int1, B) if WHOLE_WIDTH else line < n
    if DISTANCE != 0:
        line += line // DISTANCE * DISTANCE
    down = along(SHARES, 0, B) * (DEPTH // SHARES) + along(DEPTH // SHARES, 1, B)
    across = along(SHARES, 0, A) * (DEPTH // SHARES) + along(DEPTH // SHARES, 2, A)
    rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, RESULT))[:, None]
    columns = first + gl.arange(0, COLUMNS, gl.SliceLayout(0, RESULT))[None, :]
    total = gl.zeros((SHARES, ROWS, COLUMNS), gl.float32, SUMS)
    second = None if OTHER is None else total
    lefts: Tile = ()
    # Triton would evaluate an annotated assignment twice.
    rights = () if b is None else _staged(b + line * STRIDE, down, present, DEPTH, K)
    others = () if c is None else _staged(c + (line + DISTANCE) * STRIDE, down, present, DEPTH, K)
    for step in gl.static_range(-RIGHT_AHEAD, STEPS):
        if b is None and step + RIGHT_AHEAD < STEPS:
            field, depth, inside = step_of(down, step + RIGHT_AHEAD, FIELDS, DEPTH, K)
            rights += (RIGHT(matrix, field, depth, line, inside, present, parameters),)
            if OTHER is not None:
                others += (OTHER(matrix, field, depth, line + DISTANCE, inside, present, parameters),)
        if step >= 0:
            for later in gl.static_range(len(lefts), min(step + LEFT_AHEAD + 1, STEPS)):
                field, depth, inside = step_of(across, later, FIELDS, DEPTH, K)
                lefts += (LEFT(matrix, field, row, depth, row < m, inside, parameters),)
            if step == 0:
                loaded = PRELOAD(matrix, rows, columns, rows < m, columns < n, parameters)
                if b is not None:
                    async_copy.wait_group(0)
            total = _dot(lefts[step], _block(rights, step, b is not None, B), total)
            if OTHER is not None:
                second = _dot(lefts[step], _block(others, step, c is not None, B), second)
    total, second = gathered(total, second, RESULT)
    FINISH(total, second, loaded, first, matrix, rows, columns, rows < m, columns < n, parameters, True)
