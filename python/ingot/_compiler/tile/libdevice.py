"""NVIDIA's libdevice, in terms of the tile format's functions."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial, reduce

from ingot._compiler.tile.builder import Builder, UnsupportedError
from ingot._compiler.tile.format import WIDTHS, Conversion, Value

# Those that C, libdevice and the tile format all call by the same name.
FLOAT_FUNCTIONS = (
    *("sqrt", "rsqrt", "cbrt", "floor", "ceil", "trunc", "round", "rint", "copysign", "nextafter", "remainder"),
    *("exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "logb", "pow", "ldexp", "hypot"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("sinpi", "cospi", "erf", "erfc", "erfcx", "erfinv", "erfcinv", "lgamma", "tgamma"),
    *("j0", "j1", "jn", "y0", "y1", "yn"),
)
_RENAMED = {
    **{name: name for name in (*FLOAT_FUNCTIONS, "fma", "abs", "clz")},
    "fabs": "abs",
    "llabs": "abs",
    "fmod": "rem",
    "nearbyint": "rint",
    "powi": "pow",
    "scalbn": "ldexp",
    "cyl_bessel_i0": "i0",
    "cyl_bessel_i1": "i1",
    "fdivide": "div",
    "frsqrt_rn": "rsqrt",
    "clzll": "clz",
    "popc": "popcount",
    "popcll": "popcount",
    "umulhi": "umulhi",
    "umul64hi": "umulhi",
    "llrint": "rint",
    "llround": "round",
}
_TO_INTEGER = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}


def call(b: Builder, symbol: str, operands: list[Value], result: str) -> Value:
    """Calls `symbol`, whose result has the element type `result`."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if "_as_" in name:
        return b.bitcast(operands[0], result)
    if cast := re.fullmatch(r"(\w+)2(\w+)_(r[nzdu])", name):
        return _cast(b, operands[0], result, cast[1].startswith("u") or cast[2].startswith("u"), cast[3])
    if rounded := re.fullmatch(r"[fd]?(add|sub|mul|div|rcp|sqrt|fma)f?_(r[nzdu])", name):
        return arithmetic(b, rounded[1], rounded[2], operands)
    for base in (name, name.removesuffix("f"), name.removesuffix("d"), name.removesuffix("ll")):
        if base in _RENAMED:
            floats = [value.element for value in operands if not value.is_integer]
            values = [b.convert(value, floats[0]) for value in operands] if floats else operands
            return b.convert(b.map(_RENAMED[base], *values), result)
        if base in _COMPOSED:
            value = _COMPOSED[base](b, *operands)
            return b.convert(value, result, Conversion.UNSIGNED if value.element == "i1" else Conversion.SIGNED)
    raise UnsupportedError(symbol)


def arithmetic(b: Builder, name: str, mode: str, x: list[Value]) -> Value:
    """A basic operation under one of PTX's rounding modes."""
    if name == "rcp":
        return arithmetic(b, "div", mode, [b.number(1, x[0].type), x[0]])
    if mode == "rn":
        return b.map(name, *x)
    if name in ("add", "sub"):
        return b.map(f"fma_{mode}", x[1], 1 if name == "add" else -1, x[0])
    if name == "mul":
        # Adding this zero leaves the sign of a zero product as it is.
        return b.map(f"fma_{mode}", *x, 0.0 if mode == "rd" else -0.0)
    return b.map(f"{name}_{mode}", *x)


def _cast(b: Builder, x: Value, to: str, unsigned: bool, mode: str) -> Value:
    sign = Conversion.UNSIGNED if unsigned else Conversion.SIGNED
    if to.startswith("i"):
        return b.convert(b.map(_TO_INTEGER[mode], x), to, sign)
    nearest = b.convert(x, to, sign)
    if mode == "rn":
        return nearest
    # Converting back shows which way the nearest value erred.
    back, less = b.convert(nearest, x.element, sign), "ult" if unsigned else "lt"
    above, below = b.map(less, x, back), b.map(less, back, x)
    if x.is_integer:
        above = b.map("or", above, b.map("le", 2.0 ** (WIDTHS[x.element] - (not unsigned)), nearest))
    down = b.map("select", above, b.map("nextafter", nearest, -math.inf), nearest)
    up = b.map("select", below, b.map("nextafter", nearest, math.inf), nearest)
    return {"rd": down, "ru": up}.get(mode) or b.map("select", b.map("lt", nearest, 0), up, down)


def _as_integer(b: Builder, x: Value) -> Value:
    return b.bitcast(x, f"i{WIDTHS[x.element]}")


def _is_finite(b: Builder, x: Value) -> Value:
    return b.map("lt", b.map("abs", x), math.inf)


def _norm(b: Builder, *x: Value) -> Value:
    return reduce(partial(b.map, "hypot"), x)


def _inverse_norm(b: Builder, *x: Value) -> Value:
    return b.map("div", 1, _norm(b, *x))


def _in_double(function: Callable[[Builder, Value], Value]) -> Callable[[Builder, Value], Value]:
    return lambda b, x: function(b, b.convert(x, "f64"))


def _signed_high_product(b: Builder, x: Value, y: Value) -> Value:
    high = b.map("umulhi", x, y)
    for sign, other in ((x, y), (y, x)):
        high = b.map("sub", high, b.map("select", b.map("lt", sign, 0), other, 0))
    return high


def _halving_add(b: Builder, x: Value, y: Value, *, shift: str, up: bool) -> Value:
    half = b.map(shift, b.map("xor", x, y), 1)
    return b.map("sub", b.map("or", x, y), half) if up else b.map("add", b.map("and", x, y), half)


def _product24(b: Builder, *x: Value, shift: str) -> Value:
    return b.map("mul", *(b.map(shift, b.map("shl", value, 8), 8) for value in x))


def _distance_sum(b: Builder, x: Value, y: Value, z: Value, *, sign: str) -> Value:
    return b.map("add", b.map("sub", b.map(f"{sign}max", x, y), b.map(f"{sign}min", x, y)), z)


def _first_set(b: Builder, x: Value) -> Value:
    return b.map("sub", WIDTHS[x.element], b.map("clz", b.map("and", x, b.map("sub", 0, x))))


def _reverse_bits(b: Builder, x: Value) -> Value:
    width = WIDTHS[x.element]
    for by in (1 << power for power in range(width.bit_length() - 1)):
        low = ((1 << width) - 1) // ((1 << by) + 1)
        x = b.map("or", b.map("shl", b.map("and", x, low), by), b.map("and", b.map("ushr", x, by), low))
    return x


def _pair(b: Builder, high: Value, low: Value) -> Value:
    return b.map("or", b.map("shl", b.convert(high, "i64"), 32), b.convert(low, "i64", Conversion.UNSIGNED))


def _permute_bytes(b: Builder, x: Value, y: Value, selector: Value) -> Value:
    pair, parts = _pair(b, y, x), []
    for byte in range(4):
        by = b.convert(b.map("shl", b.map("and", b.map("ushr", selector, 4 * byte), 7), 3), "i64")
        parts.append(b.map("shl", b.map("and", b.map("ushr", pair, by), 0xFF), 8 * byte))
    return reduce(partial(b.map, "or"), parts)


_COMPOSED: dict[str, Callable[..., Value]] = {
    "isnan": lambda b, x: b.map("ne", x, x),
    "isinf": lambda b, x: b.map("eq", b.map("abs", x), math.inf),
    **dict.fromkeys(("finite", "isfinite"), _is_finite),
    "signbit": lambda b, x: b.map("lt", _as_integer(b, x), 0),
    "ilogb": lambda b, x: b.map("max", b.map("logb", x), -math.inf),
    "saturate": lambda b, x: b.map("min", b.map("max", x, 0), 1),
    "fdim": lambda b, x, y: b.map("select", b.map("le", x, y), 0, b.map("sub", x, y)),
    "rcbrt": lambda b, x: b.map("div", 1, b.map("cbrt", x)),
    "rcp64h": lambda b, x: b.map("div", 1, x),
    "normcdf": _in_double(lambda b, x: b.map("mul", b.map("erfc", b.map("mul", x, -math.sqrt(0.5))), 0.5)),
    "normcdfinv": _in_double(lambda b, x: b.map("mul", b.map("erfcinv", b.map("mul", x, 2)), -math.sqrt(2))),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), _inverse_norm),
    **dict.fromkeys(("mulhi", "mul64hi"), _signed_high_product),
    **{f"{u}{r}hadd": partial(_halving_add, shift=f"{u}shr", up=bool(r)) for u in ("", "u") for r in ("", "r")},
    **{f"{u}mul24": partial(_product24, shift=f"{u}shr") for u in ("", "u")},
    **{f"{u}sad": partial(_distance_sum, sign=u) for u in ("", "u")},
    "ffs": _first_set,
    "brev": _reverse_bits,
    "byte_perm": _permute_bytes,
    "double2loint": _as_integer,
    "double2hiint": lambda b, x: b.map("shr", _as_integer(b, x), 32),
    "hiloint2double": lambda b, high, low: b.bitcast(_pair(b, high, low), "f64"),
}
