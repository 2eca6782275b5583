"""Adapter over Triton's specialisation: the kernels behind a lowered module, and what each assumes of its arguments."""

import contextlib
import dataclasses
import json
import threading
from collections.abc import Mapping
from typing import Any

from ingot import _core
from ingot._compiler.triton import targets
from ingot._compiler.triton.call import Constant, KernelCall, Pointer, Request, Scalar, specialize
from ingot._compiler.triton.compiler import UNFIT, Binary, Scratch, accesses, compile_kernel
from ingot._compiler.triton.keys import key_of
from ingot._compiler.triton.targets import Target
from ingot._torch.dispatch import DisableTorchFunction
from ingot._torch.fake import FakeTensor
from ingot._torch.triton import canonicalize_dtype
from ingot.aot_tensor._annotations import FLOATS, range_of
from ingot.aot_tensor._ops import NativeOp, Signature, native_op
from ingot.errors import ExportError, InputError

Hints = Mapping[str, int]
_ANY = range_of("i64")


def _passed(call: KernelCall) -> list[tuple[Any, Any]]:
    """The parameters that are not constexprs, each with its leaf. These are the op's arguments."""
    return [(param, leaf) for param, leaf in zip(call.kernel.params, call.args) if not param.is_constexpr]


def _is_plain(leaf: Any) -> bool:
    if isinstance(leaf, Pointer):
        # Not so for what `triton.reinterpret` gives.
        return leaf.type.removeprefix("*").removeprefix("k") == canonicalize_dtype(leaf.base.dtype)
    return isinstance(leaf, Scalar) or (isinstance(leaf, Constant) and leaf.value is None)


def _device(call: KernelCall) -> tuple[str, Target]:
    for param, leaf in _passed(call):
        if not _is_plain(leaf):
            raise InputError(
                f"kernel {call.name}: expected {param.name} to be a tensor, a number or None, or else a tl.constexpr. "
                "ingot.export takes kernels with tuples, reinterpreted tensors and tensor descriptors"
            )
    # While the examples run, CPU tensors claim to be on a GPU.
    with DisableTorchFunction():
        names = sorted({"fake" if isinstance(p.base, FakeTensor) else str(p.base.device) for p in call.pointers()})
    known = {"cpu": targets.CPU} | targets.attached()
    if len(names) != 1 or names[0] not in known:
        raise InputError(f"kernel {call.name}: expected all its tensors on one of {list(known)}, got them on {names}")
    return names[0], known[names[0]]


def _request(call: KernelCall, hints: Hints, *, exact: bool) -> Request:
    """`exact` is what Triton would compile. The other assumes of integers only what their hints promise."""

    def marked(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Pointer):
            return dataclasses.replace(leaf, align=leaf.align and leaf.base.data_ptr() % 16 == 0)
        if not isinstance(leaf, Scalar):
            return leaf
        hint = hints.get(name)
        align = hint == 16 or (exact and leaf.align and leaf.value % 16 == 0)
        return dataclasses.replace(leaf, align=align, specialize=hint == 1 or (exact and leaf.specialize))

    leaves = tuple(map(marked, call.kernel.arg_names, call.args))
    return specialize(dataclasses.replace(call, args=leaves), aligned=lambda leaf: True)


def _signature(call: KernelCall, access: list[str]) -> Signature:
    written = iter("w" in found for found in access)

    def kind(index: int, leaf: Any) -> str:
        if isinstance(leaf, Pointer):
            return f"Tensor(a{index}!)" if next(written) else "Tensor"
        if isinstance(leaf, Constant):
            return "int?"
        return "float" if leaf.type in FLOATS else "bool" if isinstance(leaf.value, bool) else "int"

    return tuple((param.name, kind(param.num, leaf)) for param, leaf in _passed(call))


def _assumption(param: Any, leaf: Any, request: Request, hint: int | None) -> tuple[str, int, int, int, int]:
    multiple = max(16 if (param.num,) in request.aligned else 1, hint or 1)
    if isinstance(leaf, Pointer):
        return str(leaf.base.dtype).removeprefix("torch."), leaf.base.element_size(), *_ANY, multiple
    if isinstance(leaf, Constant):
        return "", 0, 0, 0, 1
    kind = request.signature[param.name]
    low, high = (1, 1) if kind == "constexpr" or hint == 1 else _ANY if kind in FLOATS else range_of(kind)
    return "", 0, low, min(high, _ANY[1]), multiple


def _load(call: KernelCall, hints: Hints, request: Request, binary: Binary, device: str) -> _core.NativeKernel:
    arguments = _passed(call)
    assumptions = [_assumption(param, leaf, request, hints.get(param.name)) for param, leaf in arguments]
    sources = [(index, 0) for index, (param, _) in enumerate(arguments) if (param.num,) not in request.constants]
    sources += [(-1, a.size if isinstance(a, Scratch) else 0) for a in binary.arguments(request)[len(sources) :]]
    record = json.dumps(binary.fields | {"binary": ""})
    return _core.load_native_kernel(device, record, binary.code, assumptions, sources)


@dataclasses.dataclass
class Family:
    """The kernels for one choice of constexprs and options, each with how much it assumes."""

    op: NativeOp
    kernels: dict[tuple[str, str], tuple[int, _core.NativeKernel]] = dataclasses.field(default_factory=dict)
    form: _core.NativeForm | None = None


class Variants:
    """Thread-safe. `binaries` has the code for `target`, which need not be that of the device in use."""

    def __init__(self, namespace: str, target: Target) -> None:
        self.namespace, self.target = namespace, target
        self.families: dict[tuple[Any, ...], Family] = {}
        self.binaries: dict[str, Binary] = {}
        self._code: dict[int, str] = {}
        self._lock = threading.Lock()

    def form(self, call: KernelCall, hints: Hints, *, extend: bool) -> tuple[NativeOp, _core.NativeForm]:
        """The op, and the kernels of the call's family. Compiles for the call if that is new, or if `extend`."""
        if self._code.setdefault(id(call.kernel), code := key_of(call.kernel)) != code:
            raise ExportError(f"a constant or a helper of kernel {call.name} has changed; lower the model again")
        device, target = _device(call)
        general = _request(call, hints, exact=False)
        op = native_op(self.namespace, call.name, _signature(call, accesses(general, target)))
        constants = [(type(leaf.value), leaf.value) for leaf in call.args if isinstance(leaf, Constant)]
        key = (id(call.kernel), op.slot, *constants, repr(sorted(call.options.items())))
        with self._lock:
            family = self.families.setdefault(key, Family(op))
            if extend or family.form is None:
                for request in (_request(call, hints, exact=True), general):
                    if (device, request.key) not in family.kernels:
                        kernel = _load(call, hints, request, compile_kernel(request, target), device)
                        family.kernels[device, request.key] = _assumed(request), kernel
                        with contextlib.suppress(*UNFIT):
                            self.binaries[request.key] = compile_kernel(request, self.target)
                ordered = sorted(family.kernels.values(), key=lambda item: -item[0])
                family.form = _core.NativeForm(op.slot, [kernel for _, kernel in ordered])
            return op, family.form


def _assumed(request: Request) -> int:
    return len(request.aligned) + 2 * len(request.constants) + list(request.signature.values()).count("i32")
