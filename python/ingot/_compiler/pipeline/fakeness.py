"""Checks a model that asks whether its tensors are fake, and so takes another course in a trace than in eager.

That course is meant to give the same results without reading values, as when `transformers` builds a mask that it could
have left out. So it is kept, unless an eager run that takes it gives other results. Then the model is traced again, and
told that its tensors are real.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.reach import ABSENT
from ingot._compiler.capture.trace import Subject
from ingot._compiler.eager import experiment, reference
from ingot._compiler.eager.compare import Comparison
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.sizes.arithmetic import is_symbolic
from ingot._compiler.sizes.numbers import type_of
from ingot._torch.fake import FakeTensor, is_fake

# The relative difference of a result that rounding may cause, and that in a model with floats of under 32 bits.
_ROUNDING, _NARROW_ROUNDING = 0.005, 0.1


class _Answers:
    """Answers `isinstance(x, FakeTensor)` and `is_fake(x)`, in the modules that name them, for one thread."""

    def __init__(self, subject: Subject, *, fake: bool) -> None:
        self._reach, self._fake, self._thread = subject.reach, fake, 0
        self.asked = False

    def _isinstance(self, value: Any, kinds: Any) -> bool:
        listed = kinds if type(kinds) is tuple else (kinds,)
        if threading.get_ident() == self._thread and FakeTensor in listed and isinstance(value, torch.Tensor):
            self.asked = True
            return self._fake or isinstance(value, tuple(kind for kind in listed if kind is not FakeTensor))
        return isinstance(value, kinds) or (is_symbolic(value) and issubclass(type_of(value), kinds))

    def _is_fake(self, value: Any) -> bool:
        return self._isinstance(value, FakeTensor) if threading.get_ident() == self._thread else is_fake(value)

    def places(self) -> list[tuple[dict[str, Any], str, Any]]:
        scopes = self._reach.scopes_naming
        found = [(scope, "isinstance", self._isinstance) for scope in scopes("FakeTensor") if "isinstance" not in scope]
        return [*found, *((s, "is_fake", self._is_fake) for s in scopes("is_fake") if s.get("is_fake") is is_fake)]

    @contextlib.contextmanager
    def _given(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_thread", 0)
            for scope, name, answer in self.places():
                old, scope[name] = scope.get(name, ABSENT), answer
                stack.callback(scope.pop, name) if old is ABSENT else stack.callback(scope.__setitem__, name, old)
            yield

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._given():
            return function(*args, **kwargs)


def _unmasked(example: Example) -> Iterator[Example]:
    """With each mask full, which is when eager leaves it out."""

    def is_mask(leaf: Any) -> bool:
        integral = isinstance(leaf, torch.Tensor) and not leaf.is_floating_point() and not leaf.is_complex()
        return integral and bool((leaf == 0).any() and ((leaf == 0) | (leaf == 1)).all())

    if any(map(is_mask, example.leaves)):
        yield dataclasses.replace(example, leaves=[torch.ones_like(x) if is_mask(x) else x for x in example.leaves])


def _outcome(subject: Subject, example: Example) -> reference.Outcome | Exception:
    with reference.session(subject) as eager:
        return experiment.attempt(eager, subject, example)


def _alike(found: reference.Outcome | Exception, expected: reference.Outcome, subject: Subject) -> bool:
    """The two courses may run other kernels, which round differently."""
    if isinstance(found, Exception) or len(found.results) != len(expected.results):
        return False
    tensors = reference.tensors_in([expected.results, expected.inputs, [weight.tensor for weight in subject.weights]])
    narrow = any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors)
    for a, b in zip([*found.results, *found.inputs], [*expected.results, *expected.inputs]):
        if b is not None and (comparison := Comparison(a, b)).is_open:
            rounded = 0 < comparison.relative <= (_NARROW_ROUNDING if narrow else _ROUNDING)
            if not rounded or not torch.equal(*(torch.as_tensor(x).double().isfinite() for x in (a, b))):
                return False
    return True


def _matters(entry: Entry) -> bool:
    subject, answers = entry.subject, _Answers(entry.subject, fake=True)
    told = dataclasses.replace(subject, function=functools.partial(answers.call, subject.function))
    examples = entry.arguments.examples if answers.places() else []
    for example in (each for given in examples for each in (given, *_unmasked(given))):
        found = _outcome(told, example)
        expected = _outcome(subject, example) if answers.asked else None
        if isinstance(expected, reference.Outcome) and not _alike(found, expected, subject):
            return True
    return False


def check(entries: list[Entry]) -> None:
    """Raises `Revised` if an entry must be traced again."""
    fresh = [entry for entry in entries if entry.disguised is None]
    for entry in fresh:
        entry.disguised = _matters(entry)
        if entry.disguised:
            entry.subject.function = functools.partial(_Answers(entry.subject, fake=False).call, entry.subject.function)
    if any(entry.disguised for entry in fresh):
        entries[0].subject.state.revise()
