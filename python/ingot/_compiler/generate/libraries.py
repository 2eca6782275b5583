"""The call of cuBLASLt or cuDNN that does a template's work, or all but the end of its epilogue, where there is one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import sympy

from ingot._compiler import _ir
from ingot._compiler.generate.calls import Placement, Source
from ingot._compiler.plan.steps import Library, Path, Sized
from ingot._compiler.sizes.exprs import Expr, expr_of, largest, symbols_of


def _operands(source: Source) -> list[tuple[Placement, list[Expr]]]:
    """With their shapes; or none at all, unless each is plain memory. No library takes a negative stride."""
    library = source.heavy.library
    places = [*(at for _, _, at in source.heavy.operands), *(library[:3] if library else ())]
    if not library or not all(_ir.is_non_negative(stride) for at in places if at for stride in at[2]):
        return []
    found = [(source.placed(at), list(map(source.sizes.expr, shape))) for _, shape, at in source.heavy.operands]
    plain = [(placement, shape) for placement, shape in found if placement]
    return plain if len(plain) == len(found) else []


def matrix_strides(placement: Placement, rows: Expr, columns: Expr) -> tuple[Expr, Expr, Expr]:
    """An axis of size 1 gets the stride that a dense matrix would have."""
    batch, row, column = placement.strides
    column = column if columns != 1 else rows if row == 1 and rows != 1 else 1
    return batch, row if rows != 1 else columns if column == 1 else 1, column


def matmul(source: Source) -> Library | None:
    if not (operands := _operands(source)) or not source.heavy.library:
        return None
    batch, m, n, k, _ = source.extents
    out, bias, added, alpha, beta, relu, _ = source.heavy.library
    (a, _), (b, _) = operands
    given = {"a": (a, m, k), "b": (b, k, n), "out": (source.placed(out), m, n), "c": (source.placed(added), m, n)}
    matrices: dict[str, Any] = {"c": None}
    for name, (placement, rows, columns) in given.items():
        if placement:
            strides = matrix_strides(placement, rows, columns)
            if 1 not in strides[1:] or 0 in strides[1:]:
                return None
            matrices[name] = {"operand": placement.pointer, "strides": list(map(Sized, strides))}
    vector = source.placed(bias)
    params = {
        **{name: Sized(size) for name, size in (("batch", batch), ("m", m), ("n", n), ("k", k))},
        **matrices,
        "dtype": source.heavy.operands[0][0],
        "tf32": not source.heavy.exact,
        "alpha": alpha,
        "beta": beta,
        "bias": vector and vector.pointer,
        "activation": "relu" if relu else None,
    }
    return Library("cublaslt", "matmul", params)


def _tensor(placement: Placement, sizes: Sequence[Expr], strides: Sequence[Expr]) -> dict[str, Any]:
    """cuDNN checks even the stride of an axis of size 1, so that gets the one of an outermost axis."""
    whole = largest(1, *(size * stride for size, stride in zip(sizes, strides) if size != 1))
    strides = [whole if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)]
    return {"operand": placement.pointer, "sizes": list(map(Sized, sizes)), "strides": list(map(Sized, strides))}


def attention(source: Source, point: dict[sympy.Symbol, Any]) -> list[Path]:
    """Only for the sizes of `point`, since cuDNN compiles a kernel for each shape, which takes half a second."""
    heavy, operands, (_, _, dv, d, _) = source.heavy, _operands(source), source.extents
    dense = all(placement.strides[3] == 1 for placement, _ in operands) and d % 8 == dv % 8 == 0
    if not (
        operands
        and dense
        and all(diagonal == 0 for diagonal in heavy.diagonal)
        and (out := source.placed(heavy.result))
    ):
        return []
    params = {name: _tensor(at, shape, at.strides) for name, (at, shape) in zip("qkv", operands, strict=True)}
    params["out"] = _tensor(out, [*operands[0][1][:3], dv], [out.strides[axis] for axis in (0, 2, 1, 3)])
    numbers = [n.expr for tensor in params.values() for n in (*tensor["sizes"], *tensor["strides"])]
    measured = sympy.And(*(sympy.Eq(symbol, point[symbol]) for symbol in symbols_of(*numbers)))
    more = {"dtype": heavy.operands[0][0], "scale": heavy.scale, "causal": bool(heavy.diagonal)}
    return [(expr_of(measured), Library("cudnn", "attention", params | more))]


def convolution(source: Source) -> Library | None:
    """With the channels anywhere but last, cuDNN would need room to transpose the tensors."""
    heavy, operands = source.heavy, _operands(source)
    dtype = heavy.operands[0][0]
    if (
        not (operands and heavy.library)
        or heavy.transposed
        or dtype == "float64"
        or (dtype == "float32" and heavy.exact)
    ):
        return None
    (x, (batch, *positions, groups, ins)), (w, (_, outs, *taps, _)) = operands
    out, bias = source.placed(heavy.library[0]), source.placed(heavy.library[1])
    assert out is not None
    joined = groups == 1 or (x.strides[-2], w.strides[0], out.strides[0]) == (ins, outs * w.strides[1], outs)
    if not (joined and x.strides[-1] == w.strides[-1] == 1 and len(taps) <= 3):
        return None
    # cuDNN has no convolution along one axis.
    flat, channels = [1] * (len(taps) == 1), groups * outs
    sizes = [*flat, *map(source.sizes.expr, heavy.shape[1:-2])]
    steps = [out.strides[1] * math.prod(sizes[axis:]) for axis in range(len(sizes) + 1)]
    params = {
        "dtype": dtype,
        "stride": [*flat, *heavy.windows[0::3]],
        "padding": [0] * len(flat) + heavy.windows[1::3],
        "dilation": [*flat, *heavy.windows[2::3]],
        "x": _tensor(x, (batch, groups * ins, *flat, *positions), (x.strides[0], 1, *flat, *x.strides[1:-2])),
        "w": _tensor(w, (channels, ins, *flat, *taps), (w.strides[1], 1, *flat, *w.strides[2:-1])),
        "bias": bias and _tensor(bias, (1, channels, *[1] * len(sizes)), (0, 1, *[0] * len(sizes))),
        "out": _tensor(out, (batch, channels, *sizes), (steps[0], 1, *steps[1:])),
    }
    return Library("cudnn", "convolution", params)
