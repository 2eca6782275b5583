"""Inline PTX on floats, with no branch. An approximate instruction is computed to full precision."""

from __future__ import annotations

import re

from ingot._compiler.tile import ir, libdevice
from ingot._compiler.tile.builder import Builder, UnsupportedError, type_of
from ingot._compiler.tile.format import WIDTHS, Type, Value

_INSTRUCTION = re.compile(r"(?:@(!?)(\w+) )?(\w+)((?:\.\w+)*?)\.(b16|b32|b64|f16|bf16|f32|f64)(x2)? ([^{}]+)")
_DECLARATION = re.compile(r"\.reg \.\w+ ([\w, ]+)")
_BITS, _DECIMAL = re.compile(r"0[fFdD]([0-9a-fA-F]{8}|[0-9a-fA-F]{16})"), re.compile(r"-?\d+\.\d*(e[-+]?\d+)?")
# A program is one thread here, and a launch starts after the last has ended, so these have nothing to do.
_ORDERING = re.compile(r"(griddepcontrol\.\w+|bar(rier)?\.sync \d+|(membar|fence)(\.\w+)+) ?;")
_FUNCTIONS = {"ex2": "exp2", "lg2": "log2", **{name: name for name in ("tanh", "sin", "cos", "rsqrt", "abs", "neg")}}
_ARITIES = {
    **dict.fromkeys((*_FUNCTIONS, "rcp", "sqrt", "mov", "cvt"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "setp"), 2),
    "fma": 3,
    "selp": 3,
}
_DIRECTED = {"rz": "rz", "rm": "rd", "rp": "ru"}


def _operand(b: Builder, word: str, registers: dict[str, Value], type_: Type) -> Value | None:
    if bits := _BITS.fullmatch(word):
        return b.bits(int(bits[1], 16), type_) if 4 * len(bits[1]) == WIDTHS[type_.element] else None
    if _DECIMAL.fullmatch(word):
        return b.number(float(word), type_) if "f" in type_.element else None
    found = registers.get(word)
    return b.bitcast(found, type_.element) if found and WIDTHS[found.element] == WIDTHS[type_.element] else None


def _run(b: Builder, statement: str, registers: dict[str, Value], pack: int) -> bool:
    """Whether it could. A register whose predicate is false keeps its value, or has none that counts."""
    if not (parsed := _INSTRUCTION.fullmatch(statement)) or pack != (2 if parsed[6] else 1):
        return False
    negated, guard, name, modifiers, kind, _, words = parsed.groups()
    target, *sources = (word.strip() for word in words.split(","))
    type_ = Type(kind if "f" in kind else f"i{kind[1:]}", max(value.shape for value in registers.values()))
    kinds = [type_, type_, Type("i1", type_.shape) if name == "selp" else type_]
    x = [value for word, its in zip(sources, kinds) if (value := _operand(b, word, registers, its))]
    complete = len(x) == len(sources) == _ARITIES.get(name) and (not guard or guard in registers)
    if not complete or not (value := _compute(b, name, set(modifiers.split(".")[1:]), x)):
        return False
    if guard and target in registers:
        if not (old := _operand(b, target, registers, value.type)):
            return False
        value = b.map("select", registers[guard], *((old, value) if negated else (value, old)))
    registers[target] = value
    return True


def inline(b: Builder, op: ir.Op, operands: list[Value]) -> Value:
    text = " ".join(re.sub(r"//.*", "", op.string("asm_string")).split()).strip("{} ")
    missing = UnsupportedError(f'"{text}"')
    if len(op.results) != 1:
        raise missing
    result = type_of(op.results[0])
    if _ORDERING.fullmatch(text):
        return b.bits(0, result)
    # A constraint may give the result an operand's register.
    if not operands or re.search(r"[\d+]", op.string("constraints")):
        raise missing
    registers = {f"${number}": value for number, value in enumerate(operands, 1)}
    for statement in filter(None, map(str.strip, text.split(";"))):
        if not (_DECLARATION.fullmatch(statement) or _run(b, statement, registers, op.integer("packed_element"))):
            raise missing
    if not (value := _operand(b, "$0", registers, result)):
        raise missing
    return value


def _compared(b: Builder, relation: str, x: Value, y: Value) -> Value | None:
    """Each is false for a NaN."""
    if relation == "ne":
        return b.map("or", b.map("lt", x, y), b.map("lt", y, x))
    if relation in ("gt", "ge"):
        return b.map(f"l{relation[1]}", y, x)
    return b.map(relation, x, y) if relation in ("eq", "lt", "le") else None


def _compute(b: Builder, name: str, modifiers: set[str], x: list[Value]) -> Value | None:
    if name == "mov":
        return None if modifiers else x[0]
    if name == "selp":
        return None if modifiers else b.map("select", x[2], x[0], x[1])
    if x[0].is_integer:
        return None
    if name == "setp":
        return _compared(b, modifiers.pop(), *x) if len(modifiers) == 1 else None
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
