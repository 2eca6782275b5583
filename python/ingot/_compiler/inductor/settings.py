"""Adapter over Inductor's settings, and its idea of the GPU. It imports nothing of Inductor's compiler."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from torch._dynamo import device_interface
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils import _triton

from ingot._compiler.triton import fake_device
from ingot._compiler.triton.targets import Target
from ingot._torch.patching import in_this_thread
from ingot._torch.settings import configured

_SETTINGS = {
    "fx_wrapper": True,
    # We plan memory ourselves, and kernels must see the strides that they saw in eager.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    "comprehensive_padding": False,
    "layout_optimization": False,
    # We check sizes, alignment and values ourselves.
    "size_asserts": False,
    "alignment_asserts": False,
    "scalar_asserts": False,
    "nan_asserts": False,
    # These make real GPU tensors, measure, or bring in calls of libraries that a package does not have.
    "pattern_matcher": False,
    "max_autotune": False,
    "max_autotune_pointwise": False,
    "max_autotune_gemm": False,
    "coordinate_descent_tuning": False,
    "benchmark_fusion": False,
    "benchmark_kernel": False,
    "combo_kernels": False,
    "fallback_random": False,
    "graph_partition": False,
    "autotune_local_cache": False,
    "autotune_remote_cache": False,
    "triton.autotune_pointwise": False,
    "triton.autotune_at_compile_time": False,
    "triton.cudagraphs": False,
    "triton.multi_kernel": 0,
    "triton.cooperative_reductions": False,
    "triton.mix_order_reduction": False,
    "triton.unique_kernel_names": True,
    "compile_threads": 1,
    # A read of a value must stay ahead of the steps that use it, which no edge of the graph says.
    "reorder_for_locality": False,
    # With these, `x.copy_(x.T.clone())` becomes one kernel that reads what it has already overwritten.
    "loop_ordering_after_fusion": False,
    "loop_index_inversion_in_fusion": False,
    "implicit_fallbacks": True,
}
# Only some releases have these.
_NEWER_SETTINGS = {
    "loop_reindexing_after_fusion": False,
    # These bring kinds of kernels, grids or arguments that we do not read.
    "combo_kernel_per_subkernel_blocks": False,
    "combo_kernel_compile_time_autotune": False,
    "triton.enable_host_side_tma": False,
    "triton.nested_reduction": False,
}
_SETTINGS |= {name: value for name, value in _NEWER_SETTINGS.items() if name in vars(config)["_config"]}


@contextlib.contextmanager
def _own_environment() -> Iterator[None]:
    """Inductor sets variables as it goes, and one points Triton's cache elsewhere for the rest of the process."""
    with (
        in_this_thread(os.environ, _data=dict(os.environ._data)),  # type: ignore[attr-defined]
        in_this_thread(os, putenv=lambda name, value: None, unsetenv=lambda name: None),
    ):
        yield


@contextlib.contextmanager
def for_target(target: Target) -> Iterator[None]:
    """Inside, Inductor and the kernels that it has generated believe in this GPU."""
    gpu = fake_device.properties(target)
    described = DeviceProperties(
        "cuda", 0, target.sm_count, target.arch, gpu.major, 65536, 2048, 1024, target.warp_size
    )
    interface = device_interface.CudaInterface
    with (
        fake_device.answers(target),
        configured(_SETTINGS),
        _own_environment(),
        in_this_thread(triton_helpers, set_driver_to_gpu=lambda: None),
        # Only Inductor's own caches read this hash, and PyTorch would keep the one for our target.
        in_this_thread(_triton, triton_hash_with_backend=lambda: ""),
        in_this_thread(DeviceProperties, create=lambda device: described),
        in_this_thread(interface.Worker, get_device_properties=lambda device=None: gpu),
        in_this_thread(
            interface,
            is_available=lambda: True,
            get_device_properties=lambda device=None: gpu,
            is_bf16_supported=lambda *args, **kwargs: True,
        ),
    ):
        yield
