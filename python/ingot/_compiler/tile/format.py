"""The tile format of docs/internals/tile-format.md: its instructions, and their encoding."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

VERSION = 1
# The element types in the order of their codes, with their widths in bits.
WIDTHS = {
    "i1": 1,
    "i8": 8,
    "i16": 16,
    "i32": 32,
    "i64": 64,
    "f8e4m3": 8,
    "f8e5m2": 8,
    "f16": 16,
    "bf16": 16,
    "f32": 32,
    "f64": 64,
    "ptr": 64,
}
OPCODES = (
    *("constant", "iota", "program_id", "program_count", "map", "convert", "reshape", "broadcast", "transpose"),
    *("join", "split", "offset", "load", "store", "atomic", "dot", "reduce", "scan", "gather", "histogram"),
    *("assert", "print", "block", "loop", "when", "jump"),
)
ATOMICS = ("exchange", "compare", "add", "min", "max", "umin", "umax", "and", "or", "xor")


class Conversion(enum.IntEnum):
    SIGNED = 0
    UNSIGNED = 1
    TOWARD_ZERO = 2
    BITS = 3


class Type(NamedTuple):
    element: str
    shape: tuple[int, ...] = ()


@dataclass(eq=False)
class Value:
    element: str
    shape: tuple[int, ...] = ()

    @property
    def type(self) -> Type:
        return Type(self.element, self.shape)

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("i")


@dataclass(eq=False)
class Instruction:
    """An immediate that is a string stands for its index, and one that is an instruction for a jump's depth."""

    opcode: str
    source: str = ""
    results: list[Value] = field(default_factory=list)
    operands: Sequence[Value] = ()
    immediates: Sequence[int | str | Instruction] = ()
    parameters: Sequence[Value] = ()
    body: list[Instruction] | None = None


def encode(name: str, kernel: Instruction) -> bytes:
    """Encodes a kernel, given as a block with parameters."""
    return _Encoder().encode(name, kernel)


def _numbers(numbers: Iterable[int]) -> bytes:
    data = bytearray()
    for number in numbers:
        rest = number
        while rest >= 0x80:
            data.append(rest & 0x7F | 0x80)
            rest >>= 7
        data.append(rest)
    return bytes(data)


def _counted(items: Sequence[int]) -> list[int]:
    return [len(items), *items]


class _Encoder:
    def __init__(self) -> None:
        self._strings: dict[str, int] = {}
        self._types: dict[Type, int] = {}
        self._visible: dict[Value, int] = {}
        self._targets: list[Instruction] = []

    def encode(self, name: str, kernel: Instruction) -> bytes:
        self._immediate(name)
        code = self._type_list(kernel.parameters) + self._body(kernel)
        header = [VERSION, len(self._strings)]
        for string in self._strings:
            header += _counted([ord(c) for character in string for c in self._printable(character)])
        header.append(len(self._types))
        for element, shape in self._types:
            header += [list(WIDTHS).index(element), *_counted([size.bit_length() - 1 for size in shape])]
        return b"TILE" + _numbers(header + code)

    @staticmethod
    def _printable(character: str) -> str:
        return character if " " <= character <= "~" else character.encode("unicode_escape").decode()

    def _immediate(self, item: int | str | Instruction) -> int:
        if isinstance(item, str):
            return self._strings.setdefault(item, len(self._strings))
        return len(self._targets) - 1 - self._targets.index(item) if isinstance(item, Instruction) else item

    def _type_list(self, values: Sequence[Value]) -> list[int]:
        return _counted([self._types.setdefault(value.type, len(self._types)) for value in values])

    def _define(self, values: Sequence[Value]) -> None:
        for value in values:
            self._visible[value] = len(self._visible)

    def _body(self, owner: Instruction) -> list[int]:
        outside, targets = len(self._visible), self._targets
        self._targets = targets if owner.opcode == "when" else [*targets, owner]
        self._define(owner.parameters)
        code = [len(owner.body or [])]
        for at in owner.body or []:
            code += [OPCODES.index(at.opcode), self._immediate(at.source), *self._type_list(at.results)]
            code += _counted([len(self._visible) - 1 - self._visible[value] for value in at.operands])
            code += _counted([self._immediate(item) for item in at.immediates])
            if at.body is not None:
                code += self._body(at)
            self._define(at.results)
        while len(self._visible) > outside:
            self._visible.popitem()
        self._targets = targets
        return code
