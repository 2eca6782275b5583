"""The names that a generated kernel may use, if its template is one of these."""

from triton.experimental import gluon as gluon
from triton.experimental.gluon import language as gl  # noqa: F401

from ingot._compiler.templates.hopper.attention import attention as attention_template  # noqa: F401
from ingot._compiler.templates.hopper.matmul import matmul as matmul_template  # noqa: F401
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
