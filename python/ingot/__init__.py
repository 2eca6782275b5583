"""Compile a PyTorch model, Triton kernels included, into one file that C++ runs."""

import importlib
from typing import TYPE_CHECKING, Any

from ingot._base import collector
from ingot._base.switches import use_torch_custom_ops_enabled
from ingot._torch import entry_points, versions
from ingot.errors import DeviceError, Error, ExportError, InputError, PackageError
from ingot.model import Batcher, Model, load

if TYPE_CHECKING:
    from ingot._compiler.triton.eager import on_cpu
    from ingot._cuda.kernel import cuda_kernel
    from ingot._custom.op import op
    from ingot._export.batching import Batching
    from ingot._export.export import export
    from ingot._export.report import Report

__version__ = "0.1.0"
__all__ = [
    "Batcher",
    "Batching",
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
    "Batching": "ingot._export.batching",
    "Report": "ingot._export.report",
    "cuda_kernel": "ingot._cuda.kernel",
    "export": "ingot._export.export",
    "on_cpu": "ingot._compiler.triton.eager",
    "op": "ingot._custom.op",
}
_SUBPACKAGES = ("dist", "joint", "lm", "nn", "ops")

entry_points.offer_backend()


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"ingot.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'ingot' has no attribute {name!r}")
    versions.require(f"ingot.{name}")
    try:
        with collector.young_only():
            module = importlib.import_module(_LAZY[name])
    except ModuleNotFoundError as error:
        if error.name not in ("rich", "sympy"):
            raise
        hint = f"ingot.{name} needs {error.name}: pip install 'torch-ingot[export]'"
        raise ModuleNotFoundError(hint, name=error.name) from error
    entry_points.offer_backend()
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
