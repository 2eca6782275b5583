"""Asks the compiler for a kernel's parameter types, so that typedefs, macros and templates all come out right.

The source gains an empty kernel template. Its argument lists a code for each type, which its mangled name then spells.
"""

from __future__ import annotations

import dataclasses
import re

import torch

from ingot.errors import ExportError

_POINTER, _CONSTANT = 1, 2
# By code. The first is for every other type.
_TYPES: tuple[tuple[str, str, torch.dtype | None], ...] = (
    ("", "", None),
    ("bool", "u1", torch.bool),
    ("char", "i8", None),
    ("signed char", "i8", torch.int8),
    ("unsigned char", "u8", torch.uint8),
    ("short", "i16", torch.int16),
    ("unsigned short", "u16", torch.uint16),
    ("int", "i32", torch.int32),
    ("unsigned int", "u32", torch.uint32),
    ("long", "i64", torch.int64),
    ("unsigned long", "u64", torch.uint64),
    ("long long", "i64", torch.int64),
    ("unsigned long long", "u64", torch.uint64),
    ("float", "fp32", torch.float32),
    ("double", "fp64", torch.float64),
    ("__half", "fp16", torch.float16),
    ("__nv_bfloat16", "bf16", torch.bfloat16),
)
_CODES = "".join(
    f"template <> struct code<{name}> {{ static constexpr int value = {4 * index}; }};\n"
    for index, (name, _, _) in enumerate(_TYPES)
    if name
)
PROBE = f"""
struct __half;
struct __nv_bfloat16;
namespace ingot_signature {{
template <class T, bool = __is_enum(T)> struct code {{ static constexpr int value = 0; }};
{_CODES}
template <class T> struct code<T, true> : code<__underlying_type(T)> {{}};
template <class T> struct pointee {{ static constexpr int value = code<T>::value; }};
template <class T> struct pointee<T*> {{ static constexpr int value = 0; }};
template <class T> struct pointee<volatile T> : pointee<T> {{}};
template <class T> struct code<T*, false> {{ static constexpr int value = pointee<T>::value + {_POINTER}; }};
template <class T> struct code<const T*, false> {{
  static constexpr int value = pointee<T>::value + {_POINTER + _CONSTANT};
}};
template <int...> struct codes {{}};
template <class... A> __host__ __device__ codes<code<A>::value...> read(void (*)(A...));
template <class T> __global__ void probe() {{}}
}}
"""


def probe_of(name: str) -> str:
    return f"ingot_signature::probe<decltype(ingot_signature::read(&{name}))>"


@dataclasses.dataclass(frozen=True)
class Parameter:
    """`type` is in Triton's spelling. For a pointer it is the element's, as is `dtype`, if PyTorch has one."""

    spelled: str
    type: str
    dtype: torch.dtype | None
    is_pointer: bool
    is_constant: bool

    @property
    def is_real(self) -> bool:
        return self.type.startswith(("fp", "bf"))

    def takes(self, dtype: torch.dtype) -> bool:
        """A pointer to bytes, or to a type that PyTorch lacks, takes any tensor. Signedness is the kernel's affair."""
        if self.dtype is None or self.dtype == dtype or self.dtype is torch.uint8:
            return True
        return not (self.is_real or dtype.is_floating_point) and self.dtype.itemsize == dtype.itemsize


def parameters(name: str, symbol: str) -> tuple[Parameter, ...]:
    """`symbol` is the mangled name of the probe."""
    found = []
    for index, code in enumerate(map(int, re.findall(r"Li(\d+)E", symbol))):
        spelled, kind, dtype = _TYPES[code // 4]
        if not code & _POINTER and not kind:
            raise ExportError(
                f"CUDA kernel {name}: expected parameter {index} to be a pointer or a number, got a struct; "
                "pass its fields one by one"
            )
        found.append(Parameter(spelled, kind, dtype, bool(code & _POINTER), bool(code & _CONSTANT)))
    return tuple(found)
