"""Keeps a user's programmatic dependent launch only where it still follows the launch that it followed in eager.

Until it waits, such a kernel may count on all but that one launch having ended. If a pass has dropped, moved, merged
or added a step in between, another launch could be the one still running. An ordinary launch is always right.
"""

from __future__ import annotations

from ingot._compiler.plan.steps import Launch, Step
from ingot._compiler.triton.call import KernelCall


def _number(step: Step | None) -> int | None:
    """Which of the model's launches the step is, if on each path it is that launch or nothing."""
    calls = [call for _, call in step.paths if call is not None] if isinstance(step, Launch) else []
    numbers = {call.traced.number if isinstance(call, KernelCall) and call.traced else None for call in calls}
    return numbers.pop() if len(numbers) == 1 else None


def fields(call: KernelCall, before: Step | None) -> dict[str, bool]:
    """For the record of a kernel that was launched with `launch_pdl`."""
    follows = call.traced and call.traced.follows
    return {"pdl_follows": True} if follows is not None and follows == _number(before) else {"pdl": False}
