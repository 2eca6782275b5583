"""What to compile Triton kernels for, and what to call their ops."""

import dataclasses
from typing import Any

__all__ = ["TritonCompileConfig"]


@dataclasses.dataclass(frozen=True)
class TritonCompileConfig:
    """Options of `lower_model`.

    Attributes:
        gpu_target: Triton's `GPUTarget`, or one of Ingot's names such as "sm_90". By default the examples' device.
        op_namespace: Kernels become `torch.ops.<op_namespace>.<kernel>`. Any number of lowerings may share one.
    """

    gpu_target: Any = None
    op_namespace: str = "aot_tensor"
