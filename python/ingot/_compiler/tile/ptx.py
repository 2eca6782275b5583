"""Inline PTX of a single instruction. An approximate instruction is computed to full precision."""

from __future__ import annotations

import re

from ingot._compiler.tile import ir, libdevice
from ingot._compiler.tile.builder import Builder, UnsupportedError, type_of
from ingot._compiler.tile.format import WIDTHS, Value

_INSTRUCTION = re.compile(r"(\w+)((?:\.\w+)*?)\.(b16|b32|b64|f16|bf16|f32|f64)(x2)? \$0((?: ?, ?\$\d+)+) ?;")
# A program is one thread here, and a launch starts after the last has ended, so these have nothing to do.
_ORDERING = re.compile(r"(griddepcontrol\.\w+|bar(rier)?\.sync \d+|(membar|fence)(\.\w+)+) ?;")
_FUNCTIONS = {"ex2": "exp2", "lg2": "log2", **{name: name for name in ("tanh", "sin", "cos", "rsqrt", "abs", "neg")}}
_ARITIES = {
    **dict.fromkeys((*_FUNCTIONS, "rcp", "sqrt", "mov", "cvt"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max"), 2),
    "fma": 3,
}
_DIRECTED = {"rz": "rz", "rm": "rd", "rp": "ru"}


def inline(b: Builder, op: ir.Op, operands: list[Value]) -> Value:
    text = " ".join(re.sub(r"//.*", "", op.string("asm_string")).split()).strip("{} ")
    missing = UnsupportedError(f'"{text}"')
    if len(op.results) != 1:
        raise missing
    result = type_of(op.results[0])
    if _ORDERING.fullmatch(text):
        return b.bits(0, result)
    parsed = _INSTRUCTION.fullmatch(text)
    if not parsed or op.integer("packed_element") != (2 if parsed[4] else 1):
        raise missing
    name, modifiers = parsed[1], set(parsed[2].split(".")[1:])
    element = parsed[3] if "f" in parsed[3] else f"i{parsed[3][1:]}"
    numbers = [int(number) - 1 for number in re.findall(r"\d+", parsed[5])]
    if len(numbers) != _ARITIES.get(name) or not all(0 <= number < len(operands) for number in numbers):
        raise missing
    if {WIDTHS[result.element], *(WIDTHS[value.element] for value in operands)} != {WIDTHS[element]}:
        raise missing
    value = _compute(b, name, modifiers, [b.bitcast(operands[number], element) for number in numbers])
    if value is None:
        raise missing
    return b.bitcast(value, result.element)


def _compute(b: Builder, name: str, modifiers: set[str], x: list[Value]) -> Value | None:
    if name == "mov":
        return None if modifiers else x[0]
    if x[0].is_integer:
        return None
    if "ftz" in modifiers:
        value = _compute(b, name, modifiers - {"ftz"}, [_flush(b, operand) for operand in x])
        return value and _flush(b, value)
    if name == "cvt":
        if modifiers != {"rna", "tf32"}:
            return None
        rounded = b.bitcast(b.map("and", b.map("add", b.bitcast(x[0], "i32"), 1 << 12), -1 << 13), "f32")
        return b.map("select", b.map("ne", x[0], x[0]), x[0], rounded)
    if name in ("min", "max"):
        return b.map(f"{name}imum" if modifiers else name, *x) if modifiers <= {"NaN"} else None
    modes = modifiers - {"approx", "full", "rn"}
    if name in _FUNCTIONS:
        return None if modes else b.map(_FUNCTIONS[name], *x)
    if modes and (not modes <= _DIRECTED.keys() or x[0].element not in ("f32", "f64")):
        return None
    return libdevice.arithmetic(b, name, _DIRECTED[modes.pop()] if modes else "rn", x)


def _flush(b: Builder, x: Value) -> Value:
    least_normal = {"f16": 2.0**-14, "f64": 2.0**-1022}.get(x.element, 2.0**-126)
    return b.map("select", b.map("lt", b.map("abs", x), least_normal), b.map("copysign", 0, x), x)
