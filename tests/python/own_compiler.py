"""Sends what Inductor would lower through Ingot's own compiler instead."""

import contextlib
import hashlib
from unittest import mock

from ingot._backend.build import key_of
from ingot._compiler.capture.rewrite import composite_forms
from ingot._compiler.compile import compile_trace
from ingot._compiler.lower import attention, capturing, convolution


@contextlib.contextmanager
def _tracing():
    with capturing.without_expansions(), composite_forms():
        yield


def _key_of(builds):
    """Neither compiler may find the other's package on disk."""
    return hashlib.sha256(key_of(builds).encode()).hexdigest()


@contextlib.contextmanager
def installed():
    with (
        mock.patch(
            "ingot._compiler.inductor.cache.cached",
            lambda trace, target, optimize, _: compile_trace(trace, target, optimize),
        ),
        mock.patch("ingot._compiler.capture.rewrite.FORMS", capturing.forms()),
        mock.patch("ingot._compiler.capture.trace.composite_forms", _tracing),
        mock.patch("ingot._backend.build.key_of", _key_of),
        mock.patch("ingot._compiler.kernels.attention.run_flash", attention.record),
        mock.patch.multiple(
            "ingot._compiler.kernels.convolution", _by_product=convolution.record, _directly=convolution.record
        ),
    ):
        yield
