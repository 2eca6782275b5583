"""`torch.cond` and `torch.while_loop`: each body gets a tape of its own, and leaves its results in outer tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._base.source import user_line
from ingot._compiler.capture.recorder import DEVICE, Recorder
from ingot._compiler.capture.tape import Branch, Layout, Loop, Step, Tape
from ingot._compiler.sizes.exprs import expr_of, symbols_of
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


def _store(what: str, targets: Sequence[torch.Tensor], results: Sequence[Any]) -> None:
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
        _store("the branches of torch.cond", targets, results)
    with recorder.nested() as otherwise:
        _store("the branches of torch.cond", targets, pytree.tree_leaves(false_body(*operands)))
    _close(recorder, Branch(user_line(), [], [], condition, then, otherwise), then, otherwise)
    return pytree.tree_unflatten(list(map(_like, targets, results)), structure)


def while_loop(recorder: Recorder, test: Body, body: Body, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    kept = [_as_tensor(value).clone(memory_format=torch.contiguous_format) for value in carried]
    with recorder.nested() as testing:
        condition = expr_of(_truth(test(*map(_like, kept, carried), *extra)))
    with recorder.nested() as working:
        results = pytree.tree_leaves(body(*map(_like, kept, carried), *extra))
        _store("the start and the body of torch.while_loop", kept, results)
    _close(recorder, Loop(user_line(), [], [], testing, condition, working), testing, working)
    return tuple(map(_like, kept, carried))
