"""Writes steps as the JSON of the package format."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import sympy

from ingot._compiler.capture.weights import Weight
from ingot._compiler.plan import steps, user_pdl
from ingot._compiler.plan.steps import Buffer, Operand, dtype_name
from ingot._compiler.sizes.env import Condition, SizeEnv
from ingot._compiler.sizes.exprs import Expr, Table, expr_of, symbols_of
from ingot._compiler.sizes.opaque import Opaque
from ingot._compiler.triton import residency
from ingot._compiler.triton.assembly import Assembly
from ingot._compiler.triton.binaries import Binaries, Specialization, specializations
from ingot._compiler.triton.call import KernelCall, Pointer, Scalar
from ingot._compiler.triton.compiler import Argument, Binary, Scratch, TensorMap
from ingot._runtime.world import World
from ingot._torch import pytree
from ingot.errors import ExportError

Json = dict[str, Any]
# The fields in which a written step holds other steps.
NESTED = ("then", "else", "test", "body")


def every_step(block: list[Json]) -> Iterator[Json]:
    for step in block:
        yield step
        for field in NESTED:
            yield from every_step(step.get(field, []))


@dataclasses.dataclass
class Contents:
    """What the plans of a package share: its weights, in the manifest's order, its kernels by id, and files."""

    weights: list[Weight] = dataclasses.field(default_factory=list)
    code: dict[str, bytes] = dataclasses.field(default_factory=dict)
    assemblies: dict[str, Assembly] = dataclasses.field(default_factory=dict)
    data: dict[str, bytes] = dataclasses.field(default_factory=dict)

    def weight(self, weight: Weight) -> int:
        if weight not in self.weights:
            self.weights.append(weight)
        return self.weights.index(weight)

    def keep(self, code: bytes) -> str:
        name = hashlib.sha256(code).hexdigest()[:20]
        self.code[name] = code
        return name


@dataclasses.dataclass
class PlanWriter:
    binaries: Binaries
    contents: Contents
    kernels: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    world: World = dataclasses.field(default_factory=World)

    def kernel(self, binary: Binary, more: Json) -> int:
        """`more` has the fields that depend on the launch."""
        ptx = None if binary.ptx is None else self.contents.keep(binary.ptx)
        record = binary.fields | more | {"binary": (name := self.contents.keep(binary.code)), "ptx": ptx}
        if binary.assembly:
            self.contents.assemblies[name] = binary.assembly
        if record not in self.kernels:
            self.kernels.append(record)
        return self.kernels.index(record)


class StepWriter:
    """Starts compiling when it is made, so that many variants compile at once; `write` then waits."""

    def __init__(self, plan: PlanWriter, env: SizeEnv, found: list[steps.Step], table: Table) -> None:
        self.table = table
        self.buffers: list[dict[str, Any]] = []
        self.read: list[sympy.Symbol] = []
        self._plan = plan
        self._env = env
        self._steps = found
        self._before = {b: a for block in steps.blocks(found) for a, b in itertools.pairwise(block)}
        self._indices: dict[Buffer | Weight, int] = {}
        self._slack: dict[Buffer, int] = {}
        self._specializations: dict[int, list[Specialization]] = {}
        self._names: dict[sympy.Symbol, sympy.Symbol] = {}
        self._pending: list[Condition] = []
        for step in (step for block in steps.blocks(found) for step in block if isinstance(step, steps.Launch)):
            for operand in step.operands:
                self._slack[operand.buffer] = max(self._slack.get(operand.buffer, 0), operand.slack)
            for call in (call for _, call in step.paths if isinstance(call, KernelCall)):
                placed = call.mapped(lambda p, step=step: _placed(p, step))  # type: ignore[misc]
                self._specializations[id(call)] = specializations(
                    placed, env, marks=not plan.binaries.target.is_cpu, generated=step.generated
                )
                for each in self._specializations[id(call)]:
                    plan.binaries.start(each.request)

    def write(self, checks: list[Condition], names: dict[sympy.Symbol, sympy.Symbol]) -> list[dict[str, Any]]:
        """Each of `checks` is asserted as soon as the last value that it needs is read."""
        self._pending, self._names = list(checks), names
        return self._block(self._steps, set(self.table.symbols))

    def write_alone(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        """A whole variant, for steps of fixed sizes that return nothing."""
        written = self.write([], {})
        parts = {"exprs": self.table.nodes, "inputs": inputs, "buffers": self.buffers, "steps": written}
        return parts | {"symbols": [], "guards": [], "outputs": [], "result": {"const": None}}

    def text(self, condition: Expr) -> str:
        named = {
            s: self._names.get(s, sympy.Symbol(f"value{self.read.index(s)}" if s in self.read else s.name))
            for s in symbols_of(condition)
        }
        return _Printer(named).doprint(condition)[:400]

    def _block(self, block: list[steps.Step], known: set[sympy.Symbol]) -> list[dict[str, Any]]:
        written = []
        for step in block:
            operands = list(step.operands)
            fields = self._fields(step, operands, known)
            if fields:
                written.append(
                    {
                        "name": step.name,
                        "source": step.source,
                        "operands": [o.record(self.buffer(o.buffer), self.table) for o in operands],
                    }
                    | fields
                )
            if isinstance(step, steps.Read):
                known.update(step.symbols)
                self.read += step.symbols
                written += self._asserts(known, step)
        return written

    def _asserts(self, known: set[sympy.Symbol], read: steps.Read) -> list[dict[str, Any]]:
        ready = [check for check in self._pending if symbols_of(check.expr) <= known]
        self._pending = [check for check in self._pending if check not in ready]
        return [
            {
                "op": "assert",
                "name": "check",
                "source": check.source or read.source,
                "operands": [],
                "condition": self.table(check.expr),
                "text": f"{self.text(check.expr)} (otherwise, {check.failure})"
                if check.failure
                else f"{self.text(check.expr)}, as at export, for the value read at {read.source}",
            }
            for check in ready
        ]

    def _fields(self, step: steps.Step, operands: list[Operand], known: set[sympy.Symbol]) -> dict[str, Any]:
        table = self.table
        if isinstance(step, steps.Launch):
            alternatives = self._alternatives(step, operands)
            work = {} if step.flops is None else {"flops": table(step.flops)}
            return {"op": "launch", "alternatives": alternatives, **work} if alternatives else {}
        if isinstance(step, steps.Fill):
            return {"op": "fill", "bytes": table(step.bytes), "value": 0}
        if isinstance(step, steps.Copy):
            return {"op": "copy", "bytes": table(step.bytes)}
        if isinstance(step, steps.Read):
            kind = {"op": "read", "dtype": dtype_name(step.dtype)} if operands else {"op": "turn"}
            return kind | {"symbols": list(map(table.symbol, step.symbols))}
        if isinstance(step, steps.Branch):
            then, otherwise = self._block(step.then, set(known)), self._block(step.otherwise, set(known))
            return {"op": "branch", "condition": table(step.condition), "then": then, "else": otherwise}
        if isinstance(step, steps.Loop):
            test = self._block(step.test, inner := set(known))
            return {
                "op": "loop",
                "test": test,
                "condition": table(step.condition),
                "body": self._block(step.body, inner),
            }
        if isinstance(step, steps.Collective):
            index = self._plan.world.index(step.communicator)
            return {"op": "collective", "communicator": index, **self._json(step.fields)}
        assert isinstance(step, steps.Host)
        call = {"function": step.name, "schema": step.schema, "arguments": self._json(step.arguments)}
        return {"op": "host", **call, "results": step.results}

    def _json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._json(item) for item in value]
        return self.table(value.expr) if isinstance(value, steps.Sized) else value

    def buffer(self, buffer: Buffer) -> int:
        key = buffer.origin if buffer.kind == "weight" else buffer
        if key not in self._indices:
            self._indices[key] = len(self.buffers)
            if buffer.kind == "temp":
                self.buffers.append({"kind": "temp", "bytes": self.table(buffer.bytes + self._slack.get(buffer, 0))})
            else:
                index = self._plan.contents.weight(buffer.origin) if buffer.kind == "weight" else buffer.origin
                self.buffers.append({"kind": buffer.kind, "index": index})
        return self._indices[key]

    def _alternatives(self, step: steps.Launch, operands: list[Operand]) -> list[dict[str, Any]]:
        found: list[tuple[Expr, dict[str, Any]]] = []
        for condition, call in step.paths:
            if isinstance(call, steps.Library):
                params = pytree.tree_map_only(Pointer, lambda p: _pointed(_placed(p, step), operands), call.params)
                found.append((condition, {"library": call.library, "call": call.call, "params": self._json(params)}))
            elif call is None:
                found.append((condition, {}))
            else:
                made = [
                    (each.when, self._kernel(step, call, each, operands)) for each in self._specializations[id(call)]
                ]
                found += [(sympy.And(condition, when), fields) for when, fields in made if fields]
        any_kernel = next((fields for _, fields in found if "grid" in fields), None)
        if any_kernel is None:
            return []
        # A path with nothing to launch keeps its place in the order, as some kernel on an empty grid.
        found = [(when, fields or any_kernel | {"grid": [self.table(0)] * 3}) for when, fields in found]
        return [fields if expr_of(when) is True else fields | {"when": self.table(when)} for when, fields in found]

    def _kernel(
        self, step: steps.Launch, call: KernelCall, each: Specialization, operands: list[Operand]
    ) -> dict[str, Any]:
        try:
            binary = self._plan.binaries.start(each.request).result()
        except Exception as error:
            if each.optional:
                return {}
            name = self._plan.binaries.target.name
            raise ExportError(f"{step.source}: kernel {call.name} does not compile for {name}: {error}") from error
        args = [self._argument(argument, call, operands) for argument in binary.arguments(each.request)]
        more = residency.fields(call, each.request, self._plan.binaries.target, lambda n: self._env.bounds(n)[1])
        if binary.fields.get("pdl"):
            more |= user_pdl.fields(call, self._before.get(step))
        return {"kernel": self._plan.kernel(binary, more), "grid": list(map(self.table, call.grid)), "args": args}

    def _argument(self, argument: Argument, call: KernelCall, operands: list[Operand]) -> dict[str, Any] | None:
        if isinstance(argument, Scalar):
            return {"value": self.table(argument.value)}
        if isinstance(argument, Pointer):
            return {"operand": _pointed(argument, operands)}
        if isinstance(argument, Scratch):
            operands.append(Operand(Buffer("temp", argument.size * math.prod(call.grid)), access="rw"))
            return {"operand": len(operands) - 1}
        if isinstance(argument, TensorMap):
            described = argument.descriptor
            sizes, strides = list(map(self.table, described.sizes)), list(map(self.table, described.strides))
            operand = _pointed(described.pointer, operands)
            return argument.layout | {
                "operand": operand,
                "sizes": sizes,
                "strides": strides,
                "nan_fill": described.nan_fill,
            }
        return None


def _placed(pointer: Pointer, step: steps.Step) -> Pointer:
    """The pointer with its offset counted from the start of the buffer, which is what alignment depends on."""
    return dataclasses.replace(pointer, offset=expr_of(step.operands[pointer.base].offset + pointer.offset))


def _pointed(pointer: Pointer, operands: list[Operand]) -> int:
    """An operand at the pointer. One inside another only gives the address: the outer one bounds the access."""
    whole = operands[pointer.base]
    if pointer.offset == whole.offset:
        return int(pointer.base)
    inner = Operand(whole.buffer, pointer.offset, whole.access, whole.region and steps.Region(1, (0,), (1,)))
    if inner not in operands:
        operands.append(inner)
    return operands.index(inner)


class _Printer(sympy.printing.StrPrinter):
    def __init__(self, names: dict[sympy.Symbol, sympy.Symbol]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return str(self._names[symbol].name)

    def _print_Relational(self, relation: Any) -> str:
        truth = isinstance(relation.lhs, Opaque) and relation.lhs.operation.result is bool
        if truth and relation.rel_op in ("==", "!=") and relation.rhs in (0, 1):
            text = self._print(relation.lhs)
            if (relation.rel_op == "==") != (relation.rhs == 1):
                return f"not {text}"
            return text[1:-1] if relation.lhs.operation.symbol else text
        return f"{self._print(relation.lhs)} {relation.rel_op} {self._print(relation.rhs)}"
