"""Triton's elementwise ops and combiners as ops of the IR. Each rounds where Triton's does.

Triton's integers have no sign, which its ops have instead. Here they are held as signed ones.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch

from ingot._compiler.lift.terms import Unliftable
from ingot._compiler.lower.activations import quick_exp
from ingot._compiler.lower.scatter import ordered_bits
from ingot._compiler.lower.tensor import SIGNED, Tensor, apply, where
from ingot._compiler.tile import ir
from ingot._compiler.tile.elementwise import INTEGER_PREDICATES

Function = Callable[..., Tensor]
_DTYPES = {
    "i1": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
# Those that MLIR, libdevice and the IR all call by the same name.
_LIBRARY = (
    *("sqrt", "rsqrt", "floor", "ceil", "trunc", "rint", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "erf", "erfc", "pow", "fma"),
)
COMBINERS = {
    **{f"arith.{name}{kind}": name for name in ("add", "mul") for kind in "if"},
    **{f"arith.{name}{kind}": name for name in ("min", "max") for kind in ("si", "imumf")},
    **{f"arith.{name}numf": f"{name}num" for name in ("min", "max")},
}


def dtype_of(value: ir.Value, line: str) -> torch.dtype:
    if value.element not in _DTYPES:
        raise Unliftable(f"it computes with values of type {value.element}", line)
    return _DTYPES[value.element]


def _unsigned(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else x.bitcast(_UNSIGNED[x.dtype.itemsize])


def combined(name: str, a: Tensor, b: Tensor) -> Tensor:
    """`minnum` and `maxnum` pass over a NaN."""
    if not name.endswith("num"):
        return apply(name, a, b)
    return where(a.ne(a), b, where(b.ne(b), a, apply(name.removesuffix("num"), a, b)))


def reduced(name: str, x: Tensor, axis: int) -> Tensor:
    if not name.endswith("num"):
        return x.reduce(name, [axis])
    # Either end of the integers stands for a NaN, and it gets the end that loses.
    signed = SIGNED[x.dtype.itemsize]
    last = torch.iinfo(signed).min if name == "maxnum" else torch.iinfo(signed).max
    keys = where(x.ne(x), last, ordered_bits(x.bitcast(signed)))
    return ordered_bits(keys.reduce(name.removesuffix("num"), [axis])).bitcast(x.dtype)


def _on_floats(function: Function) -> Function:
    return lambda *xs: function(*(x.widened() for x in xs)).to(xs[0].dtype)


def _on_unsigned(name: str) -> Function:
    return lambda a, b: apply(name, _unsigned(a), _unsigned(b)).bitcast(a.dtype)


def _exp(x: Tensor) -> Tensor:
    return quick_exp(x) if x.dtype == torch.float32 and not x.graph.like_cpu else apply("exp", x)


def _named(name: str) -> Function:
    return functools.partial(apply, name)


_ON_BITS = {f"arith.{name}i": _named(name) for name in ("and", "or", "xor")} | {"arith.select": where}
_ON_NUMBERS = {
    **{f"arith.{name}i": _named(name) for name in ("add", "sub", "mul", "shl")},
    **{f"arith.{name}si": _named(name) for name in ("div", "rem", "min", "max", "shr")},
    **{f"arith.{name}ui": _on_unsigned(name) for name in ("div", "rem", "min", "max", "shr")},
    **{f"arith.{name}f": _on_floats(_named(name)) for name in ("add", "sub", "mul", "neg")},
    **{op: _on_floats(functools.partial(combined, name)) for op, name in COMBINERS.items() if op.endswith("mf")},
    **{f"math.{name}": _on_floats(_named(name)) for name in _LIBRARY},
    "math.exp": _on_floats(_exp),
    "arith.divf": _on_floats(_named("quick_div")),
    "tt.precise_divf": _named("div"),
    "tt.precise_sqrt": _named("sqrt"),
    "math.absf": _on_floats(_named("abs")),
    "math.absi": _named("abs"),
}
_CASTS = {f"arith.{name}" for name in ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "fptosi")}
_BITCASTS = ("arith.bitcast", "tt.bitcast")
_OTHERS = ("arith.cmpi", "arith.cmpf", "tt.clampf", "tt.extern_elementwise")
OPS = frozenset((*_ON_BITS, *_ON_NUMBERS, *_CASTS, *_BITCASTS, *_OTHERS))


def _compare(predicate: str, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.bool:
        a, b = (x.to(torch.int8) if predicate.startswith("u") else -x.to(torch.int8) for x in (a, b))
    if predicate.startswith("u"):
        a, b, predicate = _unsigned(a), _unsigned(b), predicate[1:]
    return apply(predicate.replace("g", "l"), b, a) if "g" in predicate else apply(predicate, a, b)


def _cast(op: ir.Op, source: torch.dtype, to: torch.dtype) -> Function | None:
    """None where the IR would round twice, or would give another integer for a float that is out of range."""
    if op.name == "arith.fptosi":
        return operator.methodcaller("to", to) if to.itemsize >= 4 else None
    if source == torch.bool and op.name in ("arith.extsi", "arith.sitofp"):
        return lambda x: (-x.to(torch.int8)).to(to)
    if (source == torch.float64 and to.itemsize < 4) or (to == torch.bfloat16 and source in (torch.int32, torch.int64)):
        return None
    if to == torch.bool:
        return lambda x: (x & 1).ne(0)
    return (lambda x: _unsigned(x).to(to)) if "ui" in op.name else operator.methodcaller("to", to)


def _library(op: ir.Op, dtypes: set[torch.dtype]) -> Function | None:
    symbol = op.string("symbol")
    forms = {torch.float32: ("__nv_{}f", "__ocml_{}_f32"), torch.float64: ("__nv_{}", "__ocml_{}_f64")}
    names = (name for name in _LIBRARY for form in forms.get(next(iter(dtypes)), ()) if form.format(name) == symbol)
    return next(map(_named, names), None) if len(dtypes) == 1 else None


def _function(op: ir.Op, source: torch.dtype, result: torch.dtype) -> Function | None:
    if op.name in _CASTS:
        return _cast(op, source, result)
    if op.name in _BITCASTS:
        return operator.methodcaller("bitcast", result)
    match op.name:
        case "arith.cmpi":
            return functools.partial(_compare, INTEGER_PREDICATES[op.integer("predicate")])
        case "arith.cmpf":
            # Triton's language makes only these: five that are false for a NaN, and one that is true.
            name = {1: "eq", 2: "gt", 3: "ge", 4: "lt", 5: "le", 13: "ne"}.get(op.integer("predicate"))
            return (lambda a, b: _compare(name, a.widened(), b.widened())) if name else None
        case "math.fma" if result.itemsize < 4:
            return None
        case "tt.clampf":
            kind = "" if op.integer("propagateNan") else "num"
            return _on_floats(lambda x, low, high: combined(f"min{kind}", combined(f"max{kind}", x, low), high))
        case "tt.extern_elementwise":
            return _library(op, {result, *(dtype_of(value, op.location) for value in op.operands)})
    return _ON_BITS.get(op.name) or (None if result == torch.bool else _ON_NUMBERS[op.name])


def function_of(op: ir.Op) -> Function:
    """For one of `OPS`, on operands of one shape."""
    source, result = (dtype_of(value, op.location) for value in (op.operands[-1], op.results[0]))
    if (function := _function(op, source, result)) is None:
        name = op.string("symbol") if "symbol" in op.attributes else op.name
        raise Unliftable(f"the IR has nothing that equals {name} of {op.operands[-1].element}", op.location)
    return function
