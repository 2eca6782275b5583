"""A ring of buffers in shared memory, which a loading warp fills and others empty."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ingot._compiler.kernels.signature import Int, Ptr


@gluon.jit
def barriers(STAGES: gl.constexpr, READERS: gl.constexpr) -> tuple[Ptr, Ptr]:
    """For each stage, one that says it is full, and one that says it is empty."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=READERS)
    return full, empty


@gluon.jit
def claim(ring: Ptr, turn: Int) -> Int:
    """Waits until the stage of this turn is empty, and gives its number."""
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(turn % STAGES), turn // STAGES & 1 ^ 1)
    return turn % STAGES


@gluon.jit
def take(ring: Ptr, turn: Int) -> Int:
    """Waits until it is full."""
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[0].index(turn % STAGES), turn // STAGES & 1)
    return turn % STAGES
