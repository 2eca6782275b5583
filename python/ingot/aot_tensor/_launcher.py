"""The Python between `kernel[grid](...)` and its op, and what makes a lowered module take that way."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ingot import _core
from ingot.aot_tensor._chain import Launch, around, innermost
from ingot.aot_tensor._variants import Variants, arguments_of
from ingot.aot_tensor.types import TritonAOT, active
from ingot.launch import intercept
from ingot.launch.eager import CPU_LAUNCHER, Winners

# The function is written out for each kernel, since binding *args would cost more than the launch. Classes are part of
# the key because 1, 1.0 and True are equal, but give different kernels. The op itself looks at all else.
_TEMPLATE = """
def {name}(_grid, /, {parameters}, **_options):
    _key = ({classes}, {constexprs} *_options.items())
    _entry = _forms.get(_key)
    if _entry is not None:
        _extents = _grid({values}) if _callable(_grid) else _grid
        try:
            return _entry[0](_entry[1], _extents, {arguments})
        except _RuntimeError as _error:
            _reraise(_error)
    _compile(_key, _grid, {values}, _options)
"""


def _reraise(error: RuntimeError) -> None:
    """Returns only if the op launched nothing, for want of a kernel that takes the arguments."""
    if "no kernel was compiled" not in str(error):
        _core.raise_native_fault()
        raise error


def _native(marker: TritonAOT, variants: Variants) -> Launch:
    kernel, annotations = innermost(marker.fn), marker.annotations
    forms: dict[tuple[Any, ...], tuple[Callable[..., None], int]] = {}

    def compile_and_launch(key: tuple[Any, ...], grid: Any, values: dict[str, Any], options: dict[str, Any]) -> None:
        annotations.check(**values)
        call = intercept.bind(kernel, grid, (), values | options)
        for extend in (False, True):
            family = variants.family(call, annotations.hints, extend=extend)
            op, form = forms[key] = family.op.overload.op, family.forms[-1].id
            try:
                return op(form, call.grid, *arguments_of(call))  # type: ignore[no-any-return]
            except RuntimeError as error:
                _reraise(error)
                if extend:
                    raise

    params = kernel.params
    source = _TEMPLATE.format(
        name=f"launch_{kernel.__name__}",
        parameters=", ".join(f"{p.name}=_defaults[{p.num}]" if p.has_default else p.name for p in params),
        classes=", ".join(f"_type({p.name})" for p in params),
        constexprs="".join(f"{p.name}, " for p in params if p.is_constexpr),
        values="{" + ", ".join(f"{p.name!r}: {p.name}" for p in params) + "}",
        arguments=", ".join(p.name for p in params if not p.is_constexpr),
    )
    scope: dict[str, Any] = {
        "_forms": forms, "_compile": compile_and_launch, "_reraise": _reraise, "_defaults": [p.default for p in params],
        "_type": type, "_callable": callable, "_RuntimeError": RuntimeError,
    }  # fmt: skip
    exec(compile(source, f"<launch of {kernel.__name__}>", "exec"), scope)
    return scope[f"launch_{kernel.__name__}"]


class Launches(dict[TritonAOT, Launch]):
    """The native launch of each marked kernel that one lowered module has met."""

    def __init__(self, variants: Variants, winners: Winners) -> None:
        super().__init__()
        self.variants, self._winners = variants, winners
        # Validation runs under a launcher of ours, as export does, but is there to try the ops.
        self.validating = False

    def __missing__(self, marker: TritonAOT) -> Launch:
        return self.setdefault(marker, around(marker.fn, _native(marker, self.variants), self._winners))

    def serving(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with the marked kernels that it launches going through their ops, unless it is being traced."""

        @functools.wraps(function)
        def lowered(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or (intercept.is_taken_over(CPU_LAUNCHER) and not self.validating):
                return function(*args, **kwargs)
            outer, active.launches = active.launches, self
            try:
                return function(*args, **kwargs)
            finally:
                active.launches = outer

        return lowered
