"""Runs the model's own Python, with our launcher, and leaves its tensors and state as they were."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ingot._compiler.capture import helion, loopback
from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.functions import custom_body, higher_order
from ingot._compiler.capture.recorder import DEVICE, written_arguments
from ingot._compiler.capture.trace import Subject
from ingot._compiler.capture.trees import flatten_result
from ingot._compiler.capture.weights import memory_of
from ingot._compiler.kernels.registry import DECOMPOSITIONS
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.triton import fake_device
from ingot._compiler.triton.call import KernelCall
from ingot._compiler.triton.eager import EagerLauncher, bytes_of
from ingot._compiler.triton.intercept import Launcher, intercept
from ingot._torch import pytree
from ingot._torch.collective_ops import is_collective
from ingot._torch.decompositions import math_attention
from ingot._torch.dispatch import (
    DisableAutocast,
    DisableTorchDispatch,
    DisableTorchFunction,
    TorchDispatchMode,
    schema_of,
)
from ingot._torch.distributed import plain_results
from ingot._torch.layers import scan_by_halves
from ingot._torch.plain import plain_python
from ingot._torch.subclasses import any_wrapper, own_handler

Call = tuple[Subject, Example]


@dataclasses.dataclass
class Outcome:
    """The leaves of the result, the inputs after the call, and on the host each weight changed so far, by name."""

    results: list[Any]
    inputs: list[Any]
    state: dict[str, torch.Tensor]
    ops: int = 0
    autocast_on_cpu: bool = False


class Executor:
    """Carries out the ops and launches of a run. Subclasses check them, or repeat them in another precision."""

    def apply(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Believing itself on a GPU, the model may ask the CPU for what PyTorch has only there. Ours serves."""
        try:
            return op(*args, **kwargs)
        except NotImplementedError:
            if op not in DECOMPOSITIONS or (result := DECOMPOSITIONS[op](*args, **kwargs)) is NotImplemented:
                raise
            return result

    def choose(
        self, launcher: EagerLauncher, tuner: Any, key: Any, configs: list[Any], calls: Callable[[Any], Any]
    ) -> Any:
        return launcher.choose(tuner, key, configs, calls)

    def launch(self, launcher: EagerLauncher, call: KernelCall) -> None:
        launcher.launch(call)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Inside, work on tensors is no part of the model's run."""
    watcher = sys.getprofile()
    sys.setprofile(None)
    try:
        with DisableTorchFunction(), DisableTorchDispatch(), DisableAutocast():
            yield
    finally:
        sys.setprofile(watcher)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The dense tensors among an op's arguments or results."""
    if isinstance(tree, torch.Tensor):
        return [tree] if tree.layout == torch.strided else []
    return [tensor for item in tree for tensor in tensors_in(item)] if isinstance(tree, tuple | list) else []


@functools.cache
def _may_write(op: Any) -> bool:
    return bool(schema_of(op).is_mutable) or "batch_norm" in schema_of(op).name


@functools.cache
def _allocates(op: Any) -> bool:
    aliases = any(returned.alias_info is not None for returned in schema_of(op).returns)
    return not aliases and op is not torch.ops.aten._unsafe_view.default


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return written_arguments(op, args, kwargs) if _may_write(op) else []


class _Undo(TorchDispatchMode):
    """Copies memory that existed before the run, just ahead of the first write to it."""

    def __init__(self) -> None:
        super().__init__()
        self.executor = Executor()
        self.ops = 0
        self.saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.fresh: set[int] = set()

    def before_write(self, tensor: torch.Tensor) -> None:
        with unseen():
            memory = memory_of(tensor)
            if memory not in self.fresh and memory not in self.saved:
                self.saved[memory] = bytes_of(tensor), bytes_of(tensor).clone()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any_wrapper(types):
            return NotImplemented
        self.ops += 1
        kwargs = kwargs or {}
        for tensor in written_by(op, args, kwargs):
            self.before_write(tensor)
        if is_collective(op):
            # What a collective writes, its schema may not say; the copies that stand in for it do.
            with self:
                return loopback.apply(op, args, kwargs)
        result = self.executor.apply(op, args, kwargs)
        if _allocates(op):
            self.fresh.update(map(memory_of, tensors_in(result)))
        return result


class _Guarded(Launcher):
    def __init__(self, launcher: EagerLauncher, undo: _Undo) -> None:
        self._launcher, self._undo = launcher, undo

    def choose(self, *args: Any) -> Any:
        return self._undo.executor.choose(self._launcher, *args)

    def launch(self, call: KernelCall) -> None:
        self._undo.ops += 1
        with unseen():
            for tensor in self._launcher.written(call):
                self._undo.before_write(tensor)
            self._undo.executor.launch(self._launcher, call)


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
        if any_wrapper(types) and (handler := own_handler(types)):
            with self:
                return handler(function, types, args, kwargs)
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


def _scan(body: Any, carried: Any, inputs: Any, extra: Any) -> Any:
    turns = []
    for turn in range(len(inputs[0])):
        leaves, structure = pytree.tree_flatten(body(*carried, *(x[turn] for x in inputs), *extra))
        carried, outputs = leaves[: len(carried)], leaves[len(carried) :]
        turns.append(outputs)
    stacks = (None if items[0] is None else torch.stack(items) for items in zip(*turns))
    return pytree.tree_unflatten([*carried, *stacks], structure)


_CONTROL: dict[Any, Callable[..., Any]] = {
    higher_order.cond: lambda predicate, then, otherwise, operands: (then if predicate else otherwise)(*operands),
    higher_order.while_loop: _while_loop,
    higher_order.scan: _scan,
    higher_order.associative_scan: lambda combine, inputs, extra: scan_by_halves(combine, inputs, 0, extra),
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
        if launcher.target.is_cpu:
            stack.enter_context(fake_device.answers(launcher.target))
        else:
            stack.enter_context(torch.cuda.device(launcher.device))
            stack.enter_context(fake_device.triton_driver(fake_device.Questions(launcher.target)))
        stack.enter_context(helion.Kernels(SizeEnv(), launcher.device).traced())
        stack.enter_context(plain_results())
        stack.enter_context(plain_python(launcher.device.type, launcher.device.type))
        yield


class Session:
    """Eager calls, each of which finds the state that the one before left."""

    def __init__(self, subject: Subject, undo: _Undo, watcher: Any) -> None:
        self._subject, self._undo, self._watcher = subject, undo, watcher
        self._results: list[Any] = []
        self._inputs: list[Any] = []
        self._autocast_on_cpu = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Only inside are the globals found that the model's code names. That slows all Python."""
        outer = sys.getprofile()
        sys.setprofile(self._watcher)
        try:
            yield
        finally:
            sys.setprofile(outer)

    def call(self, subject: Subject, example: Example, executor: Executor | None = None) -> Outcome:
        self.advance(subject, example, executor)
        return self.outcome()

    def advance(self, subject: Subject, example: Example, executor: Executor | None = None) -> None:
        """A call whose outcome may not be wanted."""
        undo, mode = self._undo, _AsOnGpu(subject)
        undo.executor, undo.ops = executor or Executor(), 0
        self._results, self._inputs = [], [copy_of(leaf) for leaf in example.leaves]
        undo.fresh.update(map(memory_of, tensors_in(self._inputs)))
        args, kwargs = example.arrange(self._inputs)
        with _surroundings(subject.launcher), intercept(_Guarded(subject.launcher, undo)), undo, mode, self.watched():
            result = subject.function(*args, **kwargs)
        flatten_result(result, self._results)
        self._autocast_on_cpu = mode.autocast_on_cpu

    def outcome(self, value: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor) -> Outcome:
        """Of the last call, with a copy of `value(tensor)` for each tensor."""
        subject, saved = self._subject, self._undo.saved
        assigned = subject.state.stores.assigned
        written = {w.name: w.tensor for w in subject.weights if memory_of(w.tensor) in saved and w not in assigned}

        def copied(leaf: Any, device: torch.device | None = None) -> Any:
            return copy_of(value(leaf.detach()), device) if isinstance(leaf, torch.Tensor) else leaf

        return Outcome(
            list(map(copied, self._results)),
            list(map(copied, self._inputs)),
            {name: copied(tensor, torch.device("cpu")) for name, tensor in (written | subject.state.values()).items()},
            self._undo.ops,
            self._autocast_on_cpu,
        )


@contextlib.contextmanager
def session(subject: Subject, seed: int = 0) -> Iterator[Session]:
    """For calls of any entry that shares this one's weights. At the end, all that they changed is put back."""
    undo, gpus, outer = _Undo(), [] if subject.launcher.target.is_cpu else [subject.launcher.device], sys.getprofile()
    with subject.reach.restored(), torch.random.fork_rng(gpus):
        watcher = sys.getprofile()
        sys.setprofile(outer)
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)):
            generator.manual_seed(seed)
        try:
            yield Session(subject, undo, watcher)
        finally:
            for memory, saved_bytes in undo.saved.values():
                memory.copy_(saved_bytes)


def run_all(calls: Sequence[Call], executor: Executor | None = None) -> list[Outcome]:
    with session(calls[0][0]) as eager:
        return [eager.call(subject, example, executor) for subject, example in calls]


def run(subject: Subject, example: Example, executor: Executor | None = None) -> Outcome:
    return run_all([(subject, example)], executor)[0]
