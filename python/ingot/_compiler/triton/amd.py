"""Adapter over Triton's AMD back end, which builds code objects with no GPU and no ROCm."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime.errors import OutOfResources

from ingot._compiler.triton.call import Request
from ingot._compiler.triton.targets import Target
from ingot.errors import ExportError

_MAX_THREADS = 1024
# A kernel's text is the same for both vendors, so these are dropped: none changes what it computes.
_NVIDIA_OPTIONS = {"enable_reflect_ftz", "launch_pdl", "maxnreg", "num_ctas", "ptx_options", "ptx_version"}
# PTX's kinds of register, as the constraints of inline assembly name them.
_PTX_RESULT = re.compile(r'elementwise_inline_asm.*constraints = "=&?[bchrlqfd][,"]')


def gpu_of(target: Target) -> GPUTarget:
    return GPUTarget("hip", target.name, target.warp_size)


def _options(request: Request, target: Target) -> dict[str, Any]:
    options = {name: value for name, value in request.options.items() if name not in _NVIDIA_OPTIONS}
    known = make_backend(gpu_of(target)).parse_options({}).__dict__
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"kernel {request.kernel.__name__} has no parameter or option named {unknown[0]!r}")
    if "num_warps" in options and not request.kernel.is_gluon():
        options["num_warps"] = min(options["num_warps"], _MAX_THREADS // target.warp_size)
    return options


def first_ir(source: Any, request: Request, target: Target, context: Any) -> Any:
    """The kernel's IR before any pass, with AMD's types and its math library."""
    backend = make_backend(gpu_of(target))
    backend.load_dialects(context)

    def made(chosen: dict[str, Any]) -> Any:
        options = backend.parse_options(chosen)
        codegen = backend.get_codegen_implementation(options)
        return source.make_ir(gpu_of(target), options, codegen, backend.get_module_map(), context)

    module, asked = made(chosen := _options(request, target)), request.options.get("num_warps")
    if asked != chosen.get("num_warps") and made(chosen | {"num_warps": asked}).str_nodebug() != module.str_nodebug():
        # The kernel reads its number of warps, so with fewer it would compute something else.
        raise OutOfResources(request.options["num_warps"] * target.warp_size, _MAX_THREADS, "threads")
    return module


def nvidia_only(module: Any) -> str:
    """What the IR has that AMD's compiler would end the process over, or leave undefined; or an empty string."""
    text = module.str_nodebug()
    if found := re.search(r'symbol = "(__nv_\w+|llvm\.nvvm\.[\w.]+)"', text):
        return f"the function {found[1]}"
    return "inline PTX" if _PTX_RESULT.search(text) else ""


def compile_fitting(source: Any, request: Request, target: Target) -> tuple[Any, Request]:
    """The compiled kernel and what was built. Pipelines that were sized for NVIDIA's shared memory lose stages."""
    options = _options(request, target)
    while True:
        compiled = triton.compile(source, target=gpu_of(target), options=options)
        if compiled.metadata.shared <= target.shared_memory:
            return compiled, dataclasses.replace(request, options=options)
        if compiled.metadata.num_stages <= 1:
            raise OutOfResources(compiled.metadata.shared, target.shared_memory, "shared memory")
        options["num_stages"] = compiled.metadata.num_stages - 1


def check_parameters(name: str, assembly: str, params: list[str]) -> None:
    """Compares a plan's parameters with the metadata at the end of the kernel's assembly."""
    listed = re.findall(
        r"\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", assembly[assembly.rindex(".amdgpu_metadata\n---") :]
    )
    found = [int(size) for size, kind in listed if not kind.startswith("hidden_")]
    expected = [8 if param == "ptr" else int(param.lstrip("iubf")) // 8 for param in params]
    if found != expected:
        raise ExportError(
            f"kernel {name}: expected parameters of {expected} bytes, but Triton {triton.__version__} gave it {found}"
        )
