"""Branches, loops and scans: each body gets a tape of its own, and leaves its results in outer tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ingot._base.source import user_line
from ingot._compiler.capture.recorder import DEVICE, Recorder
from ingot._compiler.capture.tape import Branch, Layout, Loop, Step, Tape, Turn
from ingot._compiler.kernels.sizes import along, require
from ingot._compiler.sizes.arithmetic import bit_length
from ingot._compiler.sizes.exprs import expr_of, symbols_of
from ingot._compiler.sizes.numbers import apply
from ingot._torch import pytree
from ingot.errors import ExportError

Body = Callable[..., Any]


def _close(recorder: Recorder, step: Step, *tapes: Tape) -> None:
    for storage in (storage for tape in tapes for storage in tape.inputs):
        step.use(storage.origin, "rw" if storage.written else "r")
    recorder.add(step)


def _as_tensor(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.full((), value, dtype=torch.int64, device=DEVICE)


def _like(kept: torch.Tensor, original: Any) -> Any:
    return kept if isinstance(original, torch.Tensor) else kept.item()


def _truth(value: Any) -> Any:
    return value.reshape(()).bool().item() if isinstance(value, torch.Tensor) else value


def store(what: str, targets: Sequence[torch.Tensor], results: Sequence[Any]) -> None:
    """Copies through temporaries, since a result may be another of the targets."""
    tensors = [_as_tensor(result).clone() for result in results]
    if len(tensors) != len(targets):
        raise ExportError(f"{user_line()}: {what} give {len(targets)} and {len(tensors)} results")
    for target, tensor in zip(targets, tensors, strict=True):
        if target.dtype != tensor.dtype or target.shape != tensor.shape:
            raise ExportError(
                f"{user_line()}: {what} must agree in dtype and sizes, but one has {target.dtype} "
                f"{list(target.shape)} and the other {tensor.dtype} {list(tensor.shape)}"
            )
        target.copy_(tensor)


def cond(recorder: Recorder, predicate: Any, true_body: Body, false_body: Body, operands: Sequence[Any]) -> Any:
    condition = expr_of(_truth(predicate))
    if (known := recorder.env.decided(condition)) is not None:
        return (true_body if known else false_body)(*operands)
    before = set(recorder.env.var_to_range)
    with recorder.nested() as then:
        results, structure = pytree.tree_flatten(true_body(*operands))
        layouts = [Layout.of(_as_tensor(result)) for result in results]
        if symbols_of(*(expr_of(size) for layout in layouts for size in layout.sizes)) - before:
            raise ExportError(f"{user_line()}: a branch of torch.cond gives a result whose size depends on its data")
        with recorder.enclosing():
            targets = [torch.empty(layout.sizes, dtype=layout.dtype, device=DEVICE) for layout in layouts]
        store("the branches of torch.cond", targets, results)
    with recorder.nested() as otherwise:
        store("the branches of torch.cond", targets, pytree.tree_leaves(false_body(*operands)))
    _close(recorder, Branch(user_line(), [], [], condition, then, otherwise), then, otherwise)
    return pytree.tree_unflatten(list(map(_like, targets, results)), structure)


def while_loop(recorder: Recorder, test: Body, body: Body, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    kept = [_as_tensor(value).clone(memory_format=torch.contiguous_format) for value in carried]
    with recorder.nested() as testing:
        condition = expr_of(_truth(test(*map(_like, kept, carried), *extra)))
    with recorder.nested() as working:
        results = pytree.tree_leaves(body(*map(_like, kept, carried), *extra))
        store("the start and the body of torch.while_loop", kept, results)
    _close(recorder, Loop(user_line(), [], [], testing, condition, working), testing, working)
    return tuple(map(_like, kept, carried))


def _turn(recorder: Recorder) -> Any:
    number = recorder.env.unknown(real=False)
    recorder.env.counters.add(expr_of(number))
    recorder.add(Turn(user_line(), [], [], [expr_of(number)]))
    return number


@contextlib.contextmanager
def only_if(recorder: Recorder, condition: Any) -> Iterator[None]:
    """What is recorded inside runs in the calls in which the condition holds."""
    line = user_line()
    with recorder.nested() as then:
        yield
    _close(recorder, Branch(line, [], [], expr_of(condition), then, Tape()), then)


@contextlib.contextmanager
def repeated(recorder: Recorder, count: Any) -> Iterator[Any]:
    """What is recorded inside runs so many times, with no wait for the device. This gives the turn's number."""
    line = user_line()
    with recorder.nested() as testing:
        condition = expr_of(_turn(recorder) < count)
    with recorder.nested() as working:
        yield _turn(recorder)
    _close(recorder, Loop(line, [], [], testing, condition, working), testing, working)


@contextlib.contextmanager
def _counted(recorder: Recorder, count: Any) -> Iterator[torch.Tensor]:
    """The same with the number in a tensor, so that every turn launches just what the last one did."""
    counter = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    with repeated(recorder, count):
        yield counter
        counter.add_(1)


def scan(
    recorder: Recorder, body: Body, start: Sequence[Any], inputs: Sequence[Any], extra: Sequence[Any] = ()
) -> tuple[Any, ...]:
    """The last carried values, and then each of the body's other results, stacked."""
    kept, length = [value.clone(memory_format=torch.contiguous_format) for value in start], inputs[0].shape[0]
    for other in inputs[1:]:
        require(other.shape[0] >= length, "scan: expected inputs of one length")
    before = set(recorder.env.var_to_range)
    with _counted(recorder, length) as turn:
        results = pytree.tree_leaves(body(*kept, *(x.index_select(0, turn)[0] for x in inputs), *extra))
        outputs = [result for result in results[len(kept) :] if result is not None]
        if symbols_of(*(expr_of(size) for output in outputs for size in output.shape)) - before:
            raise ExportError(f"{user_line()}: the body of scan gives a result whose size depends on its data")
        with recorder.enclosing():
            stacks = [torch.empty(length, *x.shape, dtype=x.dtype, device=DEVICE) for x in outputs]
        for stack, output in zip(stacks, outputs, strict=True):
            stack.index_copy_(0, turn, output[None])
        store("the start and the body of scan", kept, results[: len(kept)])
    return *kept, *(None if result is None else stacks.pop(0) for result in results[len(kept) :])


def _nested_scan(recorder: Recorder, body: Body, start: Sequence[Any], *inputs: Any) -> Any:
    """While PyTorch's `scan` is not compiled, it expects the results in the structure that the body gave."""
    structures = []

    def flat(*args: Any) -> Any:
        leaves, structure = pytree.tree_flatten(body(*args))
        structures.append(structure)
        return leaves

    results = scan(recorder, flat, start, *inputs)
    return pytree.tree_unflatten(results, structures[0])


def associative_scan(recorder: Recorder, combine: Body, inputs: Sequence[Any], extra: Sequence[Any]) -> list[Any]:
    """Each turn combines every element with the one some way back, and doubles that distance."""
    kept, length = [x.clone(memory_format=torch.contiguous_format) for x in inputs], inputs[0].shape[0]
    with _counted(recorder, apply(bit_length, length - 1)) as turn:
        back = torch.arange(length, device=DEVICE) - (torch.ones_like(turn) << turn)
        results = pytree.tree_leaves(combine(*(x.index_select(0, back.clamp(min=0)) for x in kept), *kept, *extra))
        results = [torch.where(along(back >= 0, 0, x.ndim), new, x) for new, x in zip(results, kept, strict=True)]
        store("the inputs and the results of associative_scan", kept, results)
    return kept


# By the name of PyTorch's higher-order op.
OPERATORS: dict[str, Body] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": _nested_scan,
    "associative_scan": associative_scan,
}
