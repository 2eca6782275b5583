"""The Python behind each custom op, which a trace runs in the op's place."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from ingot._torch.dispatch import custom_op, schema_of

# Each `ingot.op`, by its qualified name.
DEFINITIONS: dict[str, Any] = {}
# While Ingot traces a model: tells whether an op is to be a host step.
ON_HOST: contextvars.ContextVar[Callable[[Any], bool] | None] = contextvars.ContextVar("on_host", default=None)


@contextlib.contextmanager
def traced_through(on_host: Callable[[Any], bool] | None) -> Iterator[None]:
    token = ON_HOST.set(on_host)
    try:
        yield
    finally:
        ON_HOST.reset(token)


def python_body(op: Any) -> Callable[..., Any] | None:
    """The function behind a `torch.library.custom_op` or an `ingot.op`, as a GPU would run it."""
    if (name := schema_of(op).name) in DEFINITIONS:
        return DEFINITIONS[name].traced_body
    bodies = found.bodies if (found := custom_op(name)) else {}
    return bodies.get("cuda") or bodies.get(None) or bodies.get("cpu")
