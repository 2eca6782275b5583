"""Hashes a tape, and other plain data, as the key of a cache on disk."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import pathlib
from typing import Any

import sympy
import torch
import triton
from triton.runtime.jit import JITCallable

from ingot import errors
from ingot._compiler import _ir
from ingot._compiler.capture.weights import Weight
from ingot._compiler.triton.call import Constant
from ingot._compiler.triton.keys import PLAIN, key_of
from ingot._runtime import world
from ingot._torch.triton import get_cache_invalidating_env_vars


@functools.cache
def _software() -> str:
    sources = [*sorted(pathlib.Path(errors.__file__).parent.rglob("*.py")), pathlib.Path(_ir.__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{digest} {torch.__version__} {triton.__version__}"


def _switches() -> tuple[Any, ...]:
    backends = torch.backends
    return (
        backends.cuda.matmul.fp32_precision,
        backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        sorted(get_cache_invalidating_env_vars().items()),
    )


_spelled = functools.lru_cache(maxsize=4096, typed=True)(sympy.srepr)


class Digest:
    """It starts from the versions and the settings that compiling depends on."""

    def __init__(self, *, weights_by_value: bool) -> None:
        self.hash = hashlib.sha256()
        self._weights_by_value = weights_by_value
        self._seen: dict[int, int] = {}
        self._keys: dict[int, tuple[Any, str]] = {}
        self.add([_software(), _switches()])

    def _text(self, text: str) -> None:
        self.hash.update(f"{len(text)}:{text}".encode())

    def add(self, value: Any) -> None:
        self._text(type(value).__name__)
        if isinstance(value, Weight):
            self.add((value.tensor.shape, value.strides, value.tensor.dtype))
            self.add(value.tensor if self._weights_by_value else (value.name, value.state))
        elif isinstance(value, torch.Tensor):
            self.add((value.shape, value.dtype))
            self.hash.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(value, torch.distributed.ProcessGroup):
            self.add(world.describe(value))
        elif isinstance(value, JITCallable):
            self._text(self._key(value))
        elif isinstance(value, Constant) and type(value.value) not in PLAIN:
            self._text(self._key(value.value))
        elif dataclasses.is_dataclass(value):
            self._record(value)
        elif isinstance(value, dict | list | tuple):
            self._text(str(len(value)))
            for item in value.items() if isinstance(value, dict) else value:
                self.add(item)
        elif isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            self.add(value.node.expr)
        elif isinstance(value, sympy.Basic):
            self._text(_spelled(value))
        else:
            # What has no better text than its address only makes the cache miss.
            self._text(repr(value))

    def _key(self, value: Any) -> str:
        if id(value) not in self._keys:
            self._keys[id(value)] = value, key_of(value)
        return self._keys[id(value)][1]

    def _record(self, value: Any) -> None:
        if not value.__dataclass_params__.eq:
            # These are told apart by identity.
            known = id(value) in self._seen
            self._text(str(self._seen.setdefault(id(value), len(self._seen))))
            if known:
                return
        for field in dataclasses.fields(value):
            self.add(getattr(value, field.name))
