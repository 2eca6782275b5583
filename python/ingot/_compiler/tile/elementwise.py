"""Translates the ops that work element by element, which are also those that a combiner may hold."""

from __future__ import annotations

from ingot._compiler.tile import ir, libdevice, ptx
from ingot._compiler.tile.builder import Builder, UnsupportedError, type_of
from ingot._compiler.tile.format import Conversion, Value

_FUNCTIONS = {
    **{f"arith.{name}{kind}": name for name in ("add", "sub", "mul") for kind in "if"},
    **{f"arith.{name}i": name for name in ("and", "or", "xor", "shl")},
    **{f"arith.{name}si": name for name in ("div", "rem", "min", "max", "shr")},
    **{f"arith.{name}ui": f"u{name}" for name in ("div", "rem", "min", "max", "shr")},
    **{f"arith.{name}f": name for name in ("div", "rem", "neg", "minimum", "maximum")},
    "arith.minnumf": "min",
    "arith.maxnumf": "max",
    "arith.select": "select",
    **{f"math.{name}": name for name in (*libdevice.FLOAT_FUNCTIONS, "fma")},
    "math.absf": "abs",
    "math.absi": "abs",
    "math.powf": "pow",
    "math.roundeven": "rint",
    "math.ctlz": "clz",
    "math.ctpop": "popcount",
    "tt.mulhiui": "umulhi",
    "tt.precise_divf": "div",
    "tt.precise_sqrt": "sqrt",
}
_CONVERSIONS = {
    **{f"arith.{name}": Conversion.SIGNED for name in ("extsi", "trunci", "extf", "truncf", "sitofp", "fptosi")},
    **{f"arith.{name}": Conversion.UNSIGNED for name in ("extui", "uitofp", "fptoui", "index_castui")},
    **dict.fromkeys(("arith.index_cast", "tt.fp_to_fp"), Conversion.SIGNED),
    **dict.fromkeys(("arith.bitcast", "tt.bitcast", "tt.int_to_ptr", "tt.ptr_to_int"), Conversion.BITS),
}
# MLIR's predicates, in the order of their numbers.
INTEGER_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "ult", "ule", "ugt", "uge")
_FLOAT_PREDICATES = ("false", "eq", "gt", "ge", "lt", "le", "differ", "ordered")


def translate(b: Builder, op: ir.Op, operands: list[Value]) -> Value | None:
    """The result of `op`, or None when it is not an op of this kind. The shape is the operands', not the op's."""
    if op.name in _FUNCTIONS:
        return b.map(_FUNCTIONS[op.name], *operands)
    if op.name in _CONVERSIONS:
        toward_zero = "rounding" in op.attributes and op.integer("rounding") == 0
        conversion = Conversion.TOWARD_ZERO if toward_zero else _CONVERSIONS[op.name]
        return b.convert(operands[0], type_of(op.results[0]).element, conversion)
    match op.name:
        case "arith.constant":
            return _constant(b, op)
        case "ub.poison":
            element, shape = type_of(op.results[0])
            zero = b.bits(0, type_of(op.results[0])._replace(element="i64" if element == "ptr" else element))
            return b.broadcast(b.bitcast(zero, element), shape)
        case "arith.cmpi":
            return _compare(b, INTEGER_PREDICATES[op.integer("predicate")], *operands)
        case "arith.cmpf":
            return _compare_floats(b, op.integer("predicate"), *operands)
        case "tt.clampf":
            low, high = ("maximum", "minimum") if op.integer("propagateNan") else ("max", "min")
            return b.map(high, b.map(low, operands[0], operands[1]), operands[2])
        case "tt.extern_elementwise":
            return libdevice.call(b, op.string("symbol"), operands, type_of(op.results[0]).element)
        case "tt.elementwise_inline_asm":
            return ptx.inline(b, op, operands)
    return None


def _constant(b: Builder, op: ir.Op) -> Value:
    type_ = type_of(op.results[0])
    text = op.attributes["value"].partition(" : ")[0].removeprefix("dense<").removesuffix(">")
    if text.startswith(("[", '"')):
        raise UnsupportedError("with unequal elements")
    if text in ("true", "false"):
        return b.bits(text == "true", type_)
    if text.startswith("0x") or type_.element.startswith("i"):
        return b.bits(int(text, 0), type_)
    return b.number(float(text), type_)


def _compare(b: Builder, predicate: str, x: Value, y: Value) -> Value:
    if "g" in predicate:
        return b.map(predicate.replace("g", "l"), y, x)
    return b.map(predicate, x, y)


def _compare_floats(b: Builder, number: int, x: Value, y: Value) -> Value:
    # The upper eight predicates hold for a NaN, and each is the negation of one of the lower eight.
    opposites = {8: "differ", 9: "le", 10: "lt", 11: "ge", 12: "gt", 13: "eq", 14: "ordered", 15: "false"}
    predicate = opposites.get(number) or _FLOAT_PREDICATES[number]
    if number in opposites and predicate == "eq":
        return b.map("ne", x, y)
    if predicate == "false":
        holds = b.map("lt", x, x)
    elif predicate == "differ":
        holds = b.map("or", b.map("lt", x, y), b.map("lt", y, x))
    elif predicate == "ordered":
        holds = b.map("and", b.map("eq", x, x), b.map("eq", y, y))
    else:
        holds = _compare(b, predicate, x, y)
    return b.map("xor", holds, 1) if number in opposites else holds
