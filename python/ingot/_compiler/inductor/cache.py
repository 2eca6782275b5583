"""Keeps what lowering made of a tape in Triton's disk cache, since Inductor takes most of a repeated export's time.

The model is still traced each time, and the tape is the key. Whatever in the steps came from the tape, such as a user's
kernel, is stored as its place there, and so is the new trace's own when it is read back.
"""

from __future__ import annotations

import io
import pathlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._inductor import config
from triton.runtime.cache import get_cache_manager

from ingot._compiler.capture import tape
from ingot._compiler.capture.digest import Digest
from ingot._compiler.capture.trace import Trace
from ingot._compiler.capture.weights import Weight, derived_weight
from ingot._compiler.inductor import generated, settings
from ingot._compiler.kernels.seeds import draw_seeds
from ingot._compiler.sizes.exprs import symbols_of
from ingot._compiler.triton.targets import Target
from ingot._torch.fake import without_gpu

_Result = TypeVar("_Result")
_FILE = "ingot-lowering.pickle"


def _assumptions(trace: Trace) -> Any:
    """All that is known of the sizes. Lowering both depends on it and adds to it."""
    env = trace.env
    ranges = sorted((str(symbol), str(known)) for symbol, known in env.var_to_range.items())
    return sorted({str(c.expr) for c in trace.assumed()}), ranges, sorted(map(str, env.replacements.items()))


def _can_cache(trace: Trace, met: list[Any]) -> bool:
    """The key does not see into a user's passes or lowerings, nor into a process group."""
    foreign = any(isinstance(r, tape.Op) and r.op.namespace not in ("aten", "prims") for r in met)
    custom = config.post_grad_custom_pre_pass or config.post_grad_custom_post_pass or config.inductor_choices_class
    communicates = any(map(tape.communicates, trace.tape.records))
    return not (config.force_disable_caches or custom or foreign or communicates or trace.recorder.unsupported)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, places: list[Any], derived: dict[str, Weight]) -> None:
        super().__init__(file)
        self._places = {id(value): index for index, value in enumerate(places)}
        self._derived = {id(weight): key for key, weight in derived.items()}

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._places:
            return "place", self._places[id(value)]
        if id(value) in self._derived:
            return "derived", self._derived[id(value)], value.tensor.shape, value.tensor.stride(), value.tensor.dtype
        origin = generated.origin_of(value)
        return origin and ("generated", *origin)


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, places: list[Any], derived: dict[str, Weight]) -> None:
        super().__init__(file)
        self._places, self._derived = places, derived

    def persistent_load(self, name: Any) -> Any:
        kind, *details = name
        if kind == "derived":
            return derived_weight(self._derived, *details)
        return self._places[details[0]] if kind == "place" else generated.from_origin(*details)


def cached(trace: Trace, target: Target, optimize: bool, lower: Callable[[], _Result]) -> _Result:
    """The result of `lower`, or an equal one from disk. Either way the trace gains the conditions that it assumed."""
    env, derived = trace.env, trace.subject.weights.derived
    digest = Digest(weights_by_value=False)
    tensors = [isinstance(leaf, torch.Tensor) for leaf in trace.results]
    digest.add([target, optimize, trace.tape, tensors, env.point, _assumptions(trace)])
    if not _can_cache(trace, digest.met):
        return lower()
    places, cache = [draw_seeds, *digest.met], get_cache_manager(digest.hash.hexdigest())
    known = len(env.conditions)
    if path := cache.get_file(_FILE):
        try:
            with without_gpu(), settings.for_target(target):
                reader = _Reader(io.BytesIO(pathlib.Path(path).read_bytes()), places, derived)
                result, conditions, after = reader.load()
        except Exception:
            # A damaged entry is replaced below.
            result = None
        if result is not None:
            for condition in conditions:
                env.assume(condition.expr)
            if _assumptions(trace) == after:
                env.conditions[known:] = conditions
                return result
    symbols = set(env.var_to_range)
    result = lower()
    conditions = env.conditions[known:]
    if symbols_of(*(condition.expr for condition in conditions)) <= symbols:
        _Writer(file := io.BytesIO(), places, derived).dump((result, conditions, _assumptions(trace)))
        cache.put(file.getvalue(), _FILE)
    return result
