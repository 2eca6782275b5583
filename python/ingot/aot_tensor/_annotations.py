"""What a marked kernel's annotations promise, and the check of a launch against them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from ingot.aot_tensor._chain import innermost
from ingot.errors import InputError

FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
_INTEGERS = {f"{sign}{bits}": getattr(torch, f"{name}{bits}") for sign, name in (("i", "int"), ("u", "uint"))
             for bits in (8, 16, 32, 64)}  # fmt: skip
_BITS = {"i1": torch.bool, "u1": torch.bool}
_ELEMENTS = FLOATS | _INTEGERS | _BITS | {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


class AnnotationError(InputError, RuntimeError, ValueError):
    """Programs that were written for AOT-Tensor expect a `RuntimeError`."""


def range_of(kind: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    if kind in _BITS:
        return 0, 1
    info = torch.iinfo(_INTEGERS[kind])
    return info.min, info.max


def _check_type(kind: Any) -> None:
    known = [*FLOATS, *_INTEGERS, *_BITS, *(f"*{element}" for element in _ELEMENTS)]
    if kind not in known:
        raise AnnotationError(f"expected an annotation's type to be one of {', '.join(known)}, got {kind!r}")


@dataclasses.dataclass(frozen=True)
class AnnotationHint:
    """A type with a promise. An integer equals 1, or is a multiple of 8 or 16; a pointer is aligned to 16 bytes."""

    dtype: str
    hint: int

    def __post_init__(self) -> None:
        _check_type(self.dtype)
        allowed = (16,) if self.dtype.startswith("*") else (1, 8, 16) if self.dtype in _INTEGERS else ()
        if self.hint not in allowed:
            wanted = f"a hint of {' or '.join(map(str, allowed))}" if allowed else "no hint"
            raise AnnotationError(f"expected {wanted} for the type {self.dtype!r}, got the invalid hint {self.hint!r}")


def _complaint(value: Any, kind: str, hint: int | None) -> tuple[str, Any] | None:
    """What was expected and what came, if the value breaks the annotation. None stands for an absent argument."""
    if value is None:
        return None
    if kind.startswith("*"):
        if not isinstance(value, torch.Tensor) or value.dtype != _ELEMENTS[kind[1:]]:
            return f"a tensor of {_ELEMENTS[kind[1:]]}", getattr(value, "dtype", type(value).__name__)
        if hint and value.data_ptr() % hint != 0:
            return f"aligned to {hint} bytes", f"an address that is {value.data_ptr() % hint} past that"
        return None
    if not isinstance(value, int | torch.SymInt):
        real = kind in FLOATS and isinstance(value, float | torch.SymFloat)
        return None if real else (f"of type {kind}", f"a {type(value).__name__}")
    if kind in FLOATS:
        return None
    low, high = range_of(kind)
    # A package checks by itself that a size fits its parameter.
    if isinstance(value, int) and not low <= value <= high:
        return f"within the range of {kind}", value
    if hint == 1 and value != 1:
        return "equal to 1", value
    return (f"a multiple of {hint}", value) if hint and value % hint != 0 else None


class Annotations:
    """`types` and `hints` are by parameter."""

    def __init__(self, kernel: Any, given: Mapping[str, Any]) -> None:
        function = innermost(kernel)
        self._kernel, self._names = function.__name__, list(function.arg_names)
        self.types: dict[str, str] = {}
        self.hints: dict[str, int] = {}
        for name, annotation in given.items():
            if name not in self._names:
                raise AnnotationError(f"kernel {self._kernel} has no parameter {name!r}, only {', '.join(self._names)}")
            hinted = AnnotationHint(*annotation) if isinstance(annotation, tuple) else annotation
            if isinstance(hinted, AnnotationHint):
                self.types[name], self.hints[name] = hinted.dtype, hinted.hint
            else:
                _check_type(annotation)
                self.types[name] = annotation
        self._defaults = {param.name: param.default for param in function.params if param.has_default}

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        values = self._defaults | dict(zip(self._names, args)) | kwargs
        for name, kind in self.types.items():
            if found := _complaint(values.get(name), kind, self.hints.get(name)):
                raise AnnotationError(
                    f"kernel {self._kernel}: by its annotation, expected {name} to be {found[0]}, got {found[1]}"
                )
