"""`compile`, and the module that it returns."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import torch

from ingot._torch import training
from ingot.errors import InputError
from ingot.joint.call import Call, State
from ingot.joint.passes import GraphPass, Passes
from ingot.joint.step import Step

_STEP_LIMIT = 32
_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


class Compiled(torch.nn.Module):
    """Runs a model's steps. It shares the model's parameters, buffers and submodules, under the same names."""

    def __init__(self, model: torch.nn.Module, obtain: Callable[[Call], Step]) -> None:
        """`obtain` gives the step for a kind of call that has not come before, or refuses it."""
        super().__init__()
        vars(self).update({name: vars(model)[name] for name in _SHARED}, training=model.training)
        self._steps: dict[Hashable, Step] = {}
        # For the same kinds of call, the steps that served until Python values changed. A flag often changes back.
        self._earlier: dict[Hashable, Step] = {}
        self._obtain, self._changes = obtain, 0
        # Last, as from here on the names that the model has are set on the model.
        self._state = State(model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or training.is_faking():
            # Part of a larger model that is being traced.
            return self._state.model(*args, **kwargs)
        call, step = self._prepare(args, kwargs)
        return step(call)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Step]:
        if not self._state.is_current():
            self._state, self._steps, self._earlier = State(self._state.model), {}, {}
        call = Call.of(self._state, args, kwargs)
        step = self._steps.get(key := call.key())
        if step is not None and (whole := step.context.admit(call, thorough=False)):
            return whole, step
        if step is None:
            self._limit_kinds(call)
            found = self._obtain(call)
        else:
            found = self._other(call, step, self._earlier.pop(key, None), key)
            if found is not step:
                self._earlier[key] = step
        self._steps[key] = found
        return found.context.extend(call), found

    def _other(self, call: Call, step: Step, earlier: Step | None, key: Hashable) -> Step:
        """The step for a call whose Python values are not the very objects that `step` saw last."""
        if earlier is not None and earlier.context.admit(call, thorough=False):
            return earlier
        if step.context.admit(call):
            self._earlier |= {key: earlier} if earlier else {}
            return step
        if earlier is not None and earlier.context.admit(call):
            return earlier
        if self._changes >= _STEP_LIMIT:
            changed = step.context.difference() or _difference(step, step.context.extend(call))
            raise InputError(
                f"the module has been compiled again {_STEP_LIMIT} times, and now there is another {changed}. "
                "Keep a number that changes in a buffer, or pass it as a tensor."
            )
        del earlier
        found = self._obtain(call)
        self._changes += 1
        return found

    def _limit_kinds(self, call: Call) -> None:
        if len(self._steps) >= _STEP_LIMIT:
            last = next(reversed(self._steps.values()))
            raise InputError(
                f"the module has been compiled {_STEP_LIMIT} times, and now there is another "
                f"{_difference(last, last.context.extend(call))}. "
                "Pad inputs to a few shapes, and pass numbers that change as tensors."
            )

    def __getattr__(self, name: str) -> Any:
        if "_state" not in vars(self) or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self._state.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_state" in vars(self) and name not in vars(self) and name in vars(self._state.model):
            setattr(self._state.model, name, value)
        else:
            super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        self._state.model.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._state.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._state.model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._state.model._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles again: steps hold compiled code and process groups."""
        return super().__getstate__() | {"_steps": {}, "_earlier": {}}


def _difference(step: Step, call: Call) -> str:
    return step.calling.difference(call.signature()) or "structure of the arguments"


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def as_module(model: Callable[..., Any]) -> torch.nn.Module:
    if isinstance(model, Compiled):
        return model._state.model
    if not callable(model):
        raise InputError(f"expected a module or a function, got {type(model).__name__}")
    return model if isinstance(model, torch.nn.Module) else _Function(model)


def compile(
    model: Callable[..., Any],
    examples: tuple[Any, ...] | list[tuple[Any, ...]],
    joint_passes: Sequence[str | GraphPass] = (),
    passes: Sequence[str | GraphPass] = (),
    *,
    dump: str | os.PathLike[str] | None = None,
    repro: str | os.PathLike[str] | None = None,
) -> Compiled:
    """Compiles a model's forward and backward together. The result trains like the model, on the same parameters.

    Args:
        model: A module, which may be sharded, or a function.
        examples: A tuple of arguments, or a list of such tuples. Each is compiled for now, and none is run.
            A call with other shapes, dtypes or modes is compiled when it comes.
        joint_passes: Names or functions, applied to the one graph of forward and backward.
        passes: Names or functions, applied in order to forward and to backward.
        dump: A folder in which rank 0 writes each graph, before the passes and after each.
        repro: Where to write a script that repeats the failure, if a pass fails.
    """
    from ingot.joint.build import Builder

    listed = [examples] if isinstance(examples, tuple) else examples
    if not isinstance(listed, list) or not all(isinstance(example, tuple) for example in listed):
        raise InputError(
            f"expected examples to be a tuple of arguments or a list of tuples, got {type(examples).__name__}"
        )
    folder, script = (None if path is None else pathlib.Path(path) for path in (dump, repro))
    compiled = Compiled(as_module(model), Builder(Passes.checked(joint_passes, passes), folder, script))
    for example in listed:
        compiled._prepare(example, {})
    return compiled
