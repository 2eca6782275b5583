"""Takes a trace's tapes through Inductor, and turns their opaque records into steps."""

from __future__ import annotations

import math
from typing import Any

import torch

from ingot._compiler.capture import tape
from ingot._compiler.capture.trace import Trace
from ingot._compiler.capture.weights import Weight
from ingot._compiler.inductor import driver, ops, passes, scalars, scans
from ingot._compiler.inductor.graph import Kept, Outputs, functional_graph
from ingot._compiler.inductor.lines import Expand, Reader
from ingot._compiler.inductor.passes import fold
from ingot._compiler.plan import collectives, opaque, pairs, steps
from ingot._compiler.plan.program import Prepare, Unsupported
from ingot._compiler.plan.steps import Buffer, Operand
from ingot._compiler.sizes.exprs import expr_of
from ingot._compiler.triton.targets import Target
from ingot._torch.fake import without_gpu


def _whole(weight: Weight) -> Operand:
    return Operand(Buffer("weight", weight.tensor.numel() * weight.tensor.itemsize, weight))


class _Lowering:
    def __init__(self, trace: Trace, optimize: bool) -> None:
        self.trace = trace
        self.optimize = optimize
        self.unsupported = list(trace.recorder.unsupported)
        self.counter = Buffer("temp", 8)
        self.folded: Prepare | None = None

    def of(self, recorded: tape.Tape, inputs: list[Operand]) -> list[steps.Step]:
        stored = {storage.owner.layout.dtype for storage in recorded.inputs} - {torch.complex64}
        self.unsupported += [(f"an input or weight of {dtype}", "") for dtype in stored if dtype.is_complex]
        recorded = pairs.without_unsupported(recorded, self.unsupported)
        fake_mode = self.trace.recorder.fake_mode
        token = ops.TABLE.set([])
        deferred: list[tuple[steps.Step, Any, list[Operand]]] = []

        def expand(record: Any, operands: list[Operand]) -> list[steps.Step]:
            made = self._expand(record, operands)
            if isinstance(record, tape.Branch | tape.Loop):
                deferred.append((made[0], record, operands))
            return made

        try:
            module, tensors = functional_graph(recorded, fake_mode)
            if self.optimize and recorded is self.trace.tape:
                inputs = [*inputs, *self._fold(module)]
                tensors = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
            found = self._fuse(module, tensors, inputs, expand)
        finally:
            ops.TABLE.reset(token)
        # Inductor handles one graph at a time, so bodies wait until the enclosing one is done.
        for step, record, operands in deferred:
            places = dict(zip(record.storages, operands, strict=True))
            for field in steps.bodies(step):
                body = getattr(record, field)
                setattr(step, field, self.of(body, [places[storage.origin] for storage in body.inputs]))
        return collectives.overlap(found) if self.optimize else found

    def _fuse(
        self, module: Any, tensors: list[torch.Tensor], inputs: list[Operand], expand: Expand
    ) -> list[steps.Step]:
        reader = Reader(inputs, expand, self.unsupported, self.counter)
        fake_mode = self.trace.recorder.fake_mode
        driver.fuse(module, tensors, fake_mode, lambda graph: passes.on_graph(graph, self.optimize), reader)
        return reader.steps

    def _fold(self, module: torch.fx.GraphModule) -> list[Operand]:
        """Takes what depends only on weights out of the graph, and gives the inputs that stand in for it."""
        given = zip(module.graph.find_nodes(op="placeholder"), self.trace.tape.inputs, strict=True)
        fixed = {n: s.origin for n, s in given if isinstance(s.origin, Weight) and not (s.written or s.origin.state)}
        with self.trace.recorder.fake_mode:
            folded = fold.split(module.graph, fixed, self.trace.subject.weights.derived, Outputs())
        if folded is None:
            return []

        def expand(record: Any, operands: list[Operand]) -> list[steps.Step]:
            return self._hand_over(operands, "weight", folded.results)

        tensors = [node.meta["val"] for node in folded.graph.find_nodes(op="placeholder")]
        made = self._fuse(torch.fx.GraphModule({}, folded.graph), tensors, list(map(_whole, folded.sources)), expand)
        self.folded = Prepare(folded.sources, folded.results, made)
        return list(map(_whole, folded.results))

    def _expand(self, record: Any, operands: list[Operand]) -> list[steps.Step]:
        if isinstance(record, Kept) or (isinstance(record, Outputs) and self.unsupported):
            return []
        if isinstance(record, Outputs):
            numbers = [index for index, leaf in enumerate(self.trace.results) if isinstance(leaf, torch.Tensor)]
            return self._hand_over(operands, "output", numbers)
        return opaque.steps_of(record, operands)

    def _hand_over(self, operands: list[Operand], kind: str, origins: list[Any]) -> list[steps.Step]:
        """A temporary that is exactly a result becomes the output, or the weight, itself. Any other is copied."""
        copies: list[steps.Step] = []
        for origin, operand in zip(origins, operands, strict=True):
            buffer, region = operand.buffer, operand.region
            assert region is not None
            size = expr_of(math.prod(region.sizes) * region.item)
            if buffer.kind == "temp" and operand.offset == 0 and self.trace.env.equal(buffer.bytes, size):
                buffer.kind, buffer.origin = kind, origin
            else:
                target = Operand(Buffer(kind, size, origin), access="w")
                copies.append(steps.Copy(kind, "", [operand, target], size))
        return copies


def lower(trace: Trace, target: Target, optimize: bool) -> tuple[list[steps.Step], bool, Prepare | None]:
    inputs = [
        Operand(Buffer("weight" if isinstance(s.origin, Weight) else "input", s.owner.layout.bytes, s.origin))
        for s in trace.tape.inputs
    ]
    lowering = _Lowering(trace, optimize)
    try:
        with without_gpu(), driver.for_target(target), scalars.computed_on_host(), scans.within_grid():
            found = lowering.of(trace.tape, inputs)
    except Exception:
        # Past an op that has no form, lowering goes on only to list the others.
        if not lowering.unsupported:
            raise
    if lowering.unsupported:
        raise Unsupported(lowering.unsupported)
    random = any(o.buffer is lowering.counter for block in steps.blocks(found) for step in block for o in step.operands)
    if random:
        found.insert(0, steps.Fill("zero", "", [Operand(lowering.counter, access="w")], lowering.counter.bytes))
    return found, random, lowering.folded
