"""Adapter over Triton's binder: the arguments of `kernel[grid](...)` become a `KernelCall`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITCallable, JITFunction, MockTensor, TensorWrapper

from ingot._compiler.triton.call import Constant, Descriptor, KernelCall, Pointer, Scalar, rebuild
from ingot._torch.triton import canonicalize_dtype


def _fixed(value: Any) -> Any:
    """A compile-time value. Reading a symbolic one makes the tracer record what was assumed."""
    if isinstance(value, tuple):
        return rebuild(value, [_fixed(item) for item in value])
    if isinstance(value, tl.constexpr):
        return _fixed(value.value)
    plain: Any = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}.get(type(value))
    return plain(value) if plain else value


def _leaf(value: Any, param: Any) -> Any:
    specialize = not param.do_not_specialize
    align = specialize and not param.do_not_specialize_on_alignment
    declared = param.annotation_type
    if value is None or isinstance(value, tl.constexpr | JITCallable | str | tl.dtype):
        return Constant(_fixed(value))
    if isinstance(value, tuple):
        return rebuild(value, [_leaf(item, param) for item in value])
    if isinstance(value, torch.Tensor | TensorWrapper | MockTensor):
        inferred = ("*k" if param.is_const else "*") + canonicalize_dtype(value.dtype)
        return Pointer(value.base if isinstance(value, TensorWrapper) else value, declared or inferred, 0, align)
    if isinstance(value, bool | torch.SymBool):
        return Scalar(value, declared or "u1", False, False)
    if isinstance(value, float | torch.SymFloat) or declared.startswith(("fp", "bf")):
        return Scalar(value, declared or "fp32", False, False)
    if isinstance(value, int | torch.SymInt) and not declared.startswith("*"):
        return Scalar(value, declared, specialize, align)
    if hasattr(value, "block_shape"):
        if getattr(value, "mode", "tiled") != "tiled":
            raise TypeError(f"kernel parameter {param.name!r} takes a tiled descriptor, not one of mode {value.mode}")
        layout = f",{value.layout!r}" if hasattr(value, "layout") else ""
        block = list(_fixed(tuple(value.block_shape)))
        kind = f"tensordesc<{canonicalize_dtype(value.base.dtype)}{block}{layout}>"
        flags = value.padding == "nan", getattr(value, "round_f32_to_tf32", False)
        return Descriptor(_leaf(value.base, param), kind, tuple(value.shape), tuple(value.strides), *flags)
    raise TypeError(
        f"kernel parameter {param.name!r} takes a tensor, number, tuple or None, not {type(value).__name__}"
    )


def bind(
    kernel: JITFunction, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], passed: Collection[str] = ()
) -> KernelCall:
    """`passed` names the integer constexprs that become arguments."""
    options = {name: _fixed(value) for name, value in kwargs.items() if name not in kernel.arg_names}
    if options.get("debug", kernel.debug) or triton.knobs.runtime.debug:
        options["debug"] = True
    if kernel.module.startswith("ingot._compiler.kernels."):
        options |= {"debug": True, "sanitize_overflow": False}
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in kernel.arg_names})
    bound.apply_defaults()
    constants = {
        p.name: _fixed(bound.arguments[p.name]) for p in kernel.params if p.is_constexpr and p.name not in passed
    }
    values = {p.name: bound.arguments[p.name] for p in kernel.params} | constants
    # A kernel may name an option, such as num_warps, as a parameter too.
    options |= {
        name: values[name] for name in ("num_warps", "num_stages", "num_ctas") if name in values and name in kwargs
    }
    special = {name: Constant(value) for name, value in constants.items()}
    leaves = tuple(
        special.get(p.name) or (Scalar(values[p.name], "i32") if p.name in passed else _leaf(values[p.name], p))
        for p in kernel.params
    )
    extents = [
        extent.value if isinstance(extent, tl.constexpr) else extent
        for extent in (grid(values) if callable(grid) else grid)
    ]
    extents = [extent.item() if isinstance(extent, torch.Tensor) else extent for extent in extents]
    return KernelCall(kernel, leaves, {k: v for k, v in options.items() if v is not None}, (*extents, 1, 1)[:3])
