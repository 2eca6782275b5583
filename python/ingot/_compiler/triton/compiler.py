"""Adapter over Triton's compiler: a request becomes a GPU's code or a tile program, with no GPU present."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import hashlib
import json
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler.compiler import ASTSource, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources, PTXASError

from ingot._compiler import tile
from ingot._compiler.tile import steering
from ingot._compiler.tile.access import pointer_access
from ingot._compiler.triton import abi, amd, checks, fake_device, resources, targets
from ingot._compiler.triton.assembly import Assembly, mended
from ingot._compiler.triton.call import Descriptor, Pointer, Request, Scalar
from ingot._compiler.triton.helpers import Pool
from ingot._compiler.triton.targets import Target
from ingot._torch import toolchain
from ingot._torch.triton import GluonASTSource, ir
from ingot.errors import ExportError

# What rules out one config of a kernel without ruling out the others.
UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

PARAMS = {"u1": "u8", "i1": "i8", "fp16": "f16", "fp32": "f32", "fp64": "f64"}
_HOPPER = 90
# Beside `tile`, the modules whose findings in an IR are cached.
_READERS = ("residency.py", "constexprs.py")
_facts: dict[tuple[str, str], Any] = {}


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """An argument that the driver encodes at launch; `layout` has the fields that the kernel fixed."""

    descriptor: Descriptor
    layout: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Scratch:
    """A pointer to this many bytes of workspace for each program."""

    size: int


Argument = Pointer | Scalar | TensorMap | Scratch | None


@dataclasses.dataclass(frozen=True)
class Binary:
    """`fields` is the kernel's record in a plan, less the ids of its code."""

    fields: dict[str, Any]
    code: bytes
    ptx: bytes | None = None
    tensor_maps: tuple[dict[str, Any], ...] = ()
    trailing: tuple[Scratch | None, ...] = ()
    assembly: Assembly | None = None

    def arguments(self, request: Request) -> list[Argument]:
        """One value for each parameter of the compiled function."""
        return [*_expand(request, self.tensor_maps), *self.trailing]


class Foreign(abc.ABC):
    """A kernel that is not Triton's. It is never wrapped in another, and says by itself what its IR would."""

    noinline, fn = True, None

    def is_gluon(self) -> bool:
        return False

    @abc.abstractmethod
    def compile(self, request: Request, target: Target) -> Binary: ...

    @abc.abstractmethod
    def accesses(self, request: Request) -> list[str]: ...

    @abc.abstractmethod
    def ptx(self, target: Target) -> str: ...


def _expand(request: Request, tensor_maps: tuple[dict[str, Any], ...]) -> list[Argument]:
    layouts = iter(tensor_maps)
    result: list[Argument] = []
    for leaf in request.arguments:
        if not isinstance(leaf, Descriptor):
            result.append(leaf)
            continue
        if tensor_maps:
            result.append(TensorMap(leaf, abi.tensor_map_layout(leaf, next(layouts))))
        else:
            result += [leaf.pointer, *(Scalar(n, "i64") for n in (*leaf.sizes, *leaf.strides))]
            result += abi.descriptor_flags(leaf)
        result += [*(Scalar(n, "i32") for n in leaf.sizes), *(Scalar(n, "i64") for n in leaf.strides)]
    return result


def _key(request: Request, target: Target) -> str:
    return f"{request.key} {target}" if request.code.asks_for_target else request.key


def _source(request: Request, target: Target) -> ASTSource:
    kind = GluonASTSource if request.kernel.is_gluon() else ASTSource
    attributes = {path: [["tt.divisibility", 16]] for path in request.aligned}
    source = kind(request.kernel, request.signature, request.constants, attributes)
    # Under its own key, Triton's disk cache could hold this kernel with other constants or helpers.
    source.hash = lambda: _key(request, target)
    return source


@contextlib.contextmanager
def _compiling_for(target: Target) -> Iterator[None]:
    """A kernel may ask Triton's driver or PyTorch which GPU it is for, in whatever thread it compiles."""
    with fake_device.answers(target), toolchain.selected():
        yield


def _front_end(request: Request, arch: int, target: Target) -> Any:
    """The kernel's IR after inlining. Below sm_90, descriptors have become pointers."""
    gpu = GPUTarget("cuda", arch, 32)
    backend = make_backend(gpu)
    chosen = dict(request.options)
    if arch < _HOPPER:
        chosen |= {"num_ctas": 1, "supported_fp8_dtypes": ("fp8e4b15", "fp8e4nv", "fp8e5")}
    options = backend.parse_options(chosen)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    with _compiling_for(target):
        if target.is_amd:
            module = amd.first_ir(_source(request, target), request, target, context)
        else:
            module = _source(request, target).make_ir(gpu, options, codegen, backend.get_module_map(), context)
    return module if request.kernel.is_gluon() else backend.make_ttir(module, {}, options, arch)


@functools.cache
def _translator_version() -> str:
    here = pathlib.Path(__file__)
    sources = [*sorted(pathlib.Path(tile.__file__).parent.glob("*.py")), here, *map(here.with_name, _READERS)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest() + triton.__version__


def _cached(kind: str, key: str, make: Callable[[], Any]) -> Any:
    """Keeps a JSON result in Triton's own disk cache."""
    cache = get_cache_manager(hashlib.sha256(f"{_translator_version()}{key}".encode()).hexdigest())
    if path := cache.get_file(f"ingot-{kind}.json"):
        return json.loads(pathlib.Path(path).read_text())
    result = make()
    cache.put(json.dumps(result), f"ingot-{kind}.json", binary=False)
    return result


def ir_fact(kind: str, request: Request, target: Target, look: Callable[[Any], Any]) -> Any:
    """What `look` finds in the kernel's IR. It is also kept in memory: every launch of a kernel asks for it again."""
    arch = target.arch if request.kernel.is_gluon() else max(target.arch, _HOPPER)
    if (key := (f"{kind}-{target.name if target.is_amd else arch}", _key(request, target))) not in _facts:
        _facts[key] = _cached(*key, lambda: look(_front_end(request, arch, target)))
    return _facts[key]


def _for_cpu(request: Request, target: Target) -> Binary:
    if request.kernel.is_gluon():
        raise ExportError(f"kernel {request.kernel.__name__} is written in Gluon, which has no CPU form")

    def make() -> tuple[list[str], str]:
        program = tile.translate(_front_end(request, target.arch, target))
        return list(program.params), program.binary.hex()

    params, code = _cached("tile", request.key, make)
    return Binary(
        {"name": request.kernel.__name__, "params": params, "config": request.describe()}, bytes.fromhex(code)
    )


def _param(argument: Argument) -> str:
    if isinstance(argument, Scalar):
        return PARAMS.get(argument.type, argument.type)
    return "tensormap" if isinstance(argument, TensorMap) else "ptr"


class _Handed(Exception):
    """Ends a compilation that a helper has done."""


def _offer(source: Any, pool: Pool, *settings: Any) -> None:
    """Triton asks for the IR only of a kernel that its cache lacks. The first time, a helper may compile it instead."""
    plain = source.make_ir

    def make_ir(*args: Any) -> Any:
        source.make_ir = plain
        described = source.fn, source.signature, source.constants, source.attrs
        if job := pool.job_of(type(source), described, source.hash(), *settings):
            pool.run(job)
            raise _Handed
        return plain(*args)

    source.make_ir = make_ir


def by_triton(request: Request, target: Target, pool: Pool | None = None) -> Any:
    """Triton's compiled kernel, not yet loaded. The CPU device gets that of the GPU which it passes for."""
    toolchain.hashing_triton().join()
    if target.is_amd:
        with _compiling_for(target):
            return amd.compile_fitting(_source(request, target), request, target)[0]
    gpu = GPUTarget("cuda", target.arch, 32)
    known = make_backend(gpu).parse_options({}).__dict__
    if unknown := sorted(set(request.options) - set(known)):
        raise TypeError(f"kernel {request.kernel.__name__} has no parameter or option named {unknown[0]!r}")
    maps: tuple[dict[str, Any], ...] = tuple(
        {} for leaf in request.arguments if isinstance(leaf, Descriptor) and target.arch >= _HOPPER
    )
    # Triton adds two parameters, of which the second is for a profiler.
    source = checks.report_through(_source(request, target), report := len(_expand(request, maps)) + 1)
    if pool and not request.code.asks_for_target:
        _offer(source, pool, report, gpu, request.options, toolchain.assembler(target.arch).version)
    with _compiling_for(target):
        with contextlib.suppress(_Handed):
            return triton.compile(source, target=gpu, options=dict(request.options))
        return triton.compile(source, target=gpu, options=dict(request.options))


def _for_gpu(request: Request, target: Target, pool: Pool | None) -> Binary:
    resources.check_options(request.options, target)
    compiled = by_triton(request, target, pool)
    resources.check(compiled, target)
    assembly, meta = Assembly(compiled, request.options), compiled.metadata
    if (text := mended(assembly.ptx)) != assembly.ptx:
        compiled.asm.update(ptx=text, cubin=assembly.assemble(text))
    tensor_maps = tuple(
        {
            "box": list(m["block_size"]),
            "item": m["elem_size"],
            "swizzle": m["swizzle"],
            "type": TMA_DTYPE_DEVICE_TO_HOST[m["elem_type"]],
        }
        for m in getattr(meta, "tensordesc_meta", None) or ()
    )
    if any(m["fp4_padded"] for m in getattr(meta, "tensordesc_meta", None) or ()):
        raise ExportError(f"kernel {request.kernel.__name__} takes a padded FP4 descriptor, which is not supported")
    trailing = (Scratch(meta.global_scratch_size * meta.num_ctas) if meta.global_scratch_size else None, None)
    fields = {
        "name": meta.name,
        "params": [_param(argument) for argument in (*_expand(request, tensor_maps), *trailing)],
        "threads": 32 * meta.num_warps,
        "shared": meta.shared,
        "cluster": meta.num_ctas,
        "cooperative": bool(meta.launch_cooperative_grid),
        "pdl": bool(meta.launch_pdl),
        "config": request.describe(),
    }
    abi.check(meta, compiled.asm["ptx"], fields["params"])
    fields |= checks.fields(compiled.asm["ptx"], meta.name, fields["params"])
    # From sm_90 on, Triton's PTX names one exact architecture, and would be of no use on a later card.
    ptx = compiled.asm["ptx"] if target.arch < _HOPPER else None
    fields |= toolchain.driver_needs(int(toolchain.assembler(target.arch).version.split(".")[0]), target.arch, ptx)
    editable = assembly if target.arch >= _HOPPER else None
    return Binary(fields, compiled.asm["cubin"], ptx and ptx.encode(), tensor_maps, trailing, editable)


def _for_amd(request: Request, target: Target) -> Binary:
    if found := ir_fact("nvidia-only", request, target, amd.nvidia_only):
        raise ExportError(f"kernel {request.kernel.__name__} uses {found}, which only NVIDIA's GPUs have")
    with _compiling_for(target):
        compiled, built = amd.compile_fitting(_source(request, target), request, target)
    meta = compiled.metadata
    # Triton adds two pointers to scratch memory, which no kernel for this target uses.
    trailing = (None, None)
    fields = {
        "name": meta.name,
        "params": [_param(argument) for argument in (*_expand(request, ()), *trailing)],
        "threads": target.warp_size * meta.num_warps,
        "shared": meta.shared,
        "cooperative": bool(meta.launch_cooperative_grid),
        "config": built.describe(),
    }
    amd.check_parameters(meta.name, compiled.asm["amdgcn"], fields["params"])
    return Binary(fields, compiled.asm["hsaco"], trailing=trailing)


def compile_kernel(request: Request, target: Target, pool: Pool | None = None) -> Binary:
    if isinstance(request.kernel, Foreign):
        return request.kernel.compile(request, target)
    if target.is_amd:
        return _for_amd(request, target)
    return _for_cpu(request, target) if target.is_cpu else _for_gpu(request, target, pool)


def accesses(request: Request, target: Target) -> list[str]:
    """For each pointer or descriptor of the request, in order: "", "r", "w" or "rw"."""
    if isinstance(request.kernel, Foreign):
        return request.kernel.accesses(request)
    found = ir_fact("access", request, target, pointer_access)
    expanded = _expand(request, tuple({} for leaf in request.arguments if isinstance(leaf, Descriptor)))
    return [access for leaf, access in zip(expanded, found, strict=True) if not isinstance(leaf, Scalar)]


def _is_unreadable(request: Request) -> bool:
    return bool(request.kernel.is_gluon() or isinstance(request.kernel, Foreign) or request.code.asks_for_target)


def is_steered(request: Request) -> bool:
    """Whether values in memory decide where the kernel reads and writes, or how long it runs."""
    return _is_unreadable(request) or bool(ir_fact("steered", request, targets.CPU, steering.is_steered))


def scatters(request: Request) -> bool:
    """Whether values in memory decide where the kernel stores."""
    return _is_unreadable(request) or bool(ir_fact("scatters", request, targets.CPU, steering.scatters))


def uses_last_axis(request: Request, target: Target) -> bool:
    """Whether the kernel could tell that its grid's third axis had changed. Raw assembly could."""
    signs = re.compile(r"tt\.get_(program_id|num_programs) z|inline_asm|make_tensor_descriptor")
    return bool(ir_fact("last-axis", request, target, lambda module: bool(signs.search(module.str_nodebug()))))
