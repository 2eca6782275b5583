"""Sends what Inductor would lower through Ingot's own compiler instead."""

from unittest import mock

from ingot._compiler.compile import compile_trace


def installed():
    return mock.patch(
        "ingot.lower.cache.cached", lambda trace, target, optimize, _: compile_trace(trace, target, optimize)
    )
