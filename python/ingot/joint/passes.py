"""The passes by name, and the rules for a list of them."""

from __future__ import annotations

import abc
import dataclasses
import importlib
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ingot.errors import ExportError
from ingot.joint import graphs
from ingot.joint.partition import Partitioned
from ingot.joint.step import BoxedFunction

GraphPass = Callable[..., Any]


class PassListError(ExportError, ValueError):
    """The passes cannot run as listed."""


class Backend(abc.ABC):
    """A pass that sees forward and backward, and turns them into callables. Only `cudagraph` can follow one."""

    # Whether pointwise ops are fused, which makes them cheaper to repeat in backward than to save.
    fuses = True
    # After `compile`: the guards of the Python values that it has built into the callables.
    guards: Sequence[Any] = ()

    def prepare(self, joint: fx.GraphModule) -> fx.GraphModule:
        """Rewrites the joint graph after the joint passes, before it is partitioned."""
        return joint

    @abc.abstractmethod
    def compile(self, partitioned: Partitioned) -> tuple[BoxedFunction, BoxedFunction | None]: ...


# Each is "module:attribute" in this package, imported when it is asked for.
_JOINT = {
    "inductor_decomposition": "inductor:decompose",
    "fsdp_reshard_after_fwd": "recompute:reshard_after_forward",
    "apply_sac": "recompute:checkpoint_selectively",
}
_AFTER = {
    "autobucketing_reordering": "bucketing:bucket_by_size",
    "transformer_block_bucketing": "bucketing:bucket_by_block",
    "coalesced_reduce_scatter_bucketing": "bucketing:coalesce_reduce_scatters",
    "regional_inductor": "inductor:compile_regions",
    "full_inductor_compilation": "inductor:FullInductor",
    "cudagraph": "cudagraph:graphed",
    "ingot": "plans:Plans",
}
_BACKENDS = ("full_inductor_compilation", "ingot")
_registered: dict[str, dict[str, GraphPass]] = {"joint_passes": {}, "passes": {}}


def _register(kind: str, name: str, function: GraphPass | None) -> Any:
    if not isinstance(name, str) or not name.isidentifier():
        raise PassListError(f"expected a pass's name to be an identifier, got {name!r}")
    if name in _JOINT or name in _AFTER:
        raise PassListError(f"{name} is one of Ingot's own passes; choose another name")

    def add(function: GraphPass) -> GraphPass:
        _registered[kind][name] = function
        return function

    return add if function is None else add(function)


def register_joint_pass(name: str, function: GraphPass | None = None) -> Any:
    """Lets `joint_passes` name `function(graph)` or `function(graph, example_inputs)`. Also a decorator."""
    return _register("joint_passes", name, function)


def register_pass(name: str, function: GraphPass | None = None) -> Any:
    """Lets `passes` name `function(graph)` or `function(graph, example_inputs)`. Also a decorator."""
    return _register("passes", name, function)


@dataclasses.dataclass(frozen=True)
class Pass:
    name: str
    function: Any

    @property
    def is_builtin(self) -> bool:
        return self.name in _JOINT or self.name in _AFTER

    @property
    def is_backend(self) -> bool:
        return self.name in _BACKENDS

    def checked(self, graph: fx.GraphModule) -> Any:
        """The new graph, or a callable made from it. The given one stays as it is, for a report of a failure."""
        inputs, outputs = graphs.inputs_of(graph), graphs.outputs_of(graph)
        result = self._run(graphs.extract(graph, inputs, graphs.body_of(graph), outputs))
        if not isinstance(result, fx.GraphModule):
            if not callable(result):
                raise TypeError(f"expected it to give a GraphModule, a callable or None, got {type(result).__name__}")
            return result
        result.graph.lint()
        result.recompile()
        if len(graphs.inputs_of(result)) != len(inputs):
            raise ValueError(f"expected it to keep {len(inputs)} inputs, got {len(graphs.inputs_of(result))}")
        for new, old in zip(graphs.inputs_of(result), inputs):
            new.meta = old.meta | new.meta
        if not self.is_builtin:
            graphs.renew_values(result)
        if _interface(result) != _interface(graph):
            raise ValueError(f"expected it to keep the outputs {_interface(graph)}, got {_interface(result)}")
        for new, old in zip(graphs.outputs_of(result), outputs):
            new.meta |= {key: old.meta[key] for key in ("gradient_of",) if key in old.meta}
        return result

    def _run(self, graph: fx.GraphModule) -> Any:
        try:
            parameters = list(inspect.signature(self.function).parameters.values())
        except ValueError:
            parameters = []
        wants = [p for p in parameters[1:] if p.kind is p.VAR_POSITIONAL or p.kind < p.VAR_POSITIONAL]
        takes_examples = bool(wants) and (wants[0].default is wants[0].empty or "inputs" in wants[0].name)
        result = self.function(graph, *([graphs.examples_for(graphs.inputs_of(graph))] if takes_examples else []))
        return graph if result is None else result


def _interface(graph: fx.GraphModule) -> list[Any]:
    values = [getattr(node, "meta", {}).get("val") for node in graphs.outputs_of(graph)]
    return [(value.dtype, list(value.shape)) if isinstance(value, torch.Tensor) else None for value in values]


def _names(kind: str, given: Sequence[str | GraphPass]) -> list[str]:
    own, other = (_JOINT, "passes") if kind == "joint_passes" else (_AFTER, "joint_passes")
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise PassListError(f"expected {kind} to be a list of names and functions, got {given!r}; write [{given!r}]")
    for index, item in enumerate(given):
        if not isinstance(item, str):
            if not callable(item):
                raise PassListError(f"expected a name or a function in {kind}, got {item!r}")
        elif item not in own and item not in _registered[kind]:
            if item in _JOINT or item in _AFTER or item in _registered[other]:
                raise PassListError(f"{item} does not belong in {kind}; move it to {other}")
            raise PassListError(f"{kind} has no pass named {item!r}; choose from {[*own, *_registered[kind]]}")
        elif item in own and item in given[:index]:
            raise PassListError(f"{kind} lists {item} twice; remove one")
    # A function's own name must not be taken for that of a built-in pass.
    return [item if isinstance(item, str) else f"{getattr(item, '__name__', type(item).__name__)}()" for item in given]


def _check_order(joint: list[str], after: list[str]) -> None:
    if "cudagraph" in after[:-1]:
        raise PassListError(f"cudagraph must be the last pass; move it after {after[-1]}")
    if {"autobucketing_reordering", "transformer_block_bucketing"} <= set(after):
        raise PassListError("autobucketing_reordering and transformer_block_bucketing exclude each other; keep one")
    if len(compilers := [name for name in after if name in (*_BACKENDS, "regional_inductor")]) > 1:
        raise PassListError(f"{compilers[0]} and {compilers[1]} would compile the same ops; keep one")
    if "full_inductor_compilation" in after and "inductor_decomposition" not in joint:
        raise PassListError(
            "full_inductor_compilation needs decomposed ops; add inductor_decomposition to joint_passes"
        )
    if {"ingot", "cudagraph"} <= set(after):
        raise PassListError("the ingot pass builds CUDA graphs itself; remove cudagraph")
    for name, following in itertools.pairwise(after):
        if name in _BACKENDS and following != "cudagraph":
            raise PassListError(f"{name} leaves no graph for {following} to work on; move {following} before it")


def _found(kind: str, name: str, item: str | GraphPass) -> Pass:
    if not isinstance(item, str):
        return Pass(name, item)
    if item in _registered[kind]:
        return Pass(name, _registered[kind][item])
    module, attribute = (_JOINT | _AFTER)[item].split(":")
    return Pass(name, getattr(importlib.import_module(f"ingot.joint.{module}"), attribute))


@dataclasses.dataclass(frozen=True)
class Passes:
    joint: list[Pass]
    after: list[Pass]

    @staticmethod
    def checked(joint_passes: Sequence[str | GraphPass], passes: Sequence[str | GraphPass]) -> Passes:
        joint_names, names = _names("joint_passes", joint_passes), _names("passes", passes)
        _check_order(joint_names, names)
        joint = [_found("joint_passes", name, item) for name, item in zip(joint_names, joint_passes)]
        # Every other pass should see the ops that will run.
        joint.sort(key=lambda each: each.name != "inductor_decomposition")
        return Passes(joint, [_found("passes", name, item) for name, item in zip(names, passes)])

    @staticmethod
    def named(name: str) -> Pass:
        return _found("joint_passes" if name in _JOINT else "passes", name, name)

    @property
    def names(self) -> dict[str, list[str]]:
        return {"joint_passes": [each.name for each in self.joint], "passes": [each.name for each in self.after]}

    @property
    def backend(self) -> Pass | None:
        return next((each for each in self.after if each.is_backend), None)
