"""Adapter over the kernels that Inductor generates: their source becomes an ordinary `KernelCall`."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_heuristics
from torch._inductor.virtualized import V
from triton.runtime.jit import JITFunction

from ingot._compiler.plan.steps import Path, Rivals
from ingot._compiler.sizes.exprs import Expr, blocks_of, expr_of, largest, value_at
from ingot._compiler.triton.call import Constant, KernelCall, Pointer, Scalar
from ingot._torch.patching import in_this_thread
from ingot.errors import ExportError

GRID_Y_LIMIT = 65535
# With these grids any power of two is a valid block, whatever the sizes.
_FREE_GRIDS = ("Grid1D", "Grid2D", "Grid2DWithYZOverflow")
_MOST_RIVALS = 6


@functools.lru_cache(maxsize=512)
def _import(source: str, name: str) -> Any:
    tuner = getattr(PyCodeCache.load(source), name)
    tuner._ingot_origin, tuner.fn._ingot_origin = (source, name, False), (source, name, True)
    return tuner


def origin_of(value: Any) -> tuple[str, str, bool] | None:
    """For a generated autotuner or its kernel, the arguments with which `from_origin` gives it again."""
    generated = isinstance(value, JITFunction | triton_heuristics.CachingAutotuner)
    return vars(value).get("_ingot_origin") if generated else None


def from_origin(source: str, name: str, kernel: bool) -> Any:
    return _import(source, name).fn if kernel else _import(source, name)


def load(name: str, definition: str) -> Any:
    """The uncompiled autotuner. Its name loses the serial number, so that equal kernels are compiled once."""
    stem = re.sub(r"_\d+$", "", name)
    source = definition[definition.index("'''") + 3 : definition.rindex("'''")].replace(name, stem)
    return _import(source, stem)


def computed_arguments() -> dict[Expr, Expr]:
    """The symbol of each expression that the runtime computes for the kernels of the graph that is being lowered."""
    found: dict[Expr, Expr] = vars(V.graph).setdefault("ingot_arguments", {})
    return found


def size(value: Any) -> Expr:
    """The expression in terms of the model's own symbols."""
    # A kernel's argument may come as a `SymbolicCallArg`, whose module is slow to import.
    value = getattr(value, "inner_expr", value)
    if not hasattr(value, "free_symbols"):
        return value
    sizes = V.graph.sizevars
    value = value.xreplace({symbol: expr for expr, symbol in computed_arguments().items()})
    while value.free_symbols & sizes.inv_precomputed_replacements.keys():
        value = value.xreplace(sizes.inv_precomputed_replacements)
    return expr_of(sizes.shape_env.replace(value))


def _combined_grid(
    kind: str, parts: dict[str, Any], counts: dict[str, Expr], blocks: dict[str, Any]
) -> tuple[Expr, ...]:
    """One kernel for a list of tensors, as `torch._foreach_add` gives. A count that is fixed is not an argument."""
    blocks = (parts["default_config"] or {}) | blocks
    numbers = range(parts["num_kernels"])
    sizes = {name: count or counts[name] for name, count in parts.items() if name[1:].startswith("numel_")}
    across = [blocks_of(sizes[f"xnumel_{n}"], 1 if parts[f"no_x_dim_{n}"] else blocks["XBLOCK"]) for n in numbers]
    programs = sum(across) if kind.startswith("Sequential") else largest(*across) * len(across)
    down = blocks_of(largest(1, *(size for name, size in sizes.items() if name[0] == "y")), blocks.get("YBLOCK", 1))
    programs = largest(programs, parts["min_blocks"] or 0)
    # Only PyTorch 2.10 combines kernels of three axes.
    if depths := [size for name, size in sizes.items() if name[0] == "z"]:
        return programs, down, blocks_of(largest(*depths), blocks.get("ZBLOCK", 1))
    layers = blocks_of(down, GRID_Y_LIMIT)
    return programs, blocks_of(down, layers), layers


def _grid(meta: dict[str, Any], counts: dict[str, Expr], blocks: dict[str, Any]) -> tuple[Expr, ...]:
    kind = meta["grid_type"]

    def along(axis: str) -> Expr:
        return blocks_of(counts.get(f"{axis}numel", 1), blocks.get(f"{axis.upper()}BLOCK", 1))

    if kind in ("Grid1D", "Grid2D", "Grid3D"):
        return along("x"), along("y"), along("z")
    if kind == "Grid2DWithYZOverflow":
        layers = blocks_of(along("y"), GRID_Y_LIMIT)
        return along("x"), blocks_of(along("y"), largest(layers, 1)), layers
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


def _configs(tuner: Any, hints: dict[str, int]) -> list[Any]:
    """What Inductor would try for this kernel under `max_autotune`, had it been made for these sizes."""
    kind = tuner.heuristic_type.name.lower()
    meta = tuner.inductor_meta | {"autotune_pointwise": True, "max_autotune_pointwise": True}
    reduction = {} if kind == "pointwise" else {"reduction_hint": meta["reduction_hint"]}
    # The autotuner has replaced the description of the device with its index.
    described = tuner.triton_meta | {"device": tuner.device_props}
    heuristic = functools.partial(getattr(triton_heuristics, kind), triton_meta=described, inductor_meta=meta)
    if "return_configs" in inspect.signature(heuristic).parameters:
        return heuristic(hints, return_configs=True, **reduction)
    # PyTorch 2.10 only hands them on.
    with in_this_thread(triton_heuristics, cached_autotune=lambda size_hints, configs, **rest: configs):
        return heuristic(hints, **reduction)


def _rivals(tuner: Any, own: KernelCall, index: int, point: dict[Any, Any]) -> list[Path]:
    counts = {name: leaf.value for name, leaf in own.named().items() if "numel" in name}
    sizes = {axis: value_at(counts[f"{axis}numel"], point) for axis in tuner.size_hints}
    hints = {axis: 1 << max(size - 1, 0).bit_length() for axis, size in sizes.items()}
    if tuner.heuristic_type.name == "PERSISTENT_REDUCTION":
        # Its block along the reduction is fixed in the source.
        hints |= {axis: hint for axis, hint in tuner.size_hints.items() if axis.startswith("r")}
    configs = [c for c in _configs(tuner, hints) if c.kwargs.keys() == tuner.configs[0].kwargs.keys()]
    found = [c.kwargs | {"num_warps": c.num_warps, "num_stages": c.num_stages} for c in configs[:_MOST_RIVALS]]
    # With many rows, a short reduction is fastest on few warps. Inductor tries that only where it sees a GPU.
    if found and any(axis.startswith("r") for axis in hints):
        found += [found[0] | {"num_warps": warps} for warps in (1, 2, 4) if warps < found[0]["num_warps"]]
    return [(True, own.retiled(config, _grid(tuner.inductor_meta, counts, config))) for config in found]


def rivals(tuner: Any, own: KernelCall) -> Rivals | None:
    free = tuner.inductor_meta["grid_type"] in _FREE_GRIDS and tuner.size_hints
    return functools.partial(_rivals, tuner, own) if free else None
