"""What the caller passed as the model, as named entry points over one set of weights."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ingot._compiler.capture import objects
from ingot._compiler.capture.arguments import Arguments
from ingot._compiler.capture.decisions import Decisions
from ingot._compiler.capture.reach import Reach
from ingot._compiler.capture.rewrite import Rewriter
from ingot._compiler.capture.state import State
from ingot._compiler.capture.trace import Subject
from ingot._compiler.capture.weights import Weights
from ingot._compiler.lower import expansions
from ingot._compiler.pipeline.models import function_of, warn_of_training
from ingot._compiler.triton import targets
from ingot._compiler.triton.eager import EagerLauncher
from ingot._torch.graphs import uncompiled
from ingot.errors import ExportError


@dataclasses.dataclass
class Entry:
    name: str
    arguments: Arguments
    subject: Subject
    # Whether the model is told that its tensors are real. None until that is known.
    disguised: bool | None = None


def _owners(function: Callable[..., Any]) -> dict[str, torch.nn.Module]:
    """The modules whose weights the function may use: itself, its `self`, or those that it refers to by name."""
    if isinstance(function, functools.partial):
        return _owners(function.func)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module):
        return {"": uncompiled(owner)}
    if not inspect.isfunction(function):
        return {}
    seen = inspect.getclosurevars(function)
    return {name: v for name, v in {**seen.globals, **seen.nonlocals}.items() if isinstance(v, torch.nn.Module)}


def modules_of(functions: dict[str, Callable[..., Any]]) -> dict[str, torch.nn.Module]:
    """One module keeps its own `state_dict` names. Several are told apart by a prefix."""
    found: dict[torch.nn.Module, str] = {}
    for entry, function in functions.items():
        for name, module in _owners(function).items():
            found.setdefault(module, name or entry)
    roots = [m for m in found if not any(m is not other and m in other.modules() for other in found)]
    return {"" if len(roots) == 1 else f"{found[module]}.": module for module in roots}


def launcher_for(tensors: list[Any], *, tune: bool, defer: bool) -> EagerLauncher:
    """Kernels run at export where the model's tensors are."""
    gpu = next((str(t.device) for t in tensors if isinstance(t, torch.Tensor) and not t.is_cpu), None)
    if gpu is not None and gpu not in targets.attached():
        raise ExportError(f"the model's tensors are on {gpu}, which Ingot cannot use; move them to the CPU to export")
    target = targets.CPU if gpu is None else targets.attached()[gpu]
    return EagerLauncher(target, gpu or "cpu", tune=tune, defer=defer)


def collect(
    model: Any, examples: Any, dynamic_shapes: Any, host_ops: Collection[Any], *, tune: bool, defer: bool = False
) -> list[Entry]:
    if not isinstance(model, Mapping):
        model, examples, dynamic_shapes = {"forward": model}, {"forward": examples}, {"forward": dynamic_shapes}
    dynamic_shapes = dynamic_shapes or {}
    if (
        not model
        or not isinstance(examples, Mapping)
        or examples.keys() != model.keys()
        or dynamic_shapes.keys() - model.keys()
    ):
        raise ExportError(f"with the entries {list(model)}, examples and dynamic_shapes are dicts with those keys")
    functions = {name: function_of(function) for name, function in model.items()}
    arguments = {name: Arguments(functions[name], examples[name], dynamic_shapes.get(name)) for name in functions}
    modules = modules_of(functions)
    warn_of_training(modules)
    reach = Reach(
        [*((prefix.rstrip("."), module) for prefix, module in modules.items()), *(("", f) for f in functions.values())]
    )
    weights = Weights(modules, reach.paths)
    leaves = [leaf for found in arguments.values() for example in found.examples for leaf in example.leaves]
    launcher = launcher_for([*(weight.tensor for weight in weights), *leaves], tune=tune, defer=defer)
    shared = weights, Rewriter(host_ops, expansions.for_capture()), launcher, State(reach, weights)
    functions = {name: objects.reporting(f) if arguments[name].objects else f for name, f in functions.items()}
    return [
        Entry(name, arguments[name], Subject(functions[name], *shared, decisions=Decisions())) for name in functions
    ]
