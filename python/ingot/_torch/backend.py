"""What a backend of `torch.compile` needs of Dynamo and AOTAutograd."""

from __future__ import annotations

import functools
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import TritonKernelVariable
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops import triton_kernel_wrap
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch.utils._triton import has_triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction


@functools.cache
def recognise_without_gpu() -> None:
    """With no GPU, Dynamo does not know a kernel when it sees one. It does now, when it traces for this backend."""
    original = VariableBuilder._wrap

    def wrap(builder: Any, value: Any) -> Any:
        if isinstance(value, JITFunction | Autotuner) and not has_triton():
            compiler = builder.tx.output.compiler_fn
            if getattr(compiler, "_compiler_name", getattr(compiler, "__name__", "")) in ("ingot", "compile_graph"):
                builder.install_guards(GuardBuilder.ID_MATCH)
                return TritonKernelVariable(value, None, None, source=builder.source)
        return original(builder, value)

    VariableBuilder._wrap = wrap  # type: ignore[method-assign, assignment]
