"""Adapter over NVRTC, which needs no GPU: source in, a cubin out."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from ingot.errors import ExportError


@dataclasses.dataclass(frozen=True)
class Compiled:
    """`symbols` has the mangled name of each expression that was asked for."""

    cubin: bytes
    ptx: bytes
    symbols: tuple[str, ...]


def _roots() -> list[pathlib.Path]:
    """Folders with `include` and `lib` in them: the wheels that PyTorch installs, then a toolkit."""
    spec = importlib.util.find_spec("nvidia")
    wheels = [pathlib.Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    names = ("cu13", "cuda_nvrtc", "cuda_runtime")
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return [*(wheel / name for wheel in wheels for name in names), pathlib.Path(toolkit)]


@functools.cache
def _library() -> Any:
    names = ("libnvrtc.so.13", "libnvrtc.so.12")
    files = [root / folder / name for root in _roots() for folder in ("lib", "lib64") for name in names]
    for candidate in (*(file for file in files if file.exists()), *names):
        with contextlib.suppress(OSError):
            # NVRTC opens its built-in headers by name, and not every build knows to look beside itself.
            for builtins in (
                pathlib.Path(candidate).parent.glob("libnvrtc-builtins.so.*.*") if candidate in files else ()
            ):
                ctypes.CDLL(str(builtins))
            library = ctypes.CDLL(str(candidate))
            library.nvrtcGetErrorString.restype = ctypes.c_char_p
            return library
    raise ExportError(f"NVRTC was not found ({' or '.join(names)}): install PyTorch for CUDA, or set CUDA_HOME")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise ExportError(f"{function} failed: {_library().nvrtcGetErrorString(status).decode()}")


def major_version() -> int:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw


def _symbol(program: ctypes.c_void_p, expression: str) -> str:
    name = ctypes.c_char_p()
    _call("nvrtcGetLoweredName", program, expression.encode(), ctypes.byref(name))
    return (name.value or b"").decode()


def compile_source(source: str, name: str, expressions: Sequence[str], arch: int, options: Sequence[str]) -> Compiled:
    """From sm_90 on a plan runs on one exact architecture, so the features that only it has are allowed."""
    includes = [path for root in _roots() for path in (root / "include", root / "include" / "cccl") if path.is_dir()]
    flags = [f"--gpu-architecture=sm_{arch}{'a' if arch in (90, 100) else ''}", *options, *(f"-I{i}" for i in includes)]
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        for expression in expressions:
            _call("nvrtcAddNameExpression", program, expression.encode())
        try:
            _call("nvrtcCompileProgram", program, len(flags), (ctypes.c_char_p * len(flags))(*map(str.encode, flags)))
        except ExportError as error:
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            raise ExportError(f"CUDA kernel {name} does not compile for sm_{arch}:\n{log or error}") from None
        symbols = tuple(_symbol(program, expression) for expression in expressions)
        return Compiled(_fetch(program, "CUBIN"), _fetch(program, "PTX").rstrip(b"\0"), symbols)
    finally:
        _library().nvrtcDestroyProgram(ctypes.byref(program))
