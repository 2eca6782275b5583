"""Adapter over the private PyTorch APIs that training steps need: tracing, partitioning, Inductor and DTensor."""

from __future__ import annotations

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.attention.flex_attention
import torch.utils.checkpoint
from torch import fx
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.distributed import _functional_collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, placement_types
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from ingot._base.locks import Lock
from ingot._base.source import is_library, user_line
from ingot._torch.fake import keep_device_guard
from ingot._torch.patching import in_this_thread
from ingot._torch.settings import configured
from ingot.errors import ExportError

pytree: Any = _pytree
collectives: Any = torch.ops._c10d_functional
Operator = torch._ops.OpOverload
HigherOrder = torch._ops.HigherOrderOperator
StridedShard: Any = placement_types._StridedShard
PendingTensor = _functional_collectives.AsyncCollectiveTensor
PLAIN = (torch.Tensor, torch.nn.Parameter)
READS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
# What functionalisation says when a traced value is written to a tensor from outside the trace.
WRITES_OUTSIDE = "mutating a non-functional tensor"
without_autocast = torch._C._DisableAutocast
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
copy_all = torch._foreach_copy_
_SDPA = ("flash", "mem_efficient", "math", "cudnn")


def _precision(op: str) -> str:
    """One that was never set is "none", which computes as "ieee" does."""
    return torch._C._get_fp32_precision_getter("cuda", op).replace("none", "ieee")


# PyTorch's switches that choose what an op computes with.
SETTINGS: dict[str, Callable[[], Any]] = {
    "default dtype": torch.get_default_dtype,
    "deterministic mode": torch._C._get_deterministic_algorithms,
    "precision of float32 matmuls": functools.partial(_precision, "matmul"),
    "precision of float32 convolutions": functools.partial(_precision, "conv"),
    **{f"switch for {name} attention": getattr(torch._C, f"_get_{name}_sdp_enabled") for name in _SDPA},
}
_SET_DATA, _GET_GRAD = torch.Tensor.data.__set__, torch.Tensor.grad.__get__  # type: ignore[attr-defined, union-attr]
# `make_fx` keeps its decompositions in a global.
_tracing = Lock()


def fake_mode(*, for_inductor: bool = False) -> Any:
    keep_device_guard()
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv() if for_inductor else None)


def is_faking() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Inside a trace: new tensors are fake, and nothing is recorded."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    with torch._C.DisableTorchFunction(), _disable_current_modes(), mode or contextlib.nullcontext():
        yield


def trace(function: Callable[..., Any], inputs: Sequence[Any], mode: Any, decompositions: Any = None) -> fx.GraphModule:
    """The ATen graph of a function of fake tensors. A generator that it uses becomes an attribute of the graph."""

    def run(*tensors: Any) -> Any:
        tracer = _tracer()
        create_arg = tracer.create_arg

        def with_generators(value: Any) -> Any:
            if not isinstance(value, torch.Generator):
                return create_arg(value)
            name = tracer.get_fresh_qualname("generator")
            setattr(tracer.root, name, value)
            return tracer.create_node("get_attr", name, (), {})

        tracer.create_arg = with_generators
        return function(*tensors)

    # Only through the Python dispatcher does batch norm declare that it writes its statistics.
    with _tracing, mode, enable_python_dispatcher(), in_this_thread(proxy_tensor.PythonKeyTracer, trace=_bare_trace):
        return proxy_tensor.make_fx(run, decomposition_table=decompositions)(*inputs)


def _bare_trace(tracer: Any, root: Callable[..., Any], concrete_args: Any = None) -> fx.Graph:
    """FX's own also patches `nn.Module` for all threads, and sets a flag that makes their compiled functions raise."""
    tracer.root, tracer.graph, tracer.tensor_attrs = torch.nn.Module(), fx.Graph(), {}
    function, args = tracer.create_args_for_root(root, False, concrete_args)
    tracer.create_node("output", "output", (tracer.create_arg(function(*args)),), {})
    return tracer.graph


def _tracer() -> Any:
    mode: Any = proxy_tensor.get_proxy_mode()
    return mode.tracer


def on_new_node(callback: Callable[[fx.Node], None]) -> None:
    """For the rest of the running trace."""
    tracer = _tracer()
    create_node = tracer.create_node

    def create(*args: Any, **kwargs: Any) -> fx.Node:
        callback(node := create_node(*args, **kwargs))
        return node

    tracer.create_node = create


def _asked_by_model() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name != "__torch_function__")
    names = (frame.f_globals.get("__name__") or "torch" for frame in frames)
    return not is_library(next(name for name in names if name != __name__))


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`x.data += 1` ends by giving `x` the memory that it has."""
    places = [(memory_of(t), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in map(local, (tensor, value))]
    if places[0] != places[1]:
        raise ExportError(
            f"{user_line()}: the model assigns to a tensor's data, which a compiled step cannot do; "
            "write into it with .data.copy_(), or assign the attribute itself"
        )


class _Traceable(TorchFunctionMode):
    """Steers calls that no graph can hold to forms that one can."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function == _SET_DATA:
            return _set_data(*args)
        if function is torch.Tensor.retain_grad or (function == _GET_GRAD and args[0].is_leaf and _asked_by_model()):
            raise ExportError(
                f"{user_line()}: the model looks at a tensor's grad, which a compiled step does not have; "
                "register a hook on the tensor, or look outside the step"
            )
        if function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            # The libraries' kernels keep a workspace that only autograd knows of, and the Python form of LSTM gives
            # its last states an extra axis.
            off = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
            with off, torch.backends.cudnn.flags(enabled=False), no_python_dispatcher():
                return function(*args, **(kwargs or {}))
        if function not in _functional_collectives.traceable_collective_remaps:
            return function(*args, **(kwargs or {}))
        # `torch.distributed`'s own collectives work in place, on a process group.
        named = dict(inspect.signature(function).bind(*args, **(kwargs or {})).arguments)
        if "op" in named:
            named["op"] = _functional_collectives.REDUCE_OP_TO_STR[named["op"]]
        named["group"] = named.get("group") or dist.group.WORLD
        remapped: Any = _functional_collectives.traceable_collective_remaps[function]
        remapped(**named)
        return None


@contextlib.contextmanager
def functional() -> Iterator[None]:
    """Inside, mutations are traced as new values, and autograd stays on this thread and saves tensors plainly."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            FunctionalTensorMode(),
            _Traceable(),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.graph.saved_tensors_hooks(_same, _same)
            if _hooks_saved_tensors()
            else contextlib.nullcontext(),
            in_this_thread(torch.nn.attention.flex_attention, _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def as_if_compiling() -> contextlib.AbstractContextManager[Any]:
    """Inside, `torch.compiler.is_compiling()` is true."""
    return in_this_thread(torch.compiler, is_compiling=lambda: True)


def without_dynamo() -> contextlib.AbstractContextManager[Any]:
    """The stance "force_eager", for this thread alone."""
    return in_this_thread(torch._dynamo.eval_frame, _callback_from_stance=lambda callback: None)


def around_modules(wrap: Callable[[torch.nn.Module], Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside, this thread calls each module, hooks included, within the context `wrap(module)`."""
    original = torch.nn.Module._call_impl

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with wrap(module):
            return original(module, *args, **kwargs)

    return in_this_thread(torch.nn.Module, _call_impl=call)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _hooks_saved_tensors() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def to_functional(tensor: torch.Tensor) -> torch.Tensor:
    return FunctionalTensor.to_functional(tensor)


def is_traced(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and isinstance(local(value), FunctionalTensor)


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    """The fake tensor that holds a traced tensor's present value."""
    tensor = local(tensor)
    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


def memory_of(tensor: torch.Tensor) -> int:
    return int((tensor.elem if isinstance(tensor, FunctionalTensor) else tensor).untyped_storage()._cdata)


def freed(tensor: torch.Tensor) -> Callable[[], bool]:
    """Tells whether nothing holds the tensor's memory any more."""
    return StorageWeakRef(tensor.untyped_storage()).expired


def newest_autograd_node() -> int:
    return int(torch.autograd._get_sequence_nr()) - 1


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def annotated() -> dict[str, Any]:
    """What `torch.fx.traceback.annotate` has set."""
    return dict(fx.traceback.get_current_meta().get("custom", {}))


@contextlib.contextmanager
def checkpoints_as(region: Callable[[Any], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Inside, `torch.utils.checkpoint` only calls its function, within `region(selective policy or None)`."""

    # PyTorch 2.14 moved the work to the second of these.
    names = ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl")
    name = names[hasattr(torch.utils.checkpoint, names[1])]

    def generator(*args: Any, **kwargs: Any) -> Iterator[None]:
        context = (kwargs["context_fn"] if name.endswith("impl") else args[2])()[0]
        policy = getattr(context, "policy_fn", None)
        with region(policy), contextlib.nullcontext() if policy else context:
            yield

    def reentrant(function: Any, preserve: bool, *args: Any) -> Any:
        with region(None):
            return function(*args)

    with (
        in_this_thread(torch.utils.checkpoint, **{name: generator}),
        in_this_thread(torch.utils.checkpoint.CheckpointFunction, apply=staticmethod(reentrant)),
    ):
        yield


def release_saved(context: Any) -> None:
    """Lets backward free each saved tensor after its last use, unless the graph is being retained."""
    context.maybe_clear_saved_tensors()


def hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    """The live table of the hooks on the tensor's gradient, which exists once it has had one."""
    return tensor._backward_hooks  # type: ignore[return-value]


def spare_hooks(tensor: torch.Tensor) -> None:
    """In backward: autograd calls the tensor's hooks even with None, where eager mode would not have reached them."""
    hooks: Any = tensor._backward_hooks or {}
    for key, hook in hooks.items():

        def guarded(gradient: Any, key: int = key, hook: Any = hook) -> Any:
            hooks[key] = hook
            return None if gradient is None else hook(gradient)

        hooks[key] = guarded


def is_needed_later(saved: torch.Tensor) -> bool:
    """In backward: whether the graph is being retained, or another tensor, such as a hook's, has this one's memory."""
    storage = saved.untyped_storage()
    # The two that always hold it are the tensor and `storage`.
    shared = torch._C._storage_Use_Count(storage._cdata) > 2
    return shared or torch._C._autograd._get_current_graph_task_keep_graph()


def min_cut(joint: fx.GraphModule, forward_outputs: int, free_inputs: list[int]) -> set[str]:
    """The names of the nodes to save. PyTorch knows the inputs by their names, "primals_N" and "tangents_N"."""
    from torch._functorch import partitioners

    # Its search for equal nodes would merge random ops that it has not listed.
    with configured({"cse": False}, "functorch"):
        _, backward = partitioners.min_cut_rematerialization_partition(
            joint, (), num_fwd_outputs=forward_outputs, static_lifetime_input_indices=free_inputs
        )
    return {node.name for node in backward.graph.find_nodes(op="placeholder")}


def inductor_decompositions() -> dict[Any, Any]:
    from torch._inductor.decomposition import select_decomp_table

    return dict(select_decomp_table())


def inductor_compile(graph: fx.GraphModule, inputs: list[Any], mode: Any, options: dict[str, Any]) -> Any:
    """Inductor's own callable, which takes a list and empties it. A functional graph needs no wrapper around it."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    made = []

    def inner(*args: Any, **kwargs: Any) -> Any:
        made.append(compile_fx_inner(*args, **kwargs))
        return made[-1]

    # Padding would change the strides that the other half expects. Inductor's own cache stays on.
    options = {"comprehensive_padding": False, "triton.cudagraphs": False} | options
    tracing = torch._guards.tracing(torch._guards.TracingContext(mode))
    with torch.no_grad(), tracing, configured({}), configured({"enable_autograd_cache": False}, "functorch"):
        compile_fx(graph, inputs, inner_compile=inner, config_patches=options)
    return made[-1]


def paired_ops() -> list[str]:
    """ATen's backward ops and their forward ops, all of which only compute on tensors."""
    names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    return [each for name in names if "_backward" in name for each in (name, name.partition("_backward")[0])]


def group_size(name: str) -> int:
    return int(dist.distributed_c10d._resolve_process_group(name).size())  # type: ignore[arg-type]


def identity_of(generator: Any) -> int:
    """The dispatcher may wrap one generator in several Python objects."""
    return int(generator._cdata)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's plain tensor, outside autograd's view."""
    if type(tensor) in PLAIN:
        return tensor
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    return tensor.wait() if isinstance(tensor, PendingTensor) else tensor


def locals_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(tensors if set(map(type, tensors)).issubset(PLAIN) else map(local, tensors))


def guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """A quick test that plain tensors still have their sizes, strides, dtypes, devices and needs of a gradient."""
    if not tensors or not set(map(type, tensors)).issubset(PLAIN):
        return None
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def spec_of(tensor: DTensor) -> Any:
    """The mesh, placements and global shape, as one hashable object."""
    return tensor._spec


def make_spec(mesh: DeviceMesh, placements: Sequence[Any], shape: Any, strides: Any, dtype: torch.dtype) -> Any:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(torch.Size(shape), tuple(strides), dtype))


def distributed(tensor: torch.Tensor, spec: Any, requires_grad: bool = False) -> DTensor:
    make: Any = DTensor
    return make(tensor, spec, requires_grad=requires_grad)


def joined(meshes: list[DeviceMesh]) -> DeviceMesh:
    """The mesh that has the dimensions of all, which are slices of one."""
    return DeviceMesh._concatenate(meshes)


def tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The dicts in which a module keeps its parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def was_written(tensor: torch.Tensor) -> bool:
    return tensor._version > 0


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, Operator) and node.target._schema.is_mutable


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of an op's node by name, defaults included."""
    target: Any = node.target
    listed = target._schema.arguments
    defaults = {argument.name: argument.default_value for argument in listed if argument.has_default_value()}
    return defaults | dict(zip((argument.name for argument in listed), node.args)) | dict(node.kwargs)


def mark_as_parameter(tensor: Any, is_parameter: bool) -> None:
    """`isinstance(tensor, Parameter)` asks a subclass of Tensor for this."""
    tensor._is_param = is_parameter
