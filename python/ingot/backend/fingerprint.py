"""Names a trace by all that its plan depends on.

The graph alone would not do as the key of a cache, since it says nothing of what the bodies of its custom ops do.
"""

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

import ingot
from ingot.capture.trace import Trace
from ingot.capture.weights import Weight


@functools.cache
def _software() -> str:
    sources = sorted(pathlib.Path(ingot.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{digest} {torch.__version__} {triton.__version__}"


def _switches() -> tuple[Any, ...]:
    backends = torch.backends
    return (
        backends.cuda.matmul.fp32_precision,
        backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        sorted(torch._inductor.config.save_config_portable().items()),
        sorted(triton._C.libtriton.get_cache_invalidating_env_vars().items()),
    )


def _group(group: Any) -> Any:
    return torch.distributed.get_process_group_ranks(group)


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._seen: dict[int, int] = {}

    def _text(self, text: str) -> None:
        self.hash.update(f"{len(text)}:{text}".encode())

    def add(self, value: Any) -> None:
        self._text(type(value).__name__)
        if isinstance(value, Weight):
            self.add((value.tensor.shape, value.strides, value.tensor.dtype))
            self.hash.update(value.tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(value, torch.distributed.ProcessGroup):
            self.add(_group(value))
        elif dataclasses.is_dataclass(value):
            self._record(value)
        elif isinstance(value, dict | list | tuple):
            self._text(str(len(value)))
            for item in value.items() if isinstance(value, dict) else value:
                self.add(item)
        elif isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            self.add(value.node.expr)
        elif isinstance(value, sympy.Basic):
            self._text(sympy.srepr(value))
        else:
            # What has no better text than its address only makes the cache miss.
            self._text(value.cache_key if isinstance(value, JITCallable) else repr(value))

    def _record(self, value: Any) -> None:
        if not value.__dataclass_params__.eq:
            # These are told apart by identity.
            known = id(value) in self._seen
            self._text(str(self._seen.setdefault(id(value), len(self._seen))))
            if known:
                return
        for field in dataclasses.fields(value):
            self.add(getattr(value, field.name))


def fingerprint(traces: list[Trace], *settings: Any) -> str:
    digest = _Digest()
    digest.add([_software(), _switches(), settings])
    for trace in traces:
        results = ["tensor" if isinstance(leaf, torch.Tensor) else leaf for leaf in trace.results]
        places = [isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in trace.example.leaves]
        digest.add([trace.inputs, trace.layouts, places, trace.tape, results, trace.result_tree])
        digest.add([trace.conditions(), list(trace.ranges.values())])
        digest.add(trace.recorder.asked_rank and torch.distributed.get_rank())
        # Block sizes are chosen for sizes of about this order.
        digest.add([int(size).bit_length() for size in trace.env.point.values()])
    return digest.hash.hexdigest()
