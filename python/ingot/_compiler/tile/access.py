"""Finds which of its pointer parameters a kernel reads and writes, from its IR."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ingot._compiler.tile import ir

# What each memory op does through the pointers or descriptors among its operands.
ACCESS = {
    **dict.fromkeys(("tt.load", "tt.descriptor_load", "tt.descriptor_gather"), "r"),
    **dict.fromkeys(("ttg.async_copy_global_to_local", "ttng.async_tma_copy_global_to_local"), "r"),
    **dict.fromkeys(("ttng.async_tma_gather", "amdg.buffer_load", "amdg.buffer_load_to_local"), "r"),
    **dict.fromkeys(("tt.store", "tt.descriptor_store", "tt.descriptor_scatter", "amdg.buffer_store"), "w"),
    **dict.fromkeys(("ttng.async_tma_copy_local_to_global", "ttng.async_tma_scatter"), "w"),
    **dict.fromkeys(("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce", "ttng.async_tma_reduce"), "rw"),
}
_STORED_OPERAND = {"tt.store": 1, "tt.atomic_rmw": 1, "tt.atomic_cas": 2}
# Ops that touch no memory, and whose results may hold an address that came from any operand.
_FORWARDING = (
    *("arith.", "math.", "ub.poison", "tt.addptr", "tt.advance", "tt.bitcast", "tt.broadcast", "tt.cat"),
    *("tt.expand_dims", "tt.gather", "tt.join", "tt.make_tensor_descriptor", "tt.make_tensor_ptr", "tt.ptr_to_int"),
    *("tt.reshape", "tt.splat", "tt.split", "tt.trans", "tt.unsplat", "ttg.convert_layout", "gluon.set_auto_layout"),
)
_INERT = (
    *("arith.cmpi", "tt.print", "tt.assert", "llvm.intr.assume", "tt.get_program_id", "tt.get_num_programs"),
    *("tt.make_range", "scf.yield", "scf.condition", "tt.return", "tt.reduce.return", "tt.scan.return"),
    *("tt.func", "ttg.warp_specialize.partitions"),
)
# Among a value's origins, beside parameter numbers: a number from elsewhere, which may be any address at all.
_FOREIGN = -1


def pointer_access(module: Any) -> list[str]:
    """For each parameter of the kernel: "", "r", "w" or "rw". Tensor descriptors count as pointers.

    The answer errs towards more. A pointer that reaches an unknown op, or memory, is "rw", and an access through
    a pointer of unknown origin counts against every pointer parameter.
    """
    parsed = ir.parse(module)
    flow = Flow(parsed)
    origins = flow.origins()
    letters: list[set[str]] = [set() for _ in parsed.parameters]
    for value, access in flow.accesses:
        for origin in origins[value] - {_FOREIGN}:
            letters[origin].update(access)
    return ["".join(sorted(found)) for found in letters]


def _is_pointer(value: ir.Value) -> bool:
    return value.element.startswith(("!tt.ptr", "!tt.tensordesc"))


def _exits(region: list[ir.Block]) -> list[list[ir.Value]]:
    return [block.ops[-1].operands for block in region if not block.ops[-1].successors]


class Flow:
    """A graph of where each value may flow, whatever the order of execution."""

    def __init__(self, module: ir.Module) -> None:
        self.accesses: list[tuple[ir.Value, str]] = []
        self._module = module
        self.edges: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._foreign = [value for value in module.parameters if not _is_pointer(value)]
        self._casts: list[tuple[ir.Value, ir.Value]] = []
        for function in module.functions.values():
            for op in function.walk():
                if not self._control(op):
                    self._data(op)

    def origins(self) -> dict[ir.Value, set[int]]:
        found: dict[ir.Value, set[int]] = defaultdict(set)

        def spread(start: ir.Value, origins: set[int]) -> None:
            pending = [(start, origins)]
            while pending:
                value, arrived = pending.pop()
                # An offset from elsewhere leaves a pointer inside its own tensor.
                if new := arrived - found[value] - ({_FOREIGN} if _is_pointer(value) else set()):
                    found[value] |= new
                    pending += [(target, new) for target in self.edges[value]]

        pointers = {index for index, value in enumerate(self._module.parameters) if _is_pointer(value)}
        for index in pointers:
            spread(self._module.parameters[index], {index})
        for value in self._foreign:
            spread(value, pointers if _is_pointer(value) else {_FOREIGN})
        for number, pointer in self._casts:
            spread(pointer, pointers if _FOREIGN in found[number] else set(found[number]))
        return found

    def _pair(self, sources: list[ir.Value], *targets: list[ir.Value]) -> None:
        for values in targets:
            for source, target in zip(sources, values, strict=True):
                self.edges[source].append(target)

    def _mix(self, sources: list[ir.Value], targets: list[ir.Value]) -> None:
        for source in sources:
            self.edges[source] += targets

    def _control(self, op: ir.Op) -> bool:
        """Adds the edges of an op that passes values to other blocks, and says whether it is one."""
        if op.name in ("cf.br", "cf.cond_br"):
            for block, values in op.branches():
                self._pair(values, block.arguments)
        elif op.name == "tt.call":
            body = self._module.functions[op.string("callee")].regions[0]
            self._pair(op.operands, body[0].arguments)
            for values in _exits(body):
                self._pair(values, op.results)
        elif op.name in ("scf.if", "scf.execute_region"):
            for values in (values for region in op.regions for values in _exits(region)):
                self._pair(values, op.results)
        elif op.name == "scf.for":
            body = op.regions[0]
            self._mix(op.operands[:3], body[0].arguments[:1])
            for values in (op.operands[3:], *_exits(body)):
                self._pair(values, body[0].arguments[1:], op.results)
        elif op.name == "scf.while":
            test, body = op.regions
            for values in (op.operands, *_exits(body)):
                self._pair(values, test[0].arguments)
            self._pair(_exits(test)[0][1:], body[0].arguments, op.results)
        elif op.name in ("tt.reduce", "tt.scan"):
            for values in (op.operands, *_exits(op.regions[0])):
                self._mix(values, op.regions[0][0].arguments + op.results)
        elif op.name == "ttg.warp_specialize":
            for partition in op.regions[1][0].ops[0].regions:
                self._pair(op.operands or op.regions[1][0].ops[0].operands, partition[0].arguments)
            for values in _exits(op.regions[0]):
                self._pair(values, op.results)
        else:
            return op.name in _INERT
        return True

    def _data(self, op: ir.Op) -> None:
        if op.name == "tt.int_to_ptr":
            self._casts.append((op.operands[0], op.results[0]))
            self._mix(op.operands, op.results)
        elif op.name.startswith(_FORWARDING):
            self._mix(op.operands, op.results)
        elif op.name in ACCESS:
            self.accesses += [(value, ACCESS[op.name]) for value in op.operands if _is_pointer(value)]
            if op.name in _STORED_OPERAND:
                self.accesses.append((op.operands[_STORED_OPERAND[op.name]], "rw"))
            self._foreign += op.results
        else:
            self.accesses += [(value, "rw") for value in op.operands]
            self._foreign += op.results
            self._foreign += [value for region in op.regions for block in region for value in block.arguments]
