"""Adapter over FX's code generation and PyTorch's modes: sends a lowered module's launches to the C++ launcher."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ingot import _core
from ingot._compiler.triton import intercept
from ingot._compiler.triton.binding import bind
from ingot._compiler.triton.eager import CPU_LAUNCHER, Winners
from ingot._torch.dispatch import is_profiling, is_torch_function_mode_enabled, len_torch_dispatch_stack
from ingot._torch.graphs import generator_of
from ingot.aot_tensor._chain import Launch, around, innermost
from ingot.aot_tensor._variants import Variants
from ingot.aot_tensor.types import TritonAOT, active
from ingot.errors import InputError

_dispatch_modes = len_torch_dispatch_stack
_function_modes = is_torch_function_mode_enabled


def _watched() -> object:
    """Whether anything could tell an op that is dispatched from one whose C++ is called directly."""
    return _dispatch_modes() or _function_modes() or is_profiling()


def _native(marker: TritonAOT, variants: Variants) -> Launch:
    kernel, annotations = innermost(marker.fn), marker.annotations
    calls = _core.NativeCalls(kernel.arg_names, _watched)
    attempt = _core.native_call(calls, lambda *args, **kwargs: NotImplemented)

    def learn(grid: Any, /, *args: Any, **kwargs: Any) -> None:
        """Takes a call that the launcher has not seen the like of, or has no kernel for."""
        annotations.check(*args, **kwargs)
        call = bind(kernel, (1,), args, kwargs)
        given = dict(zip(kernel.arg_names, args)) | kwargs
        places = {name: place for place, name in enumerate(given)}
        for extend in (False, True):
            op, form = variants.form(call, annotations.hints, extend=extend)
            kinds = {name: "none" if kind == "int?" else kind.lower() for name, kind in op.signature}
            expected = [(type(v), name not in kinds, None if name in kinds else v) for name, v in given.items()]
            parameters = [(kinds.get(p.name, ""), places.get(p.name, -1), p.default) for p in kernel.params]
            calls.add(list(kwargs), expected, parameters, op.overload, form)
            if attempt(grid, *args, **kwargs) is None:
                return
        raise InputError(f"kernel {call.name}: expected each integer to fit its type, and 64 bits with a sign")

    return _core.native_call(calls, learn)


class NativeLaunches(dict[TritonAOT, Launch]):
    """The native launch of each marked kernel that one lowered module has met."""

    def __init__(self, variants: Variants, winners: Winners) -> None:
        super().__init__()
        self._variants, self._winners = variants, winners
        # Validation runs under a launcher of ours, as export does, but is there to try the ops.
        self.validating = False

    def __missing__(self, marker: TritonAOT) -> Launch:
        return self.setdefault(marker, around(marker.fn, _native(marker, self._variants), self._winners))

    def module(self, original: fx.GraphModule) -> fx.GraphModule:
        """A module with the same graph and weights, whose marked kernels are launched this way unless it is traced."""

        def with_native_launches(forward: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(forward)
            def lowered(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling() or (intercept.is_taken_over(CPU_LAUNCHER) and not self.validating):
                    return forward(*args, **kwargs)
                outer, active.launches = active.launches, self
                try:
                    return forward(*args, **kwargs)
                finally:
                    active.launches = outer

            return lowered

        graph = copy.deepcopy(original.graph)
        base: Any = type(generator_of(graph))

        # As a part of the generated code, the decorator outlasts copying the module and editing its graph.
        class Decorating(base):
            def gen_fn_def(self, *args: Any, **kwargs: Any) -> str:
                return f"@with_native_launches\n{super().gen_fn_def(*args, **kwargs)}"

            def additional_globals(self) -> list[tuple[str, Any]]:
                return [*super().additional_globals(), ("with_native_launches", with_native_launches)]

        generator_of(graph).__class__ = Decorating
        return fx.GraphModule(original, graph, type(original).__name__)
