"""Records a Triton launch as one step, with a path for each choice that its own Python makes from the sizes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ingot.capture.recorder import Recorder
from ingot.capture.tape import Launch
from ingot.errors import ExportError
from ingot.launch.call import KernelCall, Pointer, specialize
from ingot.launch.compiler import UNFIT, accesses, compile_kernel
from ingot.launch.eager import Winners
from ingot.launch.intercept import Launcher
from ingot.launch.pretend import Questions
from ingot.sizes.env import Fork
from ingot.sizes.exprs import Expr, expr_of, symbols_of, value_at
from ingot.sizes.space import OPEN_LIMIT, Point, Range, Space, at_point
from ingot.source import user_line

# How many paths one launch may have: where the whole range is promised, and where it is open.
_PATH_LIMIT = 128
_OPEN_PATH_LIMIT = 24

Path = tuple[Expr, list[KernelCall]]


class Uncovered(Exception):
    """A launch cannot run at sizes that were declared."""

    def __init__(self, point: Point, source: str, reason: str) -> None:
        super().__init__(reason)
        self.point, self.source = point, source


class Launches(Launcher):
    def __init__(self, recorder: Recorder, questions: Questions, promised: set[sympy.Symbol], winners: Winners) -> None:
        self._recorder = recorder
        self._env = recorder.env
        self._questions = questions
        self._promised = promised
        self._winners = winners
        self._calls: list[KernelCall] = []

    def choose(
        self, tuner: Any, key: tuple[Any, ...], configs: list[Any], calls: Callable[[Any], list[KernelCall]]
    ) -> Any:
        """The config that won at the nearest example, or else the first that fits the target."""
        self._questions.asked = True
        measured = [(seen, config) for seen, config in self._winners.get(tuner, {}).items() if config in configs]
        alike = [(seen, config) for seen, config in measured if _comparable(seen, key)] or measured[:1]
        if alike:
            best = alike[0]
            for other in alike[1:]:
                if other[1] is not best[1] and _distance(other[0], key) < _distance(best[0], key):
                    best = other
            return best[1]
        for config in configs:
            try:
                for call in calls(config):
                    compile_kernel(specialize(call.mapped(lambda p: p, expr_of)), self._questions.target)
            except UNFIT:
                continue
            return config
        return configs[0]

    def launch(self, call: KernelCall) -> None:
        def located(pointer: Pointer) -> Pointer:
            tensor = self._recorder.fake(pointer.base)
            return dataclasses.replace(pointer, base=tensor, offset=expr_of(tensor.storage_offset() * tensor.itemsize))

        self._calls.append(call.mapped(located, expr_of))

    def enclose(self, run: Callable[[], None]) -> None:
        records = self._recorder.tape.records
        before = len(records)
        condition, calls = self._follow(run, {})
        if len(records) > before or len(calls) != 1:
            # A hook has worked on tensors, so this path cannot be one among others: the model as a whole assumes it.
            for term in sympy.And.make_args(condition):
                self._env.assume(term)
            for call in calls:
                self._record([(True, [call])], True)
            return
        paths, complete = self._explore(run, (condition, calls))
        if len(records) > before:
            raise ExportError(f"{user_line()}: a hook of kernel {calls[0].name} works on tensors at only some sizes")
        self._record(paths, True if complete else sympy.Or(*(condition for condition, _ in paths)))

    def _follow(self, run: Callable[[], None], point: Point, fork: Fork | None = None) -> Path:
        fork = fork or Fork(lambda symbol: self._at(point, symbol))
        self._calls = []
        with self._env.forked(fork):
            run()
        return sympy.And(*fork.taken), self._calls

    def _at(self, point: Point, symbol: sympy.Symbol) -> Any:
        return point[symbol] if symbol in point else self._env.example_value(symbol)

    def _space(self, conditions: list[Expr]) -> Space:
        ranges = {}
        for symbol in sorted((s for s in symbols_of(*conditions) if s.is_integer), key=str):
            low, high = self._env.bounds(symbol)
            hint = self._env.example_value(symbol)
            ranges[symbol] = Range(
                min(0, hint) if low is None else low, max(OPEN_LIMIT, hint) if high is None else high
            )
        space = Space(ranges, {symbol: self._env.example_value(symbol) for symbol in ranges}, conditions)
        for assumed in self._env.conditions:
            if symbols_of(assumed.expr) <= ranges.keys():
                space.remove(sympy.Not(assumed.expr))
        for condition in conditions:
            space.remove(condition)
        return space

    def _explore(self, run: Callable[[], None], first: Path) -> tuple[list[Path], bool]:
        paths, tried = [first], [first[0]]
        if not all(symbol.is_integer for symbol in symbols_of(first[0])):
            return paths, False
        while symbols_of(*tried) and (point := self._space(tried).pick()) is not None:
            promised = point.keys() <= self._promised and all(point.values())
            if len(tried) >= (_PATH_LIMIT if promised else _OPEN_PATH_LIMIT):
                if promised:
                    reason = f"kernel {first[1][0].name} would need more than {_PATH_LIMIT} compiled forms"
                    raise Uncovered(point, user_line(), f"{reason}; pass the size as an ordinary argument, or round it")
                return paths, False
            fork = Fork(functools.partial(self._at, point))
            try:
                paths.append(self._checked(self._follow(run, point, fork), fork))
                tried.append(paths[-1][0])
            except Exception as error:
                if promised:
                    raise Uncovered(point, user_line(), f"{type(error).__name__}: {error}") from error
                tried.append(sympy.And(*fork.taken) if fork.taken else at_point(point))
        return paths, len(paths) == len(tried)

    def _checked(self, path: Path, fork: Fork) -> Path:
        """Finds out now whether the kernel compiles. It need not where it has no work, as with a block of 0."""
        condition, calls = path
        try:
            for call in calls:
                accesses(specialize(call), self._questions.target)
        except Exception:
            programs = math.prod(calls[0].grid)
            if value_at(programs, {symbol: fork.point(symbol) for symbol in symbols_of(programs)}) != 0:
                raise
            return sympy.And(condition, sympy.Eq(programs, 0)), []
        return path

    def _record(self, paths: list[Path], covered: Expr) -> None:
        step = Launch(user_line(), [], [], [], covered)
        for condition, calls in paths:
            step.paths.append((expr_of(condition), self._attach(step, calls[0]) if calls else None))
        self._recorder.add(step)

    def _attach(self, step: Launch, call: KernelCall) -> KernelCall:
        found = iter(accesses(specialize(call), self._questions.target))

        def attach(pointer: Pointer) -> Pointer:
            access = next(found) or "r"
            storage = self._recorder.storage(pointer.base, write="w" in access)
            return dataclasses.replace(pointer, base=step.use(storage, access))

        return call.mapped(attach)


def _is_size(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)


def _comparable(seen: tuple[Any, ...], key: tuple[Any, ...]) -> bool:
    pairs = zip(seen, key, strict=False)
    return len(seen) == len(key) and all(
        (_is_size(a) and _is_size(b)) or isinstance(a, torch.Tensor) or a == b for a, b in pairs
    )


def _distance(seen: tuple[Any, ...], key: tuple[Any, ...]) -> Any:
    """How many times larger or smaller the sizes are, multiplied over the key."""
    pairs = [(max(a, 1), torch.sym_max(b, 1)) for a, b in zip(seen, key, strict=True) if _is_size(a)]
    return math.prod(torch.sym_max(a, b) / torch.sym_min(a, b) for a, b in pairs)
