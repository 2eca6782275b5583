"""`triton_aot`, which marks a kernel for lowering."""

import functools
import threading
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from ingot import _needs_torch  # noqa: F401
from ingot._compiler.triton.anywhere import launch
from ingot._torch.fake import FakeTensor
from ingot.aot_tensor._annotations import AnnotationHint, Annotations
from ingot.aot_tensor._chain import annotated

__all__ = ["AnnotationHint", "triton_aot"]


class _Active(threading.local):
    # While a lowered module runs: for each marked kernel, a function of the grid and the arguments.
    launches: Mapping["TritonAOT", Callable[..., None]] | None = None


active = _Active()


def _unlowered(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    # `launch` would skip the kernel, and a trace that is not Ingot's would then be without it.
    if any(isinstance(value, FakeTensor) for value in (*args, *kwargs.values())):
        kernel[grid](*args, **kwargs)
    else:
        launch(kernel, grid, *args, **kwargs)


class TritonAOT:
    """A marked kernel. `fn` is a copy of the kernel that has the annotations' types, and checks its arguments."""

    def __init__(self, kernel: Any, annotations: Mapping[str, Any]) -> None:
        self.annotations = Annotations(kernel, annotations)
        self.fn = annotated(kernel, self.annotations)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        launches = active.launches
        if launches is None:
            return functools.partial(_unlowered, self.fn, grid)
        return MethodType(launches[self], grid)


def triton_aot(annotations: Mapping[str, str | tuple[str, int] | AnnotationHint]) -> Callable[[Any], TritonAOT]:
    """Marks a `triton.jit` kernel, which may be under `triton.autotune` and `triton.heuristics`.

    `annotations` gives parameters a type, such as "i32" or "*bf16", or a type and a hint. A launch that breaks one
    raises an error. Other parameters are typed by their arguments, as Triton does.
    """
    if not isinstance(annotations, Mapping):
        raise TypeError(f"triton_aot: expected a dict of annotations, which may be empty, got {annotations!r}")
    return lambda kernel: TritonAOT(kernel, annotations)
