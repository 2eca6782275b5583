"""Runs the model's own Python in two ways that must agree, to settle what a trace cannot show."""

from __future__ import annotations

import torch

from ingot._base.source import outside_model
from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.trace import Subject
from ingot._compiler.eager.compare import Comparison
from ingot._compiler.eager.reference import Outcome, Session
from ingot._compiler.eager.screen import Screen

_MOST_OPS = 1 << 20


def attempt(eager: Session, subject: Subject, example: Example) -> Outcome | Exception:
    """The values may be invalid. Random numbers are the same in each attempt."""
    torch.default_generator.manual_seed(0)
    if not subject.launcher.target.is_cpu:
        torch.cuda.default_generators[subject.launcher.device.index].manual_seed(0)
    try:
        with outside_model():
            return eager.call(subject, example, Screen(ops_left=_MOST_OPS))
    except Exception as error:
        return error


def agree(a: Outcome | Exception, b: Outcome | Exception) -> bool:
    if isinstance(a, Exception) or isinstance(b, Exception):
        return type(a) is type(b)
    pairs = zip([*a.results, *a.inputs], [*b.results, *b.inputs])
    return len(a.results) == len(b.results) and not any(
        Comparison(*pair).is_open for pair in pairs if pair[0] is not None
    )
