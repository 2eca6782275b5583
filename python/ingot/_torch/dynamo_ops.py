"""Adapter over Dynamo's `comptime`: code that Dynamo is tracing can reach real objects, and stop the compilation.

Dynamo steps through the public functions here. The private ones run for real, at that point of the trace, and write
their answer into the traced frame's variable `result`.
"""

from __future__ import annotations

import dataclasses
import functools
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import GuardSource, Source

from ingot.errors import ExportError

_T = TypeVar("_T")


class CompileError(ExportError, TorchRuntimeError):
    """Dynamo lets this kind of error out as it is. One raised by traced code would only make it fall back to eager."""

    def __init__(self, message: str) -> None:
        RuntimeError.__init__(self, message)
        self.msg, self.real_stack = message, traceback.StackSummary()


def _frame(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _local(context: Any, name: str) -> Any:
    return _frame(context).symbolic_locals[name].realize()


def _real(variable: Any) -> Any:
    return variable.as_python_constant() if variable.is_python_constant() else variable.value


def _stop(context: Any) -> None:
    raise CompileError(_real(_local(context, "message")))


def refuse(message: str) -> None:
    """Raises an error that reaches the caller of the compiled function, with or without `fullgraph`."""
    comptime(_stop)
    raise ExportError(message)


def _evaluate(context: Any) -> None:
    value = _local(context, "value")
    if _real(_local(context, "pin")) and value.source is not None and not value.is_python_constant():
        install_guard(value.source.make_guard(GuardBuilder.ID_MATCH))
    answer = _local(context, "function").get_function()(_real(value))
    _frame(context).symbolic_locals["result"] = ConstantVariable.create(answer)


def constant(function: Callable[[Any], _T], value: Any, pin: bool = True) -> _T:
    """`function(value)`, worked out once for a graph. With `pin`, another object than `value` gets another graph."""
    if not torch.compiler.is_dynamo_compiling():
        return function(value)
    result: Any = None
    comptime(_evaluate)
    return result


def _note_reads(context: Any) -> None:
    variable = _local(context, "value")
    names = _local(context, "function").get_function()(_real(_local(context, "key")))

    def noting(original: Any, frame: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if not str(frame.output.current_tx.f_globals.get("__name__")).startswith("ingot._custom."):
            names.add(name)
        return original(frame, name, *args, **kwargs)

    # Later versions of PyTorch use the second name.
    for method in ("var_getattr", "getattro_impl"):
        if hasattr(variable, method):
            setattr(variable, method, functools.partial(noting, getattr(variable, method)))


def note_reads(value: Any, function: Callable[[Any], set[str]], key: Any) -> None:
    """From here on, each attribute of the value that the traced code reads is added to `function(key)`."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_note_reads)


@dataclasses.dataclass(frozen=True)
class _Computed(Source):
    """An input of the graph that a function makes ahead of each call. Nothing about it needs a guard."""

    function: Callable[..., torch.Tensor]
    arguments: tuple[Source, ...]

    @property
    def guard_source(self) -> GuardSource:
        return GuardSource.RANDOM_VALUE

    @functools.cached_property
    def _name_template(self) -> str:
        names = "".join(source.name for source in self.arguments)
        return self.function.__name__ + "".join(c if c.isalnum() else "_" for c in names)

    def make_guard(self, fn: Any) -> Any:
        raise NotImplementedError

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(self.function.__module__, self.function.__name__))
        for source in self.arguments:
            codegen(source)
        codegen.extend_output(create_call_function(len(self.arguments), False))


def _add_input(context: Any) -> None:
    frame, function = _frame(context), _local(context, "function").get_function()
    arguments = [item.realize() for item in _local(context, "arguments").items]
    for argument in arguments:
        if argument.source is None:
            raise CompileError(
                f"a {argument.python_type().__name__} that is made inside the compiled function cannot be passed to an "
                "ingot.op; make it outside, or make its class a frozen dataclass"
            )
    # The compiled frame will call it, and Dynamo must not take that for a new frame to compile.
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    source = _Computed(function, tuple(argument.source for argument in arguments))
    frame.symbolic_locals["result"] = VariableBuilder(frame, source)(function(*map(_real, arguments)))


def graph_input(function: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    """`function(*arguments)`, made anew before each call of the graph, so that one graph serves all such objects."""
    result: Any = None
    comptime(_add_input)
    return result
