"""Adapter over Triton's `CompiledKernel`, which a launch and `warmup` return, where Ingot makes the launches."""

from __future__ import annotations

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from triton.compiler.compiler import ASTSource, CompiledKernel

from ingot._compiler.triton import compiler, keys, resources
from ingot._compiler.triton.call import Path, Request, rebuild
from ingot._compiler.triton.targets import Target
from ingot.errors import ExportError

# The options that a real compiled kernel is compiled with again. The rest follow from the target.
_OPTIONS = (
    *("num_ctas", "num_stages", "maxnreg", "enable_fp_fusion", "enable_reflect_ftz", "debug", "sanitize_overflow"),
    *("launch_cooperative_grid", "launch_pdl"),
)
_AMD_FIGURES = ("vgpr_count", "private_segment_fixed_size")


class _NotLoaded:
    """Stands for the driver's handle of a function. `run` takes it, and nothing else can use it."""

    def __index__(self) -> int:
        raise ExportError(
            "a compiled kernel has no driver handle while Ingot makes the launches; launch it as compiled[grid](...)"
        )

    @property
    def _as_parameter_(self) -> int:
        return self.__index__()


def _with_constants(value: Any, path: Path, constants: dict[Path, Any]) -> Any:
    if path in constants:
        return constants[path]
    if isinstance(value, tuple):
        return rebuild(value, [_with_constants(item, (*path, i), constants) for i, item in enumerate(value)])
    return value


def _launch(request: Request, grid: Any, args: tuple[Any, ...]) -> None:
    """As in Triton, the constants and types that were compiled in hold whatever is passed now, and no hook runs."""
    kernel = copy.copy(request.kernel)
    if len(args) != len(kernel.params):
        raise TypeError(
            f"compiled kernel {kernel.__name__}: expected {len(kernel.params)} arguments, constants included, "
            f"got {len(args)}"
        )
    kernel.pre_run_hooks, kernel.params = [], list(map(copy.copy, kernel.params))
    kernel.device_caches = defaultdict(kernel.create_binder)
    for param in kernel.params:
        kind = request.signature.get(param.name)
        # A 32-bit integer is left to follow its value, which may be a size.
        if isinstance(kind, str) and not kind.startswith(("constexpr", "i32", "tensordesc")):
            param.annotation_type = kind
    kernel[tuple(grid)](*_with_constants(args, (), request.constants), **request.options)


def _figures(compiled: Any) -> dict[str, int]:
    """What the driver would say of the kernel once it is loaded."""
    if compiled.metadata.target.backend != "cuda":
        code = compiled.asm["amdgcn"]
        registers, private = (int(re.findall(rf"\.{name}:\s+(\d+)", code)[-1]) for name in _AMD_FIGURES)
        threads = compiled.metadata.num_warps * compiled.metadata.target.warp_size
        return {"n_regs": registers, "n_spills": private // 4, "n_max_threads": threads}
    found = resources.usage(compiled.asm["cubin"], compiled.name, compiled.metadata.target.arch)
    return {"n_regs": found.registers, "n_spills": found.local_bytes // 4, "n_max_threads": found.most_threads}


def _request_of(compiled: Any) -> Request:
    if isinstance(compiled, Compiled):
        return compiled.chosen[0]
    source, meta = compiled.src, compiled.metadata._asdict()
    if not isinstance(source, ASTSource):
        raise ExportError(f"kernel {compiled.name} was compiled from a file of IR, but Ingot needs its Python source")
    options = {name: meta[name] for name in _OPTIONS if meta.get(name) is not None}
    # The metadata counts the warps that specialisation added too.
    options["num_warps"] = int(re.findall(r'"ttg.num-warps" = (\d+)', compiled.asm["ttgir"])[0])
    return Request(source.fn, source.signature, source.constants, (), options, (), keys.examine(source.fn))


def _subscript(compiled: Any, grid: Any) -> Callable[..., None]:
    return lambda *args, stream=None: _launch(_request_of(compiled), grid, args)


def _run(compiled: Any) -> Callable[..., None]:
    # Between the grid and the arguments come the stream, the function, two kinds of metadata and two hooks.
    return lambda *args: _launch(_request_of(compiled), args[:3], args[9:])


def _load(compiled: Any) -> None:
    vars(compiled).update(_figures(compiled))


# With these, a kernel that Triton itself compiled earlier launches through Ingot too.
REROUTED = {"__getitem__": _subscript, "run": property(_run), "_init_handles": _load}


class Compiled(CompiledKernel):
    """Compiles only when it is asked about its code. It launches through whatever takes the thread's launches then."""

    module, function = None, _NotLoaded()
    __getitem__, run = _subscript, property(_run)

    def __init__(self, choose: Callable[[], tuple[Request, Target]]) -> None:
        self._choose = choose

    @functools.cached_property
    def chosen(self) -> tuple[Request, Target]:
        return self._choose()

    @functools.cached_property
    def _real(self) -> Any:
        return compiler.by_triton(*self.chosen)

    def _init_handles(self) -> None:
        if self.chosen[1].is_nvidia:
            resources.check(self._real, self.chosen[1])

    def launch_metadata(self, *args: Any) -> None:
        return None

    def __getattr__(self, name: str) -> Any:
        if name in ("n_regs", "n_spills", "n_max_threads"):
            self.__dict__.update(_figures(self._real))
            return self.__dict__[name]
        if name in ("metadata", "packed_metadata", "metadata_group", "asm", "kernel", "name", "hash", "src"):
            return getattr(self._real, name)
        raise AttributeError(f"a compiled kernel has no attribute {name!r}")
