"""Translates a kernel: inlines its calls, and writes all of its control flow as blocks, loops and jumps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ingot._compiler.tile import elementwise, ir, tensors
from ingot._compiler.tile.builder import Builder, UnsupportedError, type_of
from ingot._compiler.tile.format import Instruction, Value, encode
from ingot._compiler.tile.graph import BlockGraph
from ingot.errors import ExportError

# One thread runs a whole program, so a barrier has nothing to wait for.
_IGNORED = ("gpu.barrier", "ttg.barrier", "ttg.local_barrier", "llvm.intr.assume")

# Ends the current body, given the values that a region returns.
_Exit = Callable[[list[Value]], None]


@dataclass(frozen=True)
class TileProgram:
    binary: bytes
    params: list[str]


def translate(module: Any) -> TileProgram:
    """Translates a Triton module, after the `ttir` stage for sm_80. Raises ExportError listing what has no CPU form."""
    parsed = ir.parse(module)
    translator = _Translator(parsed)
    kernel = translator.kernel()
    if translator.missing:
        listed = "; ".join(f"{what} at {where}" if where else what for what, where in translator.missing.items())
        raise ExportError(f"kernel {parsed.name} uses what the CPU device lacks: {listed}")
    return TileProgram(encode(parsed.name, kernel), [value.element for value in kernel.parameters])


class _Translator:
    def __init__(self, module: ir.Module) -> None:
        self.missing: dict[str, str] = {}
        self._module = module
        self._b = Builder()
        self._values: dict[ir.Value, Value] = {}
        self._labels: dict[ir.Block, Instruction] = {}
        self._calls: list[str] = []

    def kernel(self) -> Instruction:
        b, root = self._b, Instruction("block")
        try:
            types = [type_of(value) for value in self._module.parameters]
            with b.inside(root, [Value("i8" if type_.element == "i1" else type_.element) for type_ in types]):
                pairs = zip(root.parameters, types, strict=True)
                arguments = [value if value.type == type_ else b.map("ne", value, 0) for value, type_ in pairs]
                self._region(self._module.entry.regions[0], arguments, partial(b.jump, root))
        except UnsupportedError as error:
            self._record(self._module.entry, error)
        return root

    def _record(self, op: ir.Op, error: UnsupportedError) -> None:
        self.missing.setdefault(f"{op.name} {error}".strip(), op.location)

    def _get(self, values: Sequence[ir.Value]) -> list[Value]:
        return [self._values[value] for value in values]

    def _straight(self, block: ir.Block, arguments: Sequence[Value], *, flat: bool = False) -> ir.Op:
        """Translates a block up to its last op, and returns that."""
        self._values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops[:-1]:
            self._b.source = op.location
            try:
                results = self._op(op, self._get(op.operands), flat)
            except UnsupportedError as error:
                # Stand-ins let the translation go on, so that one error lists everything.
                self._record(op, error)
                results = [Value("f32", value.shape) for value in op.results]
            self._values.update(zip(op.results, results, strict=True))
        return block.ops[-1]

    def _op(self, op: ir.Op, x: list[Value], flat: bool) -> list[Value]:
        if op.name in _IGNORED:
            return []
        if (value := elementwise.translate(self._b, op, x)) is not None:
            return [value]
        match op.name:
            case "tt.call":
                return self._call(op, x, flat)
            case "scf.execute_region":
                return self._flatten(op.regions[0], []) if flat else self._nested(op, op.regions[0], [])
            case "scf.if" if flat:
                then, otherwise = (self._flatten(region, []) if region else [] for region in op.regions)
                return [self._b.map("select", x[0], *pair) for pair in zip(then, otherwise, strict=True)]
            case _ if flat:
                raise UnsupportedError("inside a combiner or an element-wise map")
            case "scf.if":
                return self._if(op, x[0])
            case "scf.for":
                return self._for(op, x)
            case "scf.while":
                return self._while(op, x)
            case "tt.reduce" | "tt.scan":
                return self._combine(op, x)
            case "tt.map_elementwise":
                if op.integer("pack") != 1:
                    raise UnsupportedError("with packed elements")
                return [self._b.broadcast(value, x[0].shape) for value in self._flatten(op.regions[0], x)]
        return tensors.translate(self._b, op, x)

    def _block_for(self, results: Sequence[ir.Value]) -> Instruction:
        return self._b.emit("block", [type_of(value) for value in results], [])

    def _nested(self, op: ir.Op, region: list[ir.Block], arguments: list[Value]) -> list[Value]:
        with self._b.inside(self._block_for(op.results)) as block:
            self._region(region, arguments, partial(self._b.jump, block))
        return block.results

    def _call(self, op: ir.Op, x: list[Value], flat: bool) -> list[Value]:
        name = op.string("callee")
        if name in self._calls:
            raise UnsupportedError("that is recursive")
        self._calls.append(name)
        try:
            body = self._module.functions[name].regions[0]
            return self._flatten(body, x) if flat else self._nested(op, body, x)
        finally:
            self._calls.pop()

    def _if(self, op: ir.Op, condition: Value) -> list[Value]:
        b, (then, otherwise) = self._b, op.regions
        with b.inside(self._block_for(op.results)) as block:
            with b.inside(b.emit("when", [], [condition])):
                self._region(then, [], partial(b.jump, block))
            if otherwise:
                self._region(otherwise, [], partial(b.jump, block))
            else:
                b.jump(block, [])
        return block.results

    def _for(self, op: ir.Op, x: list[Value]) -> list[Value]:
        b, (end, step), initial = self._b, x[1:3], [x[0], *x[3:]]
        with b.inside(self._block_for(op.results)) as block, b.inside(b.emit("loop", [], initial), initial) as loop:
            index, *current = loop.parameters
            with b.inside(b.emit("when", [], [b.map("ule" if "unsignedCmp" in op.attributes else "le", end, index)])):
                b.jump(block, current)
            self._region(op.regions[0], loop.parameters, lambda out: b.jump(loop, [b.map("add", index, step), *out]))
        return block.results

    def _while(self, op: ir.Op, x: list[Value]) -> list[Value]:
        b, (test, body) = self._b, op.regions
        with b.inside(self._block_for(op.results)) as block, b.inside(b.emit("loop", [], x), x) as loop:
            condition, *values = self._get(self._straight(test[0], loop.parameters).operands)
            with b.inside(b.emit("when", [], [b.map("xor", condition, 1)])):
                b.jump(block, values)
            self._region(body, values, partial(b.jump, loop))
        return block.results

    def _combine(self, op: ir.Op, x: list[Value]) -> list[Value]:
        if any(value.element == "ptr" for value in x):
            raise UnsupportedError("on pointers")
        direction = [op.attributes["reverse"] == "true"] if op.name == "tt.scan" else []
        made = self._b.emit(op.name[3:], [type_of(value) for value in op.results], x, op.integer("axis"), *direction)
        with self._b.inside(made, [Value(value.element) for value in x + x]):
            self._b.jump(made, self._flatten(op.regions[0], made.parameters))
        return made.results

    def _region(self, region: list[ir.Block], arguments: Sequence[Value], leave: _Exit) -> None:
        graph, b = BlockGraph(region), self._b

        def visit(block: ir.Block, values: Sequence[Value]) -> None:
            branch(self._straight(block, values), graph.joins(block))

        def branch(last: ir.Op, joins: list[ir.Block]) -> None:
            if joins:
                # Where paths meet comes after a block, so that each of them gets there by leaving it.
                with b.inside(self._block_for(joins[-1].arguments)) as label:
                    self._labels[joins[-1]] = label
                    branch(last, joins[:-1])
                visit(joins[-1], label.results)
            elif last.name == "cf.cond_br":
                then, otherwise = last.branches()
                with b.inside(b.emit("when", [], self._get(last.operands[:1]))):
                    go(*then)
                go(*otherwise)
            elif last.name == "cf.br":
                go(*last.branches()[0])
            elif last.successors:
                raise UnsupportedError(f"with {last.name}")
            else:
                leave(self._get(last.operands))

        def go(block: ir.Block, values: list[ir.Value]) -> None:
            if len(graph.predecessors[block]) == 1:
                visit(block, self._get(values))
            else:
                b.jump(self._labels[block], self._get(values))

        visit(region[0], arguments)

    def _flatten(self, region: list[ir.Block], arguments: Sequence[Value]) -> list[Value]:
        """Computes every path through a region of arithmetic, and selects each element's own. Arithmetic can't fail."""
        b = self._b
        if len(region) == 1:
            return self._get(self._straight(region[0], arguments, flat=True).operands)
        # For each block, and for None as the exit: when it is reached, and with what.
        arrivals: dict[ir.Block | None, tuple[Value, Sequence[Value]]] = {
            region[0]: (b.bits(1, Value("i1").type), arguments)
        }

        def arrive(block: ir.Block | None, taken: Value, values: list[Value]) -> None:
            if block in arrivals:
                before, earlier = arrivals[block]
                values = [b.map("select", taken, *pair) for pair in zip(values, earlier, strict=True)]
                taken = b.map("or", taken, before)
            arrivals[block] = taken, values

        for block in BlockGraph(region).order:
            reached, values = arrivals[block]
            last = self._straight(block, values, flat=True)
            paths = [reached]
            if last.name == "cf.cond_br":
                condition = self._values[last.operands[0]]
                paths = [b.map("and", reached, condition), b.map("and", reached, b.map("xor", condition, 1))]
            if not last.successors:
                arrive(None, reached, self._get(last.operands))
            for taken, (target, passed) in zip(paths, last.branches()):
                arrive(target, taken, self._get(passed))
        return list(arrivals[None][1])
