"""The `ingot` pass: forward and backward as entries of one package on Ingot's runtime."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ingot._backend import build, inplace, nodes, runner
from ingot._backend.boundary import extent, spread
from ingot._backend.interpret import Outside
from ingot._backend.package import PackageWriter
from ingot._backend.packed import PackedArguments
from ingot._guards.guard import Guard
from ingot._torch.dispatch import OpOverload
from ingot.errors import ExportError
from ingot.joint import graphs, packing, pieces, rewrites
from ingot.joint.calling import Calling
from ingot.joint.convention import BackwardChain, CallingConvention, joined
from ingot.joint.partition import Partitioned
from ingot.joint.passes import Backend
from ingot.joint.step import BoxedFunction
from ingot.model import Model

_log = logging.getLogger("ingot.backend")
OPTIONS = build.Options()
_only_traced = contextvars.ContextVar("only_traced", default=False)


@contextlib.contextmanager
def only_traced() -> Iterator[None]:
    """Inside, the pass makes steps that can be saved but not run."""
    token = _only_traced.set(True)
    try:
        yield
    finally:
        _only_traced.reset(token)


def _layout(tensor: torch.Tensor) -> list[Any]:
    return [list(map(int, tensor.shape)), list(map(int, tensor.stride())), int(tensor.storage_offset())]


class _ConventionEdge:
    """Both sides of a `CallingConvention`. Outputs that view one tensor are given as that tensor, once."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self.given = [nodes.value_of(node) for node in graphs.inputs_of(graph)]
        self.convention = CallingConvention([], [])
        for index, value in enumerate(self.given):
            if nodes.order_of(value) is None:
                self.convention.spans.append([index, int(extent(value.shape, value.stride(), 0))])
        roots: dict[fx.Node, int] = {}
        for node in graphs.outputs_of(graph):
            value, root = nodes.value_of(node), nodes.root_of(node)
            base = nodes.value_of(root)
            if not isinstance(base, torch.Tensor) or base.dtype != value.dtype or base.numel() > 4 * value.numel():
                root, base = node, value
            sizes, strides, offset = _layout(value)
            plain = value.is_contiguous() and _layout(base) == [sizes, strides, offset]
            view = [] if plain else [sizes, strides, offset - int(base.storage_offset())]
            self.convention.outputs.append([roots.setdefault(root, len(roots)), *view])
        self.roots = [nodes.value_of(root) for root in roots]
        graph.graph.output_node().args = (tuple(roots),)

    def input_orders(self) -> dict[int, tuple[int, ...] | None]:
        orders = dict(enumerate(map(nodes.order_of, self.given)))
        return orders | dict.fromkeys(index for index, _ in self.convention.spans)

    def dynamic_shapes(self) -> None:
        return None

    def enter(self, inputs: Sequence[Any]) -> list[Any]:
        return self.convention.enter(inputs)

    def unpack(self, passed: Sequence[Any]) -> list[Any]:
        inputs = list(passed)
        for index, _ in self.convention.spans:
            sizes, strides, _ = _layout(self.given[index])
            inputs[index] = torch.ops.aten.as_strided.default(passed[index], sizes, strides, 0)
        return inputs

    def pack(self, passed: Sequence[Any], inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        def in_memory_order(result: torch.Tensor, recorded: torch.Tensor) -> torch.Tensor:
            if (order := nodes.order_of(recorded)) is not None:
                return result.permute(order)
            sizes, strides, _ = _layout(recorded)
            return torch.ops.aten.as_strided.default(spread(result, strides, 0), [extent(sizes, strides, 0)], [1], 0)

        return tuple(map(in_memory_order, results, self.roots))

    def examples(self) -> list[torch.Tensor]:
        made = []
        for value in self.given:
            layout = _layout(value)
            made.append(torch.zeros(extent(*layout), dtype=value.dtype, device=value.device).as_strided(*layout))
        return made


def _why_no_plan(graph: fx.GraphModule, device: torch.device) -> str | None:
    for node in graph.graph.nodes:
        op, definition = nodes.op_of(node), nodes.definition_of(node)
        texts = [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, str)]
        if graphs.uses_generator(node) or (definition is not None and definition.schema.may_refer_to_objects(texts)):
            return f"{node.meta.get('line') or op} uses a generator or an object, which only Python can follow"
    shifted = any(nodes.is_shifted(nodes.value_of(node)) for node in graphs.inputs_of(graph))
    if shifted and any(map(nodes.uses_offsets, graph.graph.nodes)):
        return "it addresses the memory around a tensor that it keeps"
    if odd := [t.device for node in graphs.outputs_of(graph) for t in nodes.tensors_of(node) if t.device != device]:
        return f"it keeps or returns tensors on {odd[0]} as well as on {device}"
    return None


@dataclasses.dataclass
class Pair:
    """One step's forward and backward. `host_ops` have no decomposition, so the plans ask PyTorch to run them."""

    graphs: dict[str, fx.GraphModule]
    device: torch.device
    host_ops: set[Any] = dataclasses.field(default_factory=set)
    # Why the graphs are not plans from end to end, if they are not.
    problem: str | None = None
    # How the graphs after the first make up backward, if there are several.
    chain: BackwardChain | None = None
    # For forward and for backward, if small saved tensors pass between them as one.
    packed: dict[str, PackedArguments] = dataclasses.field(default_factory=dict)
    # Of what the ops' bodies and the kernels read, when the graphs were last traced.
    guards: list[Guard] = dataclasses.field(default_factory=list)

    def cut_backward(self, calling: Calling) -> None:
        outputs = list(map(graphs.base_of, graphs.outputs_of(self.graphs["forward"])))
        returned, saved = set(outputs[: calling.forward_outputs]), outputs[calling.forward_outputs :]
        own = [index for index, node in enumerate(saved, len(calling.kept)) if node not in returned]
        if (found := pieces.cut(self.graphs["backward"], own)) is None:
            return
        if not any(_why_no_plan(piece, self.device) for piece in found[0]):
            self.graphs |= {f"backward{index + 1 if index else ''}": piece for index, piece in enumerate(found[0])}
            self.chain = found[1]

    def pack_saved(self, calling: Calling) -> None:
        forward, backward = (_ConventionEdge(self._prepared(side)) for side in ("forward", "backward"))
        saved = [_layout(nodes.value_of(node))[:2] for node in graphs.outputs_of(self.graphs["forward"])]
        taken = [_layout(value)[:2] for value in backward.given]
        same = [a == b for a, b in zip(saved[calling.forward_outputs :], taken[len(calling.kept) :])]
        self.packed = packing.choose(calling, forward.convention, forward.roots, same)

    def finished(self, finish: Callable[[list[build.Build]], Any], package: PackageWriter, suffix: str = "") -> Any:
        """Traces the graphs, and calls `finish`. An op found to have no decomposition becomes a host step."""
        while True:
            try:
                with build.compiling():
                    builds = [self._traced(side, package, suffix) for side in self.graphs]
                    self.guards = [each.guard for each in builds if each.guard]
                    return finish(builds)
            except Outside as outside:
                named = {node.name: node for node in self._prepared(outside.entry.partition("_")[0]).graph.nodes}
                ops = {nodes.op_of(graphs.producer(named[name])) for name in outside.reasons if name in named}
                if ops <= self.host_ops or not all(map(_can_be_host_op, ops)):
                    raise
                _log.info("PyTorch runs %s as host steps: %s", ", ".join(sorted(map(str, ops))), outside)
                self.host_ops |= ops

    def _prepared(self, side: str) -> fx.GraphModule:
        graph = runner.copy_of(self.graphs[side])
        inplace.apply(graph.graph)
        return graph

    def _traced(self, side: str, package: PackageWriter, suffix: str) -> build.Build:
        edge = _ConventionEdge(graph := self._prepared(side))
        options: dict[str, Any] = {"host_ops": self.host_ops, "weights": package.weights}
        options |= {"name": side + suffix, "packed": self.packed.get(side)}
        return build.Build(graph, edge, edge.examples(), self.device, OPTIONS, **options)

    def conventions(self) -> dict[str, CallingConvention]:
        found = {side: _ConventionEdge(self._prepared(side)).convention for side in self.graphs}
        return found | {side: packing.convention_with(found[side], each) for side, each in self.packed.items()}


def _can_be_host_op(op: Any) -> bool:
    """Not attention: our forward and our backward agree on the random numbers, and PyTorch's would not."""
    return isinstance(op, OpOverload) and not runner.is_attention(op) and "c10d" not in op.namespace


@dataclasses.dataclass
class Planned:
    """`model` is the loaded package of forward and backward, if they are plans from end to end."""

    pair: Pair
    run: BoxedFunction | None
    model: Model | None

    def __call__(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self.run is None:
            raise ExportError("this step was compiled only to be saved; load it with ingot.joint.load")
        return self.run(inputs)


class Plans(Backend):
    def prepare(self, joint: fx.GraphModule) -> fx.GraphModule:
        return rewrites.apply(joint)

    def compile(self, partitioned: Partitioned) -> tuple[BoxedFunction, BoxedFunction | None]:
        sides = partitioned.sides()
        pair = Pair(dict(sides), runner.device_of(partitioned.forward))
        pair.problem = next(filter(None, (_why_no_plan(graph, pair.device) for graph in sides.values())), None)
        if partitioned.backward:
            ops = filter(runner.pairs_with_backward, map(nodes.op_of, partitioned.forward.graph.nodes))
            later = " ".join(str(nodes.op_of(node)) for node in partitioned.backward.graph.nodes)
            pair.host_ops |= {op for op in ops if _can_be_host_op(op) and f"{op.overloadpacket}_backward" in later}
            if not pair.problem:
                pair.cut_backward(partitioned.calling)
            if not (pair.problem or pair.chain):
                pair.pack_saved(partitioned.calling)
        runs: dict[str, BoxedFunction | None] = dict.fromkeys(sides)
        model = None
        if pair.problem:
            options = dataclasses.replace(OPTIONS, for_backward=partitioned.backward is not None)
            runs = {side: runner.Boxed(graph, options) for side, graph in sides.items()}
        elif not _only_traced.get():
            model = pair.finished((package := PackageWriter()).loaded, package)
            self.guards = pair.guards
            entries = [convention.boxed(model.entry(side)) for side, convention in pair.conventions().items()]
            runs = dict(zip(sides, joined(entries, pair.chain)))
        planned = {side: Planned(pair, run, model) for side, run in runs.items()}
        return planned["forward"], planned.get("backward")
