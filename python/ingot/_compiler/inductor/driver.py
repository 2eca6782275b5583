"""Adapter over Inductor's driver: fuses a graph for a GPU that may be absent, and hands over what it would run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.bounds import ValueRangeAnalysis
from torch._inductor.codegen import common, triton, triton_utils, wrapper
from torch._inductor.codegen.wrapper_fxir import WrapperFxCodegen
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import post_grad_passes, remove_noop_ops, view_to_reshape
from torch._inductor.fx_passes.replace_random import replace_random_passes
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges

from ingot._compiler.inductor import settings, zeros
from ingot._compiler.triton.targets import Target
from ingot._torch.patching import in_this_thread

# From PyTorch 2.13 on, these would tie a lowering to one target: float8 is read as bytes or left to libtorch below
# sm_89, which the CPU device passes for, and atan is written in PTX, which AMD's GPUs lack.
_NEWER_PATCHES: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
    (triton, "use_uint8_triton_storage_for_cuda_float8_e4m3fn", lambda *args, **kwargs: False),
    (triton_utils, "use_uint8_triton_storage_for_cuda_float8_e4m3fn", lambda *args, **kwargs: False),
    (lowering, "is_triton_fp8_dtype_supported", lambda *args, **kwargs: True),
    (triton.TritonOverrides, "_cuda_atanf", lambda x: f"libdevice.atan({x})"),
)


@dataclasses.dataclass
class Extern(wrapper.WrapperLine):
    node: Any


@dataclasses.dataclass
class Zero(wrapper.WrapperLine):
    name: str


@dataclasses.dataclass
class Origins(wrapper.WrapperLine):
    """The graph nodes that the next kernel was fused from."""

    nodes: list[torch.fx.Node]


class _Wrapper(WrapperFxCodegen):
    def make_zero_buffer(self, name: str) -> Zero:
        return Zero(name)

    def generate_kernel_call(self, *args: Any, **kwargs: Any) -> None:
        current: Any = V.graph.scheduler.current_node
        fused = current.get_nodes()
        self.writeline(Origins([origin for node in fused for origin in node.node.get_origins()]))
        super().generate_kernel_call(*args, **kwargs)

    def _generate(self, is_inference: bool) -> tuple[Any, None]:
        return self, None


def _extern_call(scheduler: Any, scheduled: Any) -> None:
    """Every external node reaches us as itself, never as a line of Python."""
    with V.set_kernel_handler(common.Kernel(increase_kernel_count=False)):
        scheduled.mark_run()
    if not isinstance(scheduled.node, ir.AssertScalar | ir.MultiOutput):
        V.graph.wrapper_code.writeline(Extern(scheduled.node))
    scheduler.free_buffers()


def _bounds_of_equality(a: Any, b: Any) -> Any:
    """Inductor's own fails on two truth values."""
    a, b = ValueRanges.wrap(a), ValueRanges.wrap(b)
    return ValueRanges.unknown_bool() if a.is_bool or b.is_bool else SymPyValueRangeAnalysis.eq(a, b)


@contextlib.contextmanager
def for_target(target: Target) -> Iterator[None]:
    """Inside, Inductor lowers for this GPU, and hands its program to us. Other threads see no change."""
    common.init_backend_registration()
    with contextlib.ExitStack() as stack:
        for patch in (
            settings.for_target(target),
            in_this_thread(common.device_codegens["cuda"], fx_wrapper_codegen=_Wrapper),
            # A graph with no tensor in it counts as the CPU's.
            in_this_thread(common.device_codegens["cpu"], fx_wrapper_codegen=_Wrapper),
            in_this_thread(ValueRangeAnalysis, eq=staticmethod(_bounds_of_equality)),
            zeros.signed(),
            in_this_thread(Scheduler, codegen_extern_call=_extern_call),
            # PyTorch keeps its own answer for the whole process.
            in_this_thread(torch._inductor.scheduler, has_triton=lambda: True),
        ):
            stack.enter_context(patch)
        for owner, name, replacement in _NEWER_PATCHES:
            if hasattr(owner, name):
                stack.enter_context(in_this_thread(owner, **{name: replacement}))
        yield


def fuse(
    module: torch.fx.GraphModule,
    inputs: list[torch.Tensor],
    fake_mode: Any,
    passes: Callable[[torch.fx.Graph], None],
    read: Callable[[Any], None],
) -> None:
    """Calls `read` with Inductor's wrapper, whose `lines` are the program, while its graph is still current."""
    tracing = torch._guards.tracing(torch._guards.TracingContext(fake_mode))
    with torch.no_grad(), tracing, V.set_fake_mode(fake_mode), V.set_debug_handler(DebugContext()):
        with fake_mode:
            view_to_reshape(module)
            remove_noop_ops(module.graph)
            passes(module.graph)
        replace_random_passes(module)
        post_grad_passes(module, True)
        graph = GraphLowering(module, inputs, fake_mode.shape_env, is_inference=True, fx_wrapper=True)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            read(graph.codegen()[0])
