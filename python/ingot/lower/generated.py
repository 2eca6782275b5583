"""Adapter over the kernels that Inductor generates: their source becomes an ordinary `KernelCall`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import SymbolicCallArg
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, Max

from ingot.errors import ExportError
from ingot.launch.call import Constant, KernelCall, Pointer, Scalar
from ingot.sizes.exprs import Expr, expr_of

_GRID_Y_LIMIT = 65535


@functools.lru_cache(maxsize=512)
def _import(source: str, name: str) -> Any:
    return getattr(PyCodeCache.load(source), name)


def load(name: str, definition: str) -> Any:
    """The uncompiled autotuner. Its name loses the serial number, so that equal kernels are compiled once."""
    stem = re.sub(r"_\d+$", "", name)
    source = definition[definition.index("'''") + 3 : definition.rindex("'''")].replace(name, stem)
    return _import(source, stem)


def size(value: Any) -> Expr:
    """The expression in terms of the model's own symbols."""
    value = value.inner_expr if isinstance(value, SymbolicCallArg) else value
    if not hasattr(value, "free_symbols"):
        return value
    sizes = V.graph.sizevars
    while value.free_symbols & sizes.inv_precomputed_replacements.keys():
        value = value.xreplace(sizes.inv_precomputed_replacements)
    return expr_of(sizes.shape_env.replace(value))


def _blocks(count: Expr, block: Expr) -> Expr:
    return expr_of(FloorDiv(count + block - 1, block))


def _combined_grid(
    kind: str, parts: dict[str, Any], counts: dict[str, Expr], blocks: dict[str, Any]
) -> tuple[Expr, ...]:
    """One kernel for a list of tensors, as `torch._foreach_add` gives. A count that is fixed is not an argument."""
    blocks = (parts["default_config"] or {}) | blocks
    numbers = range(parts["num_kernels"])
    sizes = {name: count or counts[name] for name, count in parts.items() if name[1:].startswith("numel_")}
    across = [_blocks(sizes[f"xnumel_{n}"], 1 if parts[f"no_x_dim_{n}"] else blocks["XBLOCK"]) for n in numbers]
    programs = sum(across) if kind.startswith("Sequential") else Max(*across) * len(across)
    down = _blocks(Max(1, *(size for name, size in sizes.items() if name[0] == "y")), blocks.get("YBLOCK", 1))
    layers = _blocks(down, _GRID_Y_LIMIT)
    return expr_of(Max(programs, parts["min_blocks"] or 0)), _blocks(down, layers), layers


def _grid(meta: dict[str, Any], counts: dict[str, Expr], blocks: dict[str, Any]) -> tuple[Expr, ...]:
    kind = meta["grid_type"]

    def along(axis: str) -> Expr:
        return _blocks(counts.get(f"{axis}numel", 1), blocks.get(f"{axis.upper()}BLOCK", 1))

    if kind in ("Grid1D", "Grid2D", "Grid3D"):
        return along("x"), along("y"), along("z")
    if kind == "Grid2DWithYZOverflow":
        layers = _blocks(along("y"), _GRID_Y_LIMIT)
        return along("x"), _blocks(along("y"), Max(layers, 1)), layers
    if kind == "SplitScanGrid":
        return along("r0_"), counts["xnumel"], 1
    if kind in ("SequentialComboKernelGrid", "RoundRobinComboKernelGrid"):
        return _combined_grid(kind, meta["combo_grid_meta"], counts, blocks)
    raise ExportError(f"Inductor made a kernel with a grid of kind {kind}, which Ingot does not know")


def call(tuner: Any, arguments: tuple[Any, ...], pointer: Callable[[str, str], int]) -> KernelCall:
    """`pointer(buffer, access)` gives the index of the operand for one of Inductor's buffers."""
    kernel, meta, chosen = tuner.fn, tuner.triton_meta, tuner.configs[0]
    given = dict(zip((p.name for p in kernel.params if not p.is_constexpr), arguments, strict=True))
    leaves: list[Any] = []
    for name in kernel.arg_names:
        kind = meta["signature"][name]
        if name in chosen.kwargs or name in meta["constants"]:
            leaves.append(Constant(chosen.kwargs.get(name, meta["constants"].get(name))))
        elif kind.startswith("*"):
            leaves.append(Pointer(pointer(given[name], "r" if name.startswith("in_ptr") else "rw"), kind))
        else:
            leaves.append(Scalar(size(given[name]), kind, align=kind.startswith("i")))
    counts = {name: size(value) for name, value in given.items() if "numel" in name}
    options = {
        "num_warps": chosen.num_warps,
        "num_stages": chosen.num_stages,
        # This turns on the checks of indices that come from tensors.
        "debug": True,
        "sanitize_overflow": False,
        "enable_fp_fusion": meta.get("enable_fp_fusion", True),
        "enable_reflect_ftz": not meta.get("disable_ftz", False),
    }
    return KernelCall(kernel, tuple(leaves), options, _grid(tuner.inductor_meta, counts, chosen.kwargs))
