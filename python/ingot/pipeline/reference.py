"""Runs the model's own Python on an example, with our launcher, and leaves its tensors and state as they were."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import math_attention
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ingot.capture.arguments import Example
from ingot.capture.functions import custom_body, higher_order
from ingot.capture.plain import plain_python
from ingot.capture.recorder import DEVICE, written_arguments
from ingot.capture.trace import Subject
from ingot.capture.trees import flatten_result
from ingot.capture.weights import Tables, memory_of
from ingot.dist import mirror
from ingot.dist.translate import is_collective
from ingot.errors import ExportError
from ingot.kernels.table import FORMS
from ingot.launch import pretend
from ingot.launch.call import KernelCall
from ingot.launch.eager import EagerLauncher, bytes_of
from ingot.launch.intercept import Launcher, intercept
from ingot.pipeline.compare import difference

# Sees each new or changed tensor, with the name of the op or kernel that made it.
Observer = Callable[[str, torch.Tensor], None]
# Atomics make two runs differ in their last bits, which a 16-bit float magnifies.
_REPEAT_TOLERANCE = 1e-3


@dataclasses.dataclass
class Outcome:
    """The leaves of the result, the inputs after the call, and each weight that the call changed, by name."""

    results: list[Any]
    inputs: list[Any]
    state: dict[str, torch.Tensor]
    autocast_on_cpu: bool = False


def _apply(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Believing itself on a GPU, the model may ask the CPU for what PyTorch has only there. Our form then serves."""
    try:
        return op(*args, **kwargs)
    except NotImplementedError:
        if op not in FORMS or (result := FORMS[op](*args, **kwargs)) is NotImplemented:
            raise
        return result


class _Undo(TorchDispatchMode):
    """Copies memory that existed before the run, just ahead of the first write to it."""

    def __init__(self, observe: Observer | None) -> None:
        super().__init__()
        self.observe = observe
        self.saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._fresh: set[int] = set()

    def before_write(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            memory = memory_of(tensor)
            if memory not in self._fresh and memory not in self.saved:
                self.saved[memory] = bytes_of(tensor), bytes_of(tensor).clone()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        for tensor in written_arguments(op, args, kwargs or {}):
            self.before_write(tensor)
        if is_collective(op):
            # What a collective writes, its schema may not say; the copies that stand in for it do.
            with self:
                return mirror.apply(op, args, kwargs or {})
        result = _apply(op, args, kwargs or {})
        made = [t for t in pytree.tree_leaves(result) if isinstance(t, torch.Tensor) and t.layout == torch.strided]
        if (
            all(returned.alias_info is None for returned in op._schema.returns)
            and op is not torch.ops.aten._unsafe_view.default
        ):
            self._fresh.update(memory_of(tensor) for tensor in made)
        if self.observe and made and not op.is_view and "empty" not in str(op):
            self.observe(str(op), made[0])
        return result


class _Guarded(Launcher):
    def __init__(self, launcher: EagerLauncher, undo: _Undo) -> None:
        self._launcher, self._undo = launcher, undo

    def choose(self, *args: Any) -> Any:
        return self._launcher.choose(*args)

    def launch(self, call: KernelCall) -> None:
        written = self._launcher.written(call)
        for tensor in written:
            self._undo.before_write(tensor)
        self._launcher.launch(call)
        if self._undo.observe and written:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self._undo.observe(call.name, bytes_of(written[0]).view(written[0].dtype))


def _is_gpu(value: Any) -> bool:
    return (
        value.type == "cuda" if isinstance(value, torch.device) else isinstance(value, str) and value.startswith("cuda")
    )


class _AsOnGpu(TorchFunctionMode):
    """Runs control flow as plain Python, and on the CPU lets the model take the course that it takes on a GPU."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._rewriter = subject.rewriter
        self._on_cpu = subject.launcher.target.is_cpu
        self.autocast_on_cpu = False

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if body := _CONTROL.get(function) or custom_body(function, self._rewriter):
            with self:
                return body(*args, **kwargs)
        if self._on_cpu:
            self.autocast_on_cpu |= torch.is_autocast_enabled("cpu")
            if function in _ANSWERS:
                return _ANSWERS[function](args[0])
            if function is not torch.device:
                args = tuple("cpu" if _is_gpu(value) else value for value in args)
                kwargs = {name: "cpu" if _is_gpu(value) else value for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _while_loop(test: Any, body: Any, carried: Any, extra: Any) -> Any:
    while test(*carried, *extra):
        carried = pytree.tree_leaves(body(*carried, *extra))
    return tuple(carried)


_CONTROL: dict[Any, Callable[..., Any]] = {
    higher_order.cond: lambda predicate, then, otherwise, operands: (then if predicate else otherwise)(*operands),
    higher_order.while_loop: _while_loop,
    higher_order.flex_attention: math_attention,
}
_ANSWERS: dict[Any, Callable[[torch.Tensor], Any]] = {
    torch.Tensor.is_cuda.__get__: lambda tensor: True,  # type: ignore[attr-defined]
    torch.Tensor.is_cpu.__get__: lambda tensor: False,  # type: ignore[attr-defined]
    torch.Tensor.device.__get__: lambda tensor: DEVICE,
    torch.Tensor.get_device: lambda tensor: 0,
    torch.Tensor.record_stream: lambda tensor: None,
    torch.Tensor.cuda: lambda tensor: tensor,
    torch.Tensor.pin_memory: lambda tensor: tensor,
}


def copy_of(leaf: Any, device: torch.device | None = None) -> Any:
    return leaf.detach().to(device, copy=True) if isinstance(leaf, torch.Tensor) else leaf


@contextlib.contextmanager
def _surroundings(launcher: EagerLauncher) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([] if launcher.target.is_cpu else [launcher.device]))
        if launcher.target.is_cpu:
            stack.enter_context(pretend.answers(launcher.target))
        else:
            stack.enter_context(torch.cuda.device(launcher.device))
            stack.enter_context(pretend.triton_driver(pretend.Questions(launcher.target)))
        stack.enter_context(mirror.plain_results())
        stack.enter_context(plain_python(launcher.device.type))
        yield


def _once(subject: Subject, example: Example, tables: Tables, observe: Observer | None) -> Outcome:
    """Puts back every tensor, written or replaced. Other attributes keep what the model gave them."""
    undo, mode = _Undo(observe), _AsOnGpu(subject)
    inputs = [copy_of(leaf) for leaf in example.leaves]
    args, kwargs = example.arrange(inputs)
    try:
        with _surroundings(subject.launcher), intercept(_Guarded(subject.launcher, undo)), undo, mode:
            result = subject.function(*args, **kwargs)
        leaves: list[Any] = []
        flatten_result(result, leaves)
        state: dict[str, Any] = {
            weight.name: weight.tensor for weight in subject.weights if memory_of(weight.tensor) in undo.saved
        }
        for prefix, table, saved in tables:
            for name, old in saved.items():
                if isinstance(old, torch.Tensor) and table.get(name) is not old:
                    state[prefix + name], table[name] = table.get(name), old
        copies = {name: copy_of(tensor) for name, tensor in state.items()}
        return Outcome(list(map(copy_of, leaves)), list(map(copy_of, inputs)), copies, mode.autocast_on_cpu)
    finally:
        for memory, saved_bytes in undo.saved.values():
            memory.copy_(saved_bytes)


def _summary(tables: Tables) -> dict[str, Any]:
    """Each attribute, in a form that shows a change: a number itself, a container's length, or else an identity."""

    def brief(value: Any) -> Any:
        return value if isinstance(value, int | str) else len(value) if type(value) in (list, dict) else id(value)

    return {prefix + name: brief(value) for prefix, table, _ in tables for name, value in table.items()}


def run(subject: Subject, example: Example, observe: Observer | None = None) -> Outcome:
    with subject.weights.attributes_restored() as tables:
        before = _summary(tables)
        outcome = _once(subject, example, tables, observe)
        changed = [name for name, value in _summary(tables).items() if before.get(name) != value]
        if changed:
            again = _once(subject, example, tables, None).results
            pairs = zip(again, outcome.results)
            if len(again) != len(outcome.results) or any(difference(a, b, _REPEAT_TOLERANCE).problem for a, b in pairs):
                raise ExportError(
                    f"a second call gives another result, as forward keeps state in Python ({', '.join(changed)}); "
                    "a package's state must be tensors that exist before the call, such as buffers"
                )
        return outcome
