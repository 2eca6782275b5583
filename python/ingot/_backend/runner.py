"""Runs an ATen graph: each segment as a plan that is built at its first call, and the rest in PyTorch."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot._backend import inplace, nodes
from ingot._backend.boundary import Boundary
from ingot._backend.build import Build, Options, compiling
from ingot._backend.interpret import HIGHER_ORDER, Outside, label_of
from ingot._backend.package import PackageWriter
from ingot._backend.split import split
from ingot._base.locks import Lock
from ingot._compiler.kernels.registry import DECOMPOSITIONS
from ingot._torch.dispatch import HigherOrderOperator, OpOverload, schema_of
from ingot.errors import InputError

_log = logging.getLogger("ingot.backend")
_MOST_CHANGES = 4


def device_of(module: GraphModule) -> torch.device:
    """Where the plans run: the first device that is not the CPU, if the graph has one."""
    devices = (tensor.device for node in module.graph.nodes for tensor in nodes.tensors_of(node))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def pairs_with_backward(op: Any) -> bool:
    """Whether the op has results that only PyTorch's backward op reads, and that our decomposition may leave empty."""
    if not isinstance(op, OpOverload) or op not in DECOMPOSITIONS or len(schema_of(op).returns) < 2:
        return False
    return hasattr(torch.ops.aten, f"{op.overloadpacket.__name__}_backward")


def is_attention(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.overloadpacket.__name__.startswith("_scaled_dot_product")


def _why_outside(node: Node, device: torch.device, options: Options) -> str | None:
    op = nodes.op_of(node)
    written = [tensor for root in nodes.written_roots(node) for tensor in nodes.tensors_of(root)]
    made = [*nodes.tensors_of(node), *written]
    given = [tensor for source in node.all_input_nodes for tensor in nodes.tensors_of(source)]
    if (made or given) and all(t.device != device for t in made or given):
        return f"it works on {(made or given)[0].device}"
    if any(t.device != device for t in written) or any(t.device != device and not t.is_cpu for t in (*made, *given)):
        return "it uses another device"
    if any(t.layout != torch.strided or t.is_conj() or t.is_neg() or t.is_quantized for t in (*made, *given)):
        return "a tensor of its is not plain and dense"
    known = (torch.Tensor, torch.fx.GraphModule, list, tuple, dict, type(None), *nodes.NUMBERS)
    if not all(isinstance(nodes.value_of(source), known) for source in node.all_input_nodes):
        return "it takes an object"
    if isinstance(op, HigherOrderOperator):
        return None if op in HIGHER_ORDER else "a plan has no such step"
    if isinstance(op, OpOverload):
        definition = nodes.definition_of(node)
        if definition is not None and definition.schema.takes_objects:
            return "it takes a generator or an object"
        if is_attention(op) and op.overloadpacket.__name__.endswith("_backward"):
            return "PyTorch ran its forward op"
        if options.for_backward and pairs_with_backward(op):
            return "PyTorch's backward op reads its results"
    return None


class _Plan:
    """A loaded plan, and the calls that it serves. It keeps none of the tensors that it was built for."""

    def __init__(self, build: Build, boundary: Boundary) -> None:
        self.model = model = PackageWriter().loaded([build])
        self._boundary, self.guard, self.scripted = boundary, build.guard, list(build.trace.scripted)
        entry = model.entry("forward")
        self.run: Callable[..., Any] = (
            entry if boundary.is_plain else lambda *inputs: boundary.leave(entry(*boundary.enter(inputs)))
        )

    def refuses(self, inputs: Sequence[Any]) -> bool:
        """Whether these inputs are not the plan's, so that it has failed before it did anything."""
        boundary = self._boundary
        return boundary.spans_for(inputs) != boundary.spans or not self.model._fits(*boundary.enter(inputs))


class Segment:
    """Gains a plan whenever a call's sizes fit none that it has. If it cannot be a plan, it is cut again."""

    def __init__(self, module: GraphModule, device: torch.device, options: Options) -> None:
        self._module, self._device, self._options = module, device, options
        self._lock = Lock()
        self.plans: tuple[_Plan, ...] = ()
        self.instead: Runner | None = None
        self._changes = 0

    def run(self, *inputs: Any) -> Any:
        plans = self.plans
        for plan in plans:
            if plan.guard and not plan.guard.is_unchanged() and (changed := plan.guard.difference()):
                self._drop(plan, changed)
                return self.run(*inputs)
            try:
                results = plan.run(*inputs)
            except InputError:
                if not plan.refuses(inputs):
                    raise
                continue
            if plan is not plans[0]:
                self.plans = (plan, *(other for other in self.plans if other is not plan))
            return results
        if self.instead is None:
            with self._lock:
                if self.instead is None and all(plan.refuses(inputs) for plan in self.plans):
                    self._extend(inputs)
            if self.instead is None:
                return next((plan for plan in self.plans if not plan.refuses(inputs)), self.plans[0]).run(*inputs)
        return self.instead.run(*inputs)

    def _drop(self, plan: _Plan, changed: str) -> None:
        """The plan holds a Python value that has changed. If that goes on, PyTorch runs whatever may read it."""
        with self._lock:
            if plan not in self.plans:
                return
            self.plans, self._changes = tuple(other for other in self.plans if other is not plan), self._changes + 1
            if self._changes > _MOST_CHANGES:
                scripted = (node for node in self._module.graph.nodes if node.name in plan.scripted)
                culprits = dict.fromkeys(scripted, f"it reads a value that keeps changing, {changed}")
                self.instead = Runner(self._module, self._device, self._options, culprits)

    def _extend(self, inputs: Sequence[Any]) -> None:
        with compiling():
            boundary = Boundary(self._module, inputs)
            try:
                plan = _Plan(Build(self._module, boundary, inputs, self._device, self._options), boundary)
            except Outside as outside:
                named = {node.name: node for node in self._module.graph.nodes}
                culprits = {named[name]: reason for name, reason in outside.reasons.items() if name in named}
                if not culprits or any(map(nodes.is_light, culprits)):
                    raise
                self.instead = Runner(self._module, self._device, self._options, culprits)
            else:
                self.plans = (plan, *self.plans)


class Runner:
    """`left` has, for each op that PyTorch runs, the reason."""

    def __init__(
        self, module: GraphModule, device: torch.device, options: Options, culprits: dict[Node, str] | None = None
    ) -> None:
        self.segments: list[Segment] = []
        self.left: dict[str, str] = {}
        blamed = {_made_by(node): reason for node, reason in (culprits or {}).items()}
        # A custom op that cannot be traced once would fail at each of its other calls too, one trace at a time.
        alike = {nodes.op_of(node): reason for node, reason in blamed.items() if _is_custom(nodes.op_of(node))}

        def is_outside(node: Node) -> bool:
            op = nodes.op_of(node)
            if reason := blamed.get(node) or alike.get(op) or _why_outside(node, device, options):
                self.left[str(op)] = reason
                label = label_of(node)
                _log.info("PyTorch runs %s at %s: %s", op, label, reason.removeprefix(f"{label}: "))
            return reason is not None

        def make(part: GraphModule) -> Callable[..., Any]:
            self.segments.append(segment := Segment(part, device, options))

            def plan(*inputs: Any) -> Any:
                return segment.run(*inputs)

            return plan

        self.run: Callable[..., Any] = split(module, is_outside, make).forward


def _made_by(node: Any) -> Node:
    return _made_by(node.args[0]) if node.target is operator.getitem else node


def _is_custom(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace not in ("aten", "ingot")


class Boxed(Runner):
    """A whole graph of AOTAutograd's, with its calling convention."""

    def __init__(self, module: GraphModule, options: Options) -> None:
        self._boxed_call = True
        module = copy_of(module)
        inplace.apply(module.graph)
        super().__init__(module, device_of(module), options)

    def __call__(self, inputs: list[Any]) -> Any:
        given = inputs.copy()
        inputs.clear()
        return self.run(*given)


def copy_of(module: GraphModule) -> GraphModule:
    copy = torch.fx.Graph()
    copy.output(copy.graph_copy(module.graph, {}))
    return GraphModule(module, copy)
