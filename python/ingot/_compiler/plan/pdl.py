"""Programmatic dependent launch: a kernel starts before the last one ends, and waits until it needs that one's work.

This pass works on a written plan, since it only swaps kernels for others with the same parameters.
"""

from __future__ import annotations

import collections
import concurrent.futures
import re
from collections.abc import Callable, Collection

from ingot._compiler.plan.emit import NESTED, Contents, Json, every_step
from ingot._compiler.triton import pdl_waits, roundings

FIRST_ARCH = 90
# For each kind of step, one of `pdl_waits.RELEASES`. In place of these, None leaves the kernels as they are.
Releases = dict[str, str]
# A kernel's index, the parameters that it may read before it waits, and its release.
_Edit = tuple[int, tuple[int, ...], str]


def kind_of(step: Json) -> str:
    """The same for the steps that stand at one place in each of a model's numbered layers."""
    return re.sub(r"\.\d+\b", "", f"{step['name']} at {step['source']}")


def kinds(plan: Json) -> collections.Counter[str]:
    """How many launches there are of each kind."""
    steps = [step for entry in plan["entries"] for variant in entry["variants"] for step in variant["steps"]]
    return collections.Counter(kind_of(step) for step in every_step(steps) if step["op"] == "launch")


def _mapped(steps: list[Json], change: Callable[[Json, Json], Json]) -> list[Json]:
    """A copy of the steps, where each launch of a kernel is `change(step, alternative)`."""

    def changed(step: Json) -> Json:
        if step["op"] == "launch":
            return step | {"alternatives": [change(step, a) if "kernel" in a else a for a in step["alternatives"]]}
        return step | {name: _mapped(step[name], change) for name in NESTED if name in step}

    return list(map(changed, steps))


class Editor:
    """Makes copies of a plan's entries, which `plan` then puts over one list of kernels.

    In a trial, the inputs with the numbers in `stand_ins` take the place of weights.
    """

    def __init__(self, plan: Json, contents: Contents, stand_ins: Collection[int] = ()) -> None:
        self._plan, self._contents, self._stand_ins = plan, contents, stand_ins
        self._edits: dict[_Edit | int, int] = {}
        # A user's early kernel counts on what its neighbours do in eager, and need not wait for the one before at all.
        self._may_edit = not any(kernel.get("pdl") for kernel in plan["kernels"])

    def _steady(self, variant: Json, step: Json, alternative: Json) -> tuple[int, ...]:
        """The parameters that point into weights that no step writes."""
        buffers = {
            index: variant["buffers"][step["operands"][argument["operand"]]["buffer"]]
            for index, argument in enumerate(alternative["args"])
            if argument and "operand" in argument
        }

        def is_steady(buffer: Json) -> bool:
            if buffer["kind"] == "weight":
                return not self._contents.weights[buffer["index"]].state
            return buffer["kind"] == "input" and buffer["index"] in self._stand_ins

        return tuple(index for index, buffer in buffers.items() if is_steady(buffer))

    def _variant(self, variant: Json, releases: Releases | None) -> Json:
        def change(step: Json, alternative: Json) -> Json:
            edit: _Edit | int = (index := alternative["kernel"])
            kernel = self._plan["kernels"][index]
            assembly = self._contents.assemblies.get(kernel["binary"])
            if (
                releases is not None
                and self._may_edit
                and assembly
                and not (kernel["cooperative"] or "sm_count" in kernel)
            ):
                steady = () if assembly.may_forge_pointers else self._steady(variant, step, alternative)
                edit = (index, steady, releases.get(kind_of(step), ""))
            return alternative | {"kernel": self._edits.setdefault(edit, len(self._edits))}

        return variant | {"steps": _mapped(variant["steps"], change)}

    def entry(self, entry: Json, releases: Releases | None) -> Json:
        return entry | {"variants": [self._variant(variant, releases) for variant in entry["variants"]]}

    def _kernel(self, edit: _Edit | int) -> Json:
        if isinstance(edit, int):
            return dict(self._plan["kernels"][edit])
        index, steady, release = edit
        kernel: Json = self._plan["kernels"][index]
        assembly = self._contents.assemblies[kernel["binary"]]
        # This edit would not repay assembling the kernel again by itself.
        ptx = roundings.shortened(assembly.ptx)
        code = assembly.assemble(pdl_waits.rewritten(ptx, kernel["params"], steady, release))
        return kernel | {"binary": self._contents.keep(code), "pdl": True, "pdl_added": True}

    def plan(self, entries: list[Json], pool: concurrent.futures.Executor) -> Json:
        prepare = self._plan["prepare"] and self._variant(self._plan["prepare"], None)
        kernels = list(pool.map(self._kernel, self._edits))
        return self._plan | {"kernels": kernels, "entries": entries, "prepare": prepare}
