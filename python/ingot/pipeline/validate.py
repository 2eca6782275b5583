"""Runs a written package on the examples, and compares results, written inputs and state with the model's own."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

import ingot
from ingot.capture.arguments import Example
from ingot.capture.trace import Trace
from ingot.capture.trees import flatten_result
from ingot.errors import Error, ExportError
from ingot.pipeline.compare import Difference, difference, tolerance
from ingot.pipeline.entries import Entry
from ingot.pipeline.reference import Outcome, copy_of


class Mismatch(ExportError):
    def __init__(self, message: str, case: Case) -> None:
        super().__init__(message)
        self.case = case


@dataclasses.dataclass
class Case:
    entry: Entry
    example: Example
    trace: Trace
    expected: Outcome
    random: bool


def call(model: Any, entry: Entry, example: Example, device: str, seed: int = 0) -> Outcome:
    model.reset_state()
    model.manual_seed(seed)
    inputs = [copy_of(leaf, torch.device(device)) for leaf in example.leaves]
    args, kwargs = example.arrange(inputs)
    results: list[Any] = []
    flatten_result(model.entry(entry.name)(*args, **kwargs), results)
    return Outcome(results, inputs, {name: torch.from_dlpack(value) for name, value in model.state_dict().items()})


def _parts(outcome: Outcome, names: list[str]) -> dict[str, Any]:
    parts = {f"output {index}": leaf for index, leaf in enumerate(outcome.results)}
    parts |= {
        f"input {name!r}": leaf
        for name, leaf in zip(names, outcome.inputs, strict=True)
        if isinstance(leaf, torch.Tensor)
    }
    return parts | {f"state {name!r}": tensor for name, tensor in outcome.state.items()}


def check(path: str, weights: str | None, device: str, cases: list[Case], notes: list[str]) -> Difference:
    """Gives the largest difference, or raises."""
    model = ingot.load(path, device, weights=weights)
    worst = Difference()
    for case in cases:
        names = case.entry.arguments.names
        where = f"entry {case.entry.name!r}, example {case.entry.arguments.examples.index(case.example)}, on {device}"
        try:
            got = _parts(call(model, case.entry, case.example, device), names)
            again = _parts(call(model, case.entry, case.example, device, seed=1), names) if case.random else got
        except Error as error:
            hint = (
                " If the examples take different branches on a value, use torch.cond."
                if "as at export" in str(error)
                else ""
            )
            raise ExportError(f"validation could not run the package ({where}): {error}{hint}") from error
        expected = _parts(case.expected, names)
        if len(case.trace.results) != len(case.expected.results):
            raise Mismatch(f"the package and eager give different numbers of outputs ({where})", case)
        for name in (name for name in got if name in expected):
            if case.random and difference(got[name], again[name], 0.0).problem:
                notes.append(f"{name} of entry {case.entry.name!r} is random, so its numbers were not compared")
                continue
            found = difference(got[name], expected[name], tolerance(case.trace.tape))
            if found.problem:
                raise Mismatch(f"{name} differs from eager ({where}): {found.problem}", case)
            worst = Difference(max(worst.largest, found.largest), max(worst.relative, found.relative))
    return worst
