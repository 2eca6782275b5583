"""The names that a generated kernel may use, if its template is one of these."""

from triton.experimental import gluon as gluon
from triton.experimental.gluon import language as gl

from ingot._compiler.kernels.signature import Tile
from ingot._compiler.templates.hopper.attention import attention as attention_template  # noqa: F401
from ingot._compiler.templates.hopper.few_rows import matmul as few_rows_template  # noqa: F401
from ingot._compiler.templates.hopper.matmul import matmul as matmul_template  # noqa: F401
from ingot._compiler.templates.hopper.one_row import matmul as one_row_template  # noqa: F401
from ingot._compiler.templates.hopper.short_attention import attention as short_attention_template  # noqa: F401
from ingot._compiler.templates.prelude import (  # noqa: F401
    floor_div,
    floor_mod,
    libdevice,
    logaddexp,
    maximum,
    minimum,
    random_bits,
    triton,
)


@gluon.jit
def lanes(COUNT: gl.constexpr, row: Tile) -> Tile:
    return gl.arange(0, COUNT, gl.SliceLayout(0, row.type.layout))[None, :]


@gluon.jit
def is_any(holds: Tile) -> Tile:
    return gl.max(gl.max(holds.to(gl.int32), 1), 0) != 0


@gluon.jit
def sums_of_runs(x: Tile, RUN: gl.constexpr, row: Tile) -> Tile:
    return gl.convert_layout(gl.sum(x.reshape(x.shape[0], x.shape[1] // RUN, RUN), 2), row.type.layout)
