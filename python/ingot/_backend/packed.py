"""Rewrites a finished entry so that many of its inputs, or outputs, pass as one tensor of bytes."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

from ingot._compiler.plan.emit import Json, every_step


@dataclasses.dataclass
class PackedArguments:
    """`parts` has the offset and bytes of each tensor inside, by its old number. `place` is the packed one's number."""

    kind: Literal["input", "output"]
    bytes: int
    parts: dict[int, tuple[int, int]]
    place: int

    def number(self, old: int) -> int:
        """The new number of a tensor, or of the packed one that holds it."""
        if old in self.parts:
            return self.place
        rank = old - sum(part < old for part in self.parts)
        return rank + (rank >= self.place)

    def among(self, items: list[Any], own: Any) -> list[Any]:
        rest = [item for number, item in enumerate(items) if number not in self.parts]
        return [*rest[: self.place], own, *rest[self.place :]]


class _Variant:
    def __init__(self, variant: Json, packed: PackedArguments) -> None:
        self._variant, self._packed = variant, packed
        self._exprs = variant["exprs"] = list(variant["exprs"])
        self._known = {tuple(node): index for index, node in enumerate(self._exprs) if node[0] == "int"}

    def _expr(self, *node: Any) -> int:
        if node not in self._known:
            self._known[node] = len(self._exprs)
            self._exprs.append(node)
        return self._known[node]

    def _range(self, count: int) -> Json:
        return {"item": 1, "sizes": [count], "strides": [self._expr("int", 1)]}

    def _move(self, step: Json, operand: Json, part: tuple[int, int]) -> None:
        """An operand with no region would now stand for all the packed tensors, and order every step that uses it."""
        start, size = (self._expr("int", number) for number in part)
        if "region" not in operand and step["op"] == "launch":
            # A kernel may reach below its pointer.
            step["operands"].append(operand | {"offset": start, "region": self._range(size)})
            operand["region"] = self._range(self._expr("int", 0))
        elif "region" not in operand:
            operand["region"] = self._range(self._expr("sub", size, operand["offset"]))
        operand["offset"] = self._expr("add", start, operand["offset"])

    def pack(self) -> None:
        variant, packed = self._variant, self._packed
        old, buffers = variant["buffers"], [{"kind": packed.kind, "index": packed.place}]
        parts: dict[int, tuple[int, int]] = {}
        numbers = []
        for number, buffer in enumerate(old):
            if buffer["kind"] != packed.kind:
                buffers.append(buffer)
            elif buffer["index"] in packed.parts:
                parts[number] = packed.parts[buffer["index"]]
            else:
                buffers.append(buffer | {"index": packed.number(buffer["index"])})
            numbers.append(0 if number in parts else len(buffers) - 1)
        for step in every_step(variant["steps"]):
            for operand in list(step["operands"]):
                was, operand["buffer"] = operand["buffer"], numbers[operand["buffer"]]
                if was in parts:
                    self._move(step, operand, parts[was])
        own: Json = {"kind": "tensor", "dtype": "uint8", "sizes": [self._expr("int", packed.bytes)]}
        if packed.kind == "input":
            own |= {"strides": [self._expr("int", 1)], "alignment": 16, "host": False}
        field = f"{packed.kind}s"
        variant |= {"buffers": buffers, field: packed.among(variant[field], own)}
        if packed.kind == "output":
            variant["result"] = {"tuple": list(range(len(variant[field])))}


def pack(entry: Json, packed: PackedArguments) -> None:
    """The entry takes positional tensors of fixed sizes, and gives a flat tuple."""
    for variant in entry["variants"]:
        _Variant(variant, packed).pack()
    if packed.kind == "input":
        names = entry["inputs"] = packed.among(entry["inputs"], "parcel")
        parameters = [{"name": name, "kind": "positional", "tree": i, "required": True} for i, name in enumerate(names)]
        entry["signature"] = {"parameters": parameters}
