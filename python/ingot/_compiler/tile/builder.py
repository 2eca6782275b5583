"""Appends instructions of the tile format to a kernel."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence

from ingot._compiler.tile import ir
from ingot._compiler.tile.format import WIDTHS, Conversion, Instruction, Type, Value

_COMPARISONS = ("eq", "ne", "lt", "le", "ult", "ule")
_ELEMENTS = {"f8E4M3FN": "f8e4m3", "f8E5M2": "f8e5m2", "index": "i64"}


class UnsupportedError(Exception):
    """An op has no tile form. The message, if any, says what about it is missing."""


def element_of(text: str) -> str:
    """The element type for one of MLIR's."""
    element = "ptr" if text.startswith("!tt.ptr<") and "tensor<" not in text else _ELEMENTS.get(text, text)
    if element not in WIDTHS:
        raise UnsupportedError(f"on {text}")
    return element


def type_of(value: ir.Value) -> Type:
    if any(size & (size - 1) for size in value.shape):
        raise UnsupportedError(f"on {value.type}")
    return Type(element_of(value.element), value.shape)


class Builder:
    """`source` is the line that new instructions are marked with."""

    def __init__(self) -> None:
        self.source = ""
        self._body: list[Instruction] = []

    def emit(
        self, opcode: str, results: Sequence[Type], operands: Sequence[Value], *immediates: int | str | Instruction
    ) -> Instruction:
        self._body.append(Instruction(opcode, self.source, [Value(*type_) for type_ in results], operands, immediates))
        return self._body[-1]

    def value(self, opcode: str, result: Type, operands: Sequence[Value], *immediates: int | str) -> Value:
        return self.emit(opcode, [result], operands, *immediates).results[0]

    @contextlib.contextmanager
    def inside(self, owner: Instruction, parameters: Sequence[Value] = ()) -> Iterator[Instruction]:
        """Fills the body of `owner`, whose parameters are of the same types as those given."""
        owner.parameters = [Value(*value.type) for value in parameters]
        outer, self._body = self._body, []
        owner.body = self._body
        try:
            yield owner
        finally:
            self._body = outer

    def jump(self, target: Instruction, values: Sequence[Value]) -> None:
        self.emit("jump", [], values, target)

    def bits(self, bits: int, type_: Type) -> Value:
        return self.value("constant", type_, [], bits % (1 << WIDTHS[type_.element]))

    def number(self, number: float, type_: Type) -> Value:
        if type_.element.startswith("i"):
            return self.bits(int(number), type_)
        element, code = ("f64", "<d") if type_.element == "f64" else ("f32", "<f")
        bits = int.from_bytes(struct.pack(code, number), "little")
        return self.convert(self.bits(bits, Type(element, type_.shape)), type_.element)

    def map(self, function: str, *operands: Value | float) -> Value:
        """Applies a function. Scalars are broadcast, and a Python number takes the type of the values beside it."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        type_ = Type(values[-1].element, max(value.shape for value in values))
        values = [
            self.broadcast(operand, type_.shape) if isinstance(operand, Value) else self.number(operand, type_)
            for operand in operands
        ]
        return self.value("map", Type("i1", type_.shape) if function in _COMPARISONS else type_, values, function)

    def convert(self, value: Value, element: str, conversion: Conversion = Conversion.SIGNED) -> Value:
        if value.element == element:
            return value
        return self.value("convert", Type(element, value.shape), [value], conversion)

    def bitcast(self, value: Value, element: str) -> Value:
        return self.convert(value, element, Conversion.BITS)

    def reshape(self, value: Value, shape: tuple[int, ...]) -> Value:
        return value if value.shape == shape else self.value("reshape", Type(value.element, shape), [value])

    def broadcast(self, value: Value, shape: tuple[int, ...]) -> Value:
        return value if value.shape == shape else self.value("broadcast", Type(value.element, shape), [value])

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        return self.value("transpose", Type(value.element, tuple(value.shape[axis] for axis in order)), [value], *order)

    def join(self, first: Value, second: Value) -> Value:
        if first.element == "ptr":
            return self.bitcast(self.join(self.bitcast(first, "i64"), self.bitcast(second, "i64")), "ptr")
        return self.value("join", Type(first.element, (*first.shape, 2)), [first, second])
