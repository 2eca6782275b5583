"""The call of cuDNN that does what a launch of our attention or convolution kernel does, where there is one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import sympy

from ingot._compiler.plan.steps import Library, Path, Sized
from ingot._compiler.plan.work import head_groups
from ingot._compiler.sizes.exprs import Expr, expr_of, largest, quotient, symbols_of
from ingot._compiler.triton.call import KernelCall, Pointer

_DTYPES = {"*fp16": "float16", "*bf16": "bfloat16", "*fp32": "float32"}


def _tensor(pointer: Pointer, sizes: Sequence[Expr], strides: Sequence[Expr]) -> dict[str, Any]:
    """cuDNN checks even the stride of an axis of size 1, so that gets the one of an outermost axis."""
    whole = largest(1, *(size * stride for size, stride in zip(sizes, strides) if size != 1))
    strides = [whole if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)]
    return {"operand": pointer, "sizes": list(map(Sized, sizes)), "strides": list(map(Sized, strides))}


def attention(call: KernelCall, point: dict[sympy.Symbol, Any]) -> list[Path]:
    """Only for the sizes of `point`, since cuDNN compiles a kernel for each shape, which takes half a second.

    A mask is left to our kernel: where it hides every key, cuDNN gives NaN and PyTorch gives 0.
    """
    v = call.values()
    plain = all(v[name] is None for name in ("mask", "lse", "parts", "seeds")) and v["PACK"] == 1
    dense = all(v[name] == 1 for name in ("q4", "k4", "v4")) and v["D"] % 8 == v["DV"] % 8 == 0
    if not (plain and dense and v["diagonal"] == 0 and isinstance(v["scale"], float) and v["q"].type != "*fp32"):
        return []

    def tensor(name: str, group: Expr, length: Expr, width: int) -> dict[str, Any]:
        strides = [v[f"{name[0]}{axis}"] for axis in (1, 2, 3)]
        return _tensor(v[name], (v["batch"], quotient(v["heads"], group), length, width), (*strides, 1))

    params: dict[str, Any] = {
        "dtype": _DTYPES[v["q"].type],
        "scale": v["scale"],
        "causal": v["CAUSAL"],
        "q": tensor("q", 1, v["q_len"], v["D"]),
        "k": tensor("k", v["k_group"], v["k_len"], v["D"]),
        "v": tensor("v", v["v_group"], v["k_len"], v["DV"]),
        "out": tensor("out", 1, v["q_len"], v["DV"]),
    }
    # Our kernel has a fifth, outer axis, which shows only in its grid.
    of_rank_4 = sympy.Eq(head_groups(call), v["batch"] * v["heads"])
    numbers = [n.expr for name in ("q", "k", "v", "out") for n in (*params[name]["sizes"], *params[name]["strides"])]
    measured = (sympy.Eq(symbol, point[symbol]) for symbol in symbols_of(*numbers))
    return [(expr_of(sympy.And(of_rank_4, *measured)), Library("cudnn", "attention", params))]


def convolution(call: KernelCall) -> list[Path]:
    """With the channels anywhere but last, cuDNN would need room to transpose the tensors."""
    v = call.values()
    if v["TRANSPOSED"] or v["PRECISION"] == "ieee" or not (v["BY_TAP"] and v["xc"] == v["oc"] == 1):
        return []
    flat = (v["depth"], v["KD"], v["PD"]) == (1, 1, 0)

    def spatial(*values: Expr) -> tuple[Expr, ...]:
        return values[1:] if flat else values

    batch, channels = quotient(v["points"], v["volume"]), v["OUTS"] * v["GROUPS"]
    plane = v["out_h"] * v["out_w"]
    taps = spatial(v["KD"], v["KH"], v["KW"])
    params = {
        "dtype": _DTYPES[v["x"].type],
        **{
            name: list(spatial(*(v[letter + axis] for axis in "DHW")))
            for name, letter in (("stride", "S"), ("padding", "P"), ("dilation", "G"))
        },
        "x": _tensor(
            v["x"],
            (batch, v["INS"] * v["GROUPS"], *spatial(v["depth"], v["height"], v["width"])),
            (v["xn"], v["xc"], *spatial(v["xd"], v["xh"], v["xw"])),
        ),
        "w": _tensor(
            v["w"],
            (channels, v["INS"], *taps),
            (v["INS"] * math.prod(taps), 1, *(v["INS"] * math.prod(taps[i + 1 :]) for i in range(len(taps)))),
        ),
        "bias": v["bias"] and _tensor(v["bias"], (1, channels, *[1] * len(taps)), (0, 1, *[0] * len(taps))),
        "out": _tensor(
            v["out"],
            (batch, channels, *spatial(quotient(v["volume"], plane), v["out_h"], v["out_w"])),
            (v["on"], v["oc"], *spatial(plane * v["op"], v["out_w"] * v["op"], v["op"])),
        ),
    }
    return [(True, Library("cudnn", "convolution", params))]
