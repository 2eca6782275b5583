"""Translates the ops that rearrange tiles, multiply them, or touch memory."""

from __future__ import annotations

from ingot._compiler.tile import ir
from ingot._compiler.tile.builder import Builder, UnsupportedError, element_of, type_of
from ingot._compiler.tile.format import ATOMICS, WIDTHS, Conversion, Type, Value

# Triton's enumerations, in the order of their numbers.
_ATOMICS = ("", "and", "or", "xor", "add", "add", "max", "min", "umax", "umin", "exchange")
_SCALED_ELEMENTS = ("f8e4m3", "f8e5m2", "e2m3", "e3m2", "e2m1", "bf16", "f16")


def translate(b: Builder, op: ir.Op, x: list[Value]) -> list[Value]:
    """The results of `op`. Raises UnsupportedError when it is not an op of this kind."""
    match op.name:
        case "tt.store":
            mask = x[2] if len(x) > 2 else b.bits(1, Type("i1", x[0].shape))
            b.emit("store", [], [x[0], mask, _to_memory(b, x[1])])
        case "tt.assert":
            b.emit("assert", [], x, op.string("message"))
        case "tt.print":
            _print(b, op, x)
        case "tt.split":
            return [b.value("split", type_of(half), x, side) for side, half in enumerate(op.results)]
        case _ if len(op.results) == 1:
            return [_result(b, op, x, type_of(op.results[0]))]
        case _:
            raise UnsupportedError
    return []


def _result(b: Builder, op: ir.Op, x: list[Value], out: Type) -> Value:
    match op.name:
        case "tt.get_program_id":
            return b.value("program_id", out, [], op.integer("axis"))
        case "tt.get_num_programs":
            return b.value("program_count", out, [], op.integer("axis"))
        case "tt.make_range":
            indices = b.value("iota", out, [])
            return b.map("add", indices, op.integer("start")) if op.integer("start") else indices
        case "tt.splat" | "tt.broadcast":
            return b.broadcast(x[0], out.shape)
        case "tt.reshape" | "tt.expand_dims" | "tt.unsplat":
            return b.reshape(x[0], out.shape)
        case "tt.trans":
            return b.transpose(x[0], op.integers("order"))
        case "tt.join":
            return b.join(*x)
        case "tt.cat":
            rank = len(out.shape)
            return b.reshape(b.transpose(b.join(*x), [rank, *range(rank)]), out.shape)
        case "tt.gather":
            source, indices = _to_memory(b, x[0]), b.convert(x[1], "i32")
            gathered = b.value("gather", Type(source.element, out.shape), [source, indices], op.integer("axis"))
            return _from_memory(b, gathered, out.element)
        case "tt.histogram":
            bins = b.convert(x[0], "i32")
            counts = b.value("histogram", Type("i32", out.shape), [b.map("select", x[1], bins, -1) if x[1:] else bins])
            return b.convert(counts, out.element)
        case "tt.addptr":
            pointee = op.operands[0].element.removeprefix("!tt.ptr<")[:-1].removesuffix(", 1")
            return b.value("offset", out, x, max(WIDTHS[element_of(pointee)] // 8, 1))
        case "tt.load":
            mask = x[1] if x[1:] else b.bits(1, Type("i1", out.shape))
            other = _to_memory(b, x[2]) if x[2:] else b.bits(0, Type(_memory_element(out.element), out.shape))
            volatile = op.attributes.get("isVolatile") == "true"
            return _from_memory(b, b.value("load", other.type, [x[0], mask, other], volatile), out.element)
        case "tt.atomic_rmw" | "tt.atomic_cas":
            return _atomic(b, op, x, out)
        case "tt.dot":
            return _dot(b, *x)
        case "tt.dot_scaled":
            return _dot_scaled(b, op, x)
    raise UnsupportedError


def _memory_element(element: str) -> str:
    return {"ptr": "i64", "i1": "i8"}.get(element, element)


def _to_memory(b: Builder, value: Value) -> Value:
    conversion = Conversion.BITS if value.element == "ptr" else Conversion.UNSIGNED
    return b.convert(value, _memory_element(value.element), conversion)


def _from_memory(b: Builder, value: Value, element: str) -> Value:
    return b.map("ne", value, 0) if element == "i1" else b.bitcast(value, element)


def _atomic(b: Builder, op: ir.Op, x: list[Value], out: Type) -> Value:
    always = b.bits(1, Type("i1", out.shape))
    if op.name == "tt.atomic_cas":
        name, operands = "compare", [x[0], always, x[2], x[1]]
    else:
        name, operands = _ATOMICS[op.integer("atomic_rmw_op")], [x[0], x[2] if x[2:] else always, x[1]]
    if WIDTHS[out.element] < 16 or out.element == "ptr" or not (x[1].is_integer or name in ATOMICS[:3]):
        raise UnsupportedError(f"{name} on {out.element}")
    return b.value("atomic", out, operands, ATOMICS.index(name))


def _dot(b: Builder, left: Value, right: Value, total: Value) -> Value:
    element = "i32" if total.is_integer else "f64" if total.element == "f64" else "f32"
    operands = [b.reshape(b.convert(value, element), (1, *value.shape)[-3:]) for value in (left, right, total)]
    return b.convert(b.reshape(b.value("dot", operands[2].type, operands), total.shape), total.element)


def _dot_scaled(b: Builder, op: ir.Op, x: list[Value]) -> Value:
    rank, scales = len(x[2].shape), iter(x[3:])
    has_left, has_right = op.integers("operandSegmentSizes")[3:]
    swap = [*range(rank - 2), rank - 1, rank - 2]
    left = _dequantise(b, op, "a", x[0], next(scales) if has_left else None)
    right = _dequantise(b, op, "b", b.transpose(x[1], swap), next(scales) if has_right else None)
    return _dot(b, left, b.transpose(right, swap), x[2])


def _dequantise(b: Builder, op: ir.Op, side: str, value: Value, scale: Value | None) -> Value:
    """A microscaled operand as f32. Its last axis is the one that the product sums over."""
    element = _SCALED_ELEMENTS[op.integer(f"{side}_elem_type")]
    if element == "e2m1" and op.attributes.get("lhs_k_pack" if side == "a" else "rhs_k_pack") != "false":
        # Moved to the low exponent bits of an f16, the four bits read as their value over 2^14.
        codes = b.convert(value, "i16")
        codes = b.reshape(b.join(codes, b.map("shr", codes, 4)), (*value.shape[:-1], 2 * value.shape[-1]))
        bits = b.map("or", b.map("shl", b.map("and", codes, 7), 9), b.map("shl", b.map("and", codes, 8), 12))
        value = b.map("mul", b.convert(b.bitcast(bits, "f16"), "f32"), 2.0**14)
    elif element in WIDTHS:
        value = b.convert(b.bitcast(value, element), "f32")
    else:
        raise UnsupportedError(f"on {element}, packed as it is")
    if scale is None:
        return value
    if scale.is_integer:
        power = b.map("ldexp", 1, b.map("sub", b.convert(scale, "f32", Conversion.UNSIGNED), 127))
        scale = b.map("select", b.map("eq", scale, -1), float("nan"), power)
    groups = (*scale.shape, value.shape[-1] // scale.shape[-1])
    spread = b.broadcast(b.reshape(b.convert(scale, "f32"), (*scale.shape, 1)), groups)
    return b.map("mul", value, b.reshape(spread, value.shape))


def _print(b: Builder, op: ir.Op, x: list[Value]) -> None:
    decimal, unsigned, hexadecimal = range(3)
    prefix = op.string("prefix")
    if not x:
        b.emit("print", [], [], prefix, decimal)
    for index, (value, signed) in enumerate(zip(x, op.integers("isSigned"), strict=True)):
        text = f"{prefix}(operand {index}) " if len(x) > 1 else prefix
        if op.attributes["hex"] == "true" or value.element == "ptr":
            b.emit("print", [], [b.bitcast(value, f"i{WIDTHS[value.element]}")], text, hexadecimal)
        else:
            b.emit("print", [], [value], text, decimal if signed else unsigned)
