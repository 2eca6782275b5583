"""Adapter over how each release of Triton calls a compiled kernel. A wrong guess here would not fail on a GPU."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from ingot._compiler.triton.call import Descriptor, Scalar
from ingot.errors import ExportError

# From Triton 3.7 on, a descriptor can round what it loads to TF32.
_CAN_ROUND = any(field.name == "round_f32_to_tf32" for field in dataclasses.fields(TensorDescriptor))
_TENSOR_MAP_TFLOAT32 = 11

_BYTES = {"ptr": 8, "tensormap": 128}
_PARAMETER = re.compile(r"\.param\b[^,]*?\.[bsuf](\d+)\b[^,\[]*(?:\[(\d+)\])?")


def descriptor_flags(descriptor: Descriptor) -> list[Scalar]:
    """What follows the pointer, the sizes and the strides where a descriptor does not become a tensor map."""
    flags = [descriptor.nan_fill, descriptor.tf32] if _CAN_ROUND else [descriptor.nan_fill]
    return [Scalar(flag, "u1") for flag in flags]


def tensor_map_layout(descriptor: Descriptor, fixed: dict[str, Any]) -> dict[str, Any]:
    """`fixed` is what the kernel decided. Rounding is the launch's choice, and is made through the element type."""
    return fixed | {"type": _TENSOR_MAP_TFLOAT32} if descriptor.tf32 else fixed


def ptx_parameters(ptx: str, name: str) -> list[int]:
    """The size in bytes of each parameter of the kernel."""
    declared = ptx.partition(f".entry {name}(")[2].partition(")")[0]
    return [max(int(bits) // 8, 1) * int(count or 1) for bits, count in _PARAMETER.findall(declared)]


def check(metadata: Any, ptx: str, params: Sequence[str]) -> None:
    """Refuses a kernel that expects anything but `params`, which are a plan's types."""
    if metadata.profile_scratch_size:
        raise ExportError(f"kernel {metadata.name} is instrumented, and a package cannot give it the memory for that")
    ours = [_BYTES.get(param) or int(param.lstrip("biuf")) // 8 for param in params]
    if (expected := ptx_parameters(ptx, metadata.name)) != ours:
        raise ExportError(
            f"Triton {triton.__version__} compiled kernel {metadata.name} to take parameters of {expected} bytes, "
            f"but Ingot would pass {ours}"
        )
