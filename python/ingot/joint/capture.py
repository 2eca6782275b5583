"""Gives the joint graph of a call over this rank's local tensors, and the step's place in Python."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch
from torch import fx

from ingot._base.source import failing_line
from ingot._guards.guard import Constants
from ingot._guards.reads import Walk
from ingot._torch import training
from ingot.errors import Error, ExportError
from ingot.joint import graphs
from ingot.joint.call import Call
from ingot.joint.calling import Calling
from ingot.joint.context import Context
from ingot.joint.tracing import Trace, graph_of

_HIDDEN_WRITE = "the model writes to a tensor that only a library's object or a cache holds; make it a buffer"
_MOST_TRACES = 16


@dataclasses.dataclass
class Captured:
    """The graph takes the inputs, then the tangents. It gives forward's outputs, then backward's."""

    graph: fx.GraphModule
    calling: Calling
    generators: list[torch.Generator]
    meshes: list[Any]
    context: Context
    # With the tensors that the step finds in Python.
    call: Call


def _attempt(call: Call) -> tuple[Trace, fx.GraphModule]:
    """A trace that finds tensors in Python is made again, with those among its inputs."""
    known = Context([])
    for _ in range(_MOST_TRACES):
        trace = Trace(call, known)
        try:
            graph = graph_of(trace)
        except Exception:
            if trace.watch is None or (found := trace.context()[0]).tensors.keys() <= known.tensors.keys():
                raise
        else:
            found, walk = trace.context()
            if list(found.tensors) == list(known.tensors):
                _finish(trace, found, walk)
                return trace, graph
        known = found
    raise ExportError(f"the model reads other tensors from Python each time that it is traced: {list(known.tensors)}")


def _finish(trace: Trace, found: Context, walk: Walk) -> None:
    assert trace.recorded is not None
    if walk.impure:
        raise ExportError(
            f"the model calls {walk.impure[0]}(), whose result a compiled step would hold fixed; "
            "move that line out of the compiled module"
        )
    trace.known = Context(found.guards, found.tensors, trace.recorded.effects(walk))
    trace.known.unsettled = trace.recorded.unsettled(walk)
    trace.known.settle(trace.call)
    calling, returned = trace.calling, len(trace.calling.results) - trace.calling.stored
    for name, tensor in zip(calling.names[calling.state :], trace.call.tensors[calling.state :]):
        if read := sorted(key for key in walk.names.uses.keys() & vars(tensor).keys() if key[0] != "_"):
            raise ExportError(
                f"the model reads {name}.{read[0]}, which a step would hold fixed; pass it as an argument"
            )
    for index, sources in zip(calling.gradients, calling.sources):
        if min(sources, default=0) >= returned and not trace.call.tensors[index].is_leaf and index < calling.state:
            # Each step would be tied to the one before it, and backward would visit them all.
            raise ExportError(
                f"forward computes what it stores from {calling.names[index]!r}, which has the graph of an earlier "
                "call behind it; store it with detach()"
            )


def _traced(call: Call) -> tuple[Trace, fx.GraphModule]:
    try:
        with contextlib.suppress(*training.READS_DATA):
            return _attempt(call)
        # Libraries often look at values only for a short cut, and have another path for compilers.
        with training.as_if_compiling():
            return _attempt(call)
    except Error:
        raise
    except training.READS_DATA as error:
        raise ExportError(
            f"{failing_line(error)}: the model reads a tensor's values ({error.func}), so its step is no fixed graph; "
            "use torch.where or a mask, or move that line out of the compiled module"
        ) from error
    except Exception as error:
        if training.WRITES_OUTSIDE in str(error):
            raise ExportError(f"{failing_line(error)}: {_HIDDEN_WRITE}") from error
        raise ExportError(f"{failing_line(error)}: tracing failed with {type(error).__name__}: {error}") from error


def _refuse_hidden_state(trace: Trace, traced: fx.GraphModule) -> None:
    for node in graphs.body_of(traced):
        if training.mutates(node):
            raise ExportError(f"{node.meta['line']}: {_HIDDEN_WRITE}")
        if node.op == "get_attr" and getattr(getattr(traced, str(node.target)), "requires_grad", False):
            raise ExportError(
                f"{node.meta['line']}: the model uses a tensor that requires a gradient, but that only a library's "
                "object or a cache holds; make it a parameter or an argument"
            )
        if trace.reseeded and graphs.draws(node):
            raise ExportError(
                f"{trace.reseeded[0]}: the model sets the random state, which a compiled step cannot repeat; "
                "pass it a generator, or use torch.utils.checkpoint"
            )


def capture(call: Call) -> Captured:
    trace, traced = _traced(call)
    calling, call = trace.calling, trace.call
    trace.labels.finish()
    inputs, outputs = graphs.inputs_of(traced), graphs.outputs_of(traced)
    for index, (node, name, tensor) in enumerate(zip(inputs, calling.names, call.tensors)):
        held = "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer"
        node.meta |= {"role": held if index < calling.state else "argument", "name": name}
    for suffix, node in zip([*calling.tangents, "_gates"], trace.tangents):
        node.meta |= {"role": "tangent", "name": f"tangent{suffix}"}
    for index, node in zip(calling.gradients, outputs[calling.forward_outputs :]):
        node.meta["gradient_of"] = calling.names[index]
    inputs += trace.tangents
    body = graphs.body_of(traced)
    _refuse_hidden_state(trace, traced)
    live = graphs.ancestors([*outputs, *filter(graphs.has_effect, body)], set(inputs).__contains__)
    body = [node for node in body if node in live]
    calling.absolute = bool(calling.updated) or any("as_strided" in str(node.target) for node in body)
    names = [name if name[0].isalpha() else f"p_{name}" for name in (node.meta["name"] for node in inputs)]
    fixed = {f"{n.meta['line']} ({n.name})": getattr(traced, str(n.target)) for n in body if n.op == "get_attr"}
    if tensors := {line: value for line, value in fixed.items() if type(value) in training.PLAIN}:
        trace.known.guards.append(Constants(tensors))
    graph = graphs.extract(traced, inputs, body, outputs, names)
    return Captured(graph, calling, trace.generators, trace.meshes, trace.known, call)
