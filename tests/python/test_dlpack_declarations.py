"""Compares our declarations of DLPack with its own header, of which PyTorch has a copy."""

from pathlib import Path

import pytest
import torch
from packages import build

ROOT = Path(__file__).parents[2]
INCLUDE = Path(torch.__file__).parent / "include"

# Our struct, DLPack's, and each field as `ours` or `ours=theirs`.
STRUCTS = [
    ("ingot_device", "DLDevice", "type=device_type index=device_id"),
    ("ingot_dtype", "DLDataType", "code bits lanes"),
    ("ingot_tensor", "DLTensor", "data device ndim dtype shape strides byte_offset"),
    ("Version", "DLPackVersion", "major minor"),
    ("Managed", "DLManagedTensor", "tensor=dl_tensor context=manager_ctx deleter"),
    ("VersionedManaged", "DLManagedTensorVersioned", "version context=manager_ctx deleter flags tensor=dl_tensor"),
]
EXCHANGE = (
    "ExchangeApi",
    "DLPackExchangeAPI",
    "version=header.version view=dltensor_from_py_object_no_sync current_stream=current_work_stream",
)
CONSTANTS = {
    "kMajorVersion": "DLPACK_MAJOR_VERSION",
    "kReadOnly": "DLPACK_FLAG_BITMASK_READ_ONLY",
    "kCopied": "DLPACK_FLAG_BITMASK_IS_COPIED",
    "INGOT_DEVICE_CPU": "kDLCPU",
    "INGOT_DEVICE_CUDA": "kDLCUDA",
    "INGOT_DEVICE_CUDA_HOST": "kDLCUDAHost",
    "INGOT_DEVICE_ROCM": "kDLROCM",
    "INGOT_DEVICE_ROCM_HOST": "kDLROCMHost",
}
# By the end of the C name: DLPack's code, and one of our dtypes that has it.
DTYPES = {
    "INT": ("kDLInt", "int32"),
    "UINT": ("kDLUInt", "uint8"),
    "FLOAT": ("kDLFloat", "float16"),
    "BFLOAT": ("kDLBfloat", "bfloat16"),
    "COMPLEX": ("kDLComplex", "complex64"),
    "BOOL": ("kDLBool", "boolean"),
    "FLOAT8_E4M3FN": ("kDLFloat8_e4m3fn", "float8_e4m3fn"),
    "FLOAT8_E5M2": ("kDLFloat8_e5m2", "float8_e5m2"),
}


def layout(ours, theirs, fields):
    yield f"sizeof({ours})", f"sizeof({theirs})"
    for field in fields.split():
        mine, other = field.split("=")[0], field.split("=")[-1]
        yield f"offsetof({ours}, {mine})", f"offsetof({theirs}, {other})"
        yield f"sizeof({ours}{{}}.{mine})", f"sizeof({theirs}{{}}.{other})"


def compile_comparison(pairs, folder):
    lines = [f"#include <{name}>" for name in ("ATen/dlpack.h", "base/dtype.hpp", "python/dlpack.hpp")]
    lines += ["using namespace ingot;", "using namespace ingot::python::dlpack;"]
    lines += [f"static_assert(long({ours}) == long({theirs}));" for ours, theirs in pairs]
    includes = [f"-I{path}" for path in (INCLUDE, ROOT / "include", ROOT / "src")]
    build("\n".join(lines), "c++", folder / "unused", "-std=c++20", "-fsyntax-only", *includes)


def test_structs_and_codes_are_dlpack_s(tmp_path):
    pairs = [pair for struct in STRUCTS for pair in layout(*struct)] + list(CONSTANTS.items())
    for name, (code, dtype) in DTYPES.items():
        pairs += [(f"INGOT_DTYPE_{name}", code), (f"info_of(DType::{dtype}).dlpack_code", code)]
    compile_comparison(pairs, tmp_path)


def test_the_exchange_table_is_dlpack_s(tmp_path):
    if "DLPackExchangeAPI" not in (INCLUDE / "ATen/dlpack.h").read_text():
        pytest.skip("this PyTorch's DLPack header has no exchange table")
    compile_comparison(layout(*EXCHANGE), tmp_path)
