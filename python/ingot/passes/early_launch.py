"""Programmatic dependent launch: a kernel starts while the one before it drains, and waits before it touches memory."""

from __future__ import annotations

import dataclasses

from ingot.launch.call import Constant, KernelCall
from ingot.lower.steps import Launch, Step
from ingot.passes import wrap

FIRST_ARCH = 90


def _waiting(call: KernelCall) -> KernelCall:
    kernel = call.kernel
    constant = [isinstance(arg, Constant) for arg in call.args]
    names = tuple(wrap.parameter(kernel, index, constant=c) for index, c in enumerate(constant))
    parameters = tuple(f"{name}: tl.constexpr" if c else name for name, c in zip(names, constant))
    wrapped = wrap.wrapper(kernel, kernel.__name__, parameters, ("_wait()",), names)
    return KernelCall(wrapped, call.args, call.options | {"launch_pdl": True}, call.grid)


def apply(step: Step) -> Step:
    if not isinstance(step, Launch) or not all(wrap.can_wrap(c) for _, c in step.paths if isinstance(c, KernelCall)):
        return step
    paths = [(when, _waiting(call) if isinstance(call, KernelCall) else call) for when, call in step.paths]
    return dataclasses.replace(step, paths=paths)
