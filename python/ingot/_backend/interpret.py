"""Runs a segment node by node under Ingot's tracer, and finds the nodes that only PyTorch can run."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot._backend import inplace, kernels, nodes
from ingot._base.source import is_library_file, labelled
from ingot._compiler.capture import builtins
from ingot._compiler.capture.tape import Launch, Op
from ingot._compiler.sizes.exprs import symbols_of
from ingot._custom.definition import unaliased
from ingot._custom.launch_op import TRITON_LAUNCH, launch_at
from ingot._torch import pytree
from ingot._torch.backend import auto_functionalized_v2
from ingot._torch.backend import triton_kernel_wrap as wrapped
from ingot._torch.dispatch import HigherOrderOperator, OpOverload, schema_of
from ingot.errors import ExportError

higher_order = torch.ops.higher_order


class Outside(ExportError):
    """Some nodes of a segment, named with their reasons, cannot be part of a plan."""

    def __init__(self, reasons: dict[str, str], entry: str = "forward") -> None:
        super().__init__("; ".join(dict.fromkeys(reasons.values())))
        self.reasons, self.entry = reasons, entry


def label_of(node: Node) -> str:
    """The model's line and the node's name, as "model.py:12 (mm_1)"."""
    if line := node.meta.get("line"):
        return f"{line} ({node.name})"
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not is_library_file(frame[0])] or frames
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]} ({node.name})" if own else f"({node.name})"


def names_in(labels: Iterable[str]) -> list[str]:
    return [name for label in labels for name in re.findall(r"\((\w+)\)", label)]


def _on_copies(*, tensors_to_clone: list[str], kwargs: dict[str, Any], **rest: Any) -> dict[str, Any]:
    copies = {name: inplace.copy_exactly(kwargs[name]) for name in tensors_to_clone}
    kernels.launch_of(kwargs=kwargs | copies, **rest).run()
    return copies


def _write_copies(op: Any, /, *, _all_bases: list[Any], **kwargs: Any) -> Any:
    return nodes.write(op, _all_bases=[b if b is None else inplace.copy_exactly(b) for b in _all_bases], **kwargs)


# How to trace each higher-order op that a plan can hold.
HIGHER_ORDER: dict[Any, Callable[..., Any]] = {
    higher_order.cond: higher_order.cond,
    higher_order.while_loop: higher_order.while_loop,
    higher_order.flex_attention: higher_order.flex_attention,
    higher_order.invoke_subgraph: lambda body, name, *operands: body(*operands),
    auto_functionalized_v2: _write_copies,
    wrapped.triton_kernel_wrapper_functional: _on_copies,
    wrapped.triton_kernel_wrapper_mutation: lambda **node: kernels.launch_of(**node).run(),
}


def _iota(length: Any, *, start: Any, step: Any, dtype: torch.dtype, device: Any, requires_grad: bool) -> Any:
    return torch.arange(length, dtype=dtype, device=device) * step + start


# Decompositions leave these, which cannot be made functional a second time.
_IN_ATEN: dict[Any, Callable[..., Any]] = {
    torch.ops.prims.convert_element_type.default: lambda tensor, dtype: tensor.to(dtype, copy=True),
    torch.ops.prims.device_put.default: lambda tensor, *_: tensor.clone(),
    torch.ops.prims.iota.default: _iota,
    torch.ops.prims.rev.default: torch.flip,
    **HIGHER_ORDER,
}


def in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    if nodes.order_of(tensor) == order and not nodes.is_shifted(tensor):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _as_recorded(value: Any, recorded: Any) -> Any:
    """The graph's views, and the strides that it hands to kernels, rely on the layouts that Dynamo saw."""
    if not isinstance(value, torch.Tensor) or not isinstance(recorded, torch.Tensor) or value.ndim != recorded.ndim:
        return value
    order = None if nodes.is_shifted(recorded) else nodes.order_of(recorded)
    return value if order is None else in_order(value, order)


def runs_python(node: Node) -> bool:
    """Whether tracing the node may run unguarded code of the user's: an op's body, or a kernel's hooks."""
    op = nodes.op_of(node)
    if not isinstance(op, OpOverload):
        return isinstance(op, HigherOrderOperator)
    if op.namespace == "ingot":
        return op is TRITON_LAUNCH and not launch_at(node).guarded
    return op.namespace not in ("aten", "prims", "_c10d_functional")


def _may_be_repeated(node: Node) -> bool:
    """Whether it is an `ingot.op` that partitioning takes for a pure function. Its own kernel tells if that matters."""
    return nodes.definition_of(node) is not None and torch.Tag.nondeterministic_seeded not in nodes.op_of(node).tags


class Interpreter:
    """`trace` is the one in progress. Its `questions` counts how often it has looked at the example's values."""

    def __init__(self, trace: Any) -> None:
        self._trace = trace
        self._questions: Callable[[], int] = lambda: trace.questions

    def run(self, module: GraphModule, *inputs: Any, top: bool = False) -> Any:
        graph = module.graph
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                held = self._trace.recorder.fake(held) if self._trace and isinstance(held, torch.Tensor) else held
                values[node] = functools.partial(self.run, held) if isinstance(held, GraphModule) else held
            elif node.op == "call_function":
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                last_writes = dict(self._trace.recorder.last_writes) if top and runs_python(node) else None
                values[node] = (self._watched if top else self._call)(node, _plain(args), _plain(kwargs))
                if last_writes is not None:
                    self._refuse_undeclared(node, values, last_writes)
        return torch.fx.map_arg(graph.output_node().args[0], values.__getitem__)

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        result = _IN_ATEN.get(node.target, node.target)(*args, **kwargs)  # type: ignore[operator]
        op = nodes.op_of(node)
        if nodes.is_view(node) or (nodes.written_roots(node) and node.target is not nodes.write):
            return result
        with builtins.suspended():
            if isinstance(op, OpOverload) and op.namespace not in ("aten", "prims", "_c10d_functional"):
                given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
                own = result[: len(schema_of(op).returns)] if node.target is nodes.write else result
                result = unaliased(own, given)
            return result if node.target is inplace.copy_exactly else _as_recorded(result, nodes.value_of(node))

    def _refuse_undeclared(self, node: Node, values: dict[Node, Any], last_writes: dict[Any, int]) -> None:
        """The rest of the graph takes an argument that the op's schema does not mark as written to be unchanged."""
        recorder = self._trace.recorder

        def storages(sources: list[Node]) -> set[Any]:
            leaves = pytree.tree_leaves([values[source] for source in sources])
            return {recorder.storage(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)}

        written = {storage for storage, at in recorder.last_writes.items() if last_writes.get(storage) != at}
        declared = storages(nodes.written_roots(node))
        if (
            node.target is not wrapped.triton_kernel_wrapper_mutation
            and written & storages(node.all_input_nodes) - declared
        ):
            op = node.args[0] if node.target is auto_functionalized_v2 else nodes.op_of(node)
            raise ExportError(f"{label_of(node)}: {op} writes an argument that it does not declare as mutated")

    def _watched(self, node: Node, args: Any, kwargs: Any) -> Any:
        trace = self._trace
        weights, records = trace.subject.weights, trace.tape.records
        before = self._questions(), len(trace.env.conditions), len(records), weights.captured()
        label = label_of(node)
        try:
            with labelled(label), trace.watch.running() if runs_python(node) else contextlib.nullcontext():
                result = self._call(node, args, kwargs)
                changed = trace.watch.changes() if runs_python(node) else []
        except Exception as error:
            reason = str(error).partition("\nException raised from")[0]
            raise Outside({node.name: f"{label}: {nodes.op_of(node)} cannot be traced: {reason}"}) from error
        if changed:
            raise Outside({node.name: f"{label}: {nodes.op_of(node)} changes {changed[0].path!r} in Python"})
        if runs_python(node):
            trace.scripted[node.name] = label
            tags = [record.op.tags for record in records[before[2] :] if isinstance(record, Op)]
            if _may_be_repeated(node) and any(torch.Tag.nondeterministic_seeded in each for each in tags):
                raise Outside({node.name: f"{label}: {nodes.op_of(node)} draws random numbers, but has no such tag"})
        assumed = [condition.expr for condition in trace.env.conditions[before[1] :]]
        assumed += [step.covered for step in records[before[2] :] if isinstance(step, Launch)]
        if self._questions() > before[0] and not symbols_of(*assumed) <= trace.env.point.keys():
            raise Outside({node.name: f"{label}: {nodes.op_of(node)} takes a course that depends on values"})
        if weights.captured() > before[3] and not isinstance(node.target, HigherOrderOperator):
            raise Outside({node.name: f"{label}: {nodes.op_of(node)} uses a tensor that is not among its arguments"})
        return result


def _plain(value: Any) -> Any:
    """FX's lists and dicts refuse to be changed."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return tuple(map(_plain, value)) if type(value) is tuple else value
