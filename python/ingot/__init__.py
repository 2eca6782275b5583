"""Compile a PyTorch model, Triton kernels included, into one file that C++ runs."""

import importlib
from typing import TYPE_CHECKING, Any

from ingot import _collector, _entry_points, _versions
from ingot._switches import use_torch_custom_ops_enabled
from ingot.errors import DeviceError, Error, ExportError, InputError, PackageError
from ingot.model import Model, load

if TYPE_CHECKING:
    from ingot._export import export
    from ingot.cuda.kernel import cuda_kernel
    from ingot.custom.op import op
    from ingot.launch.eager import on_cpu
    from ingot.pipeline.report import Report

__version__ = "0.1.0"
__all__ = [
    "DeviceError",
    "Error",
    "ExportError",
    "InputError",
    "Model",
    "PackageError",
    "Report",
    "cuda_kernel",
    "export",
    "load",
    "on_cpu",
    "op",
    "use_torch_custom_ops_enabled",
]

# These need PyTorch and Triton, which loading and running a package do not.
_LAZY = {
    "Report": "ingot.pipeline.report",
    "cuda_kernel": "ingot.cuda.kernel",
    "export": "ingot._export",
    "on_cpu": "ingot.launch.eager",
    "op": "ingot.custom.op",
}
_SUBPACKAGES = ("dist", "joint", "nn", "ops")

_entry_points.offer_backend()


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"ingot.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'ingot' has no attribute {name!r}")
    _versions.require(f"ingot.{name}")
    try:
        with _collector.young_only():
            module = importlib.import_module(_LAZY[name])
    except ModuleNotFoundError as error:
        if error.name not in ("rich", "sympy"):
            raise
        hint = f"ingot.{name} needs {error.name}: pip install 'torch-ingot[export]'"
        raise ModuleNotFoundError(hint, name=error.name) from error
    _entry_points.offer_backend()
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
