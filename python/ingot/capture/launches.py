"""Records a Triton launch as one step, with a path for each choice that its own Python makes from the sizes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from ingot.capture import builtins
from ingot.capture.configs import Watched, leaves_a_trace
from ingot.capture.recorder import Recorder
from ingot.capture.tape import Launch
from ingot.errors import ExportError
from ingot.launch.call import KernelCall, Pointer, specialize
from ingot.launch.compiler import UNFIT, accesses, compile_kernel
from ingot.launch.eager import Winners
from ingot.launch.intercept import Launcher, has_hooks, intercept
from ingot.launch.pretend import Questions
from ingot.launch.targets import Target
from ingot.sizes.env import Fork
from ingot.sizes.exprs import Expr, expr_of, symbols_of, value_at
from ingot.sizes.space import OPEN_LIMIT, Point, Range, Space, at_point
from ingot.source import user_line

# How many paths one launch may have: where the whole range is promised, and where it is open.
_PATH_LIMIT = 128
_OPEN_PATH_LIMIT = 24


@dataclasses.dataclass
class _Path:
    """One course through a launch's own Python. `rivals` are the calls that its autotuner's other configs make."""

    condition: Expr = True
    calls: list[KernelCall] = dataclasses.field(default_factory=list)
    rivals: list[tuple[Expr, KernelCall]] = dataclasses.field(default_factory=list)
    configs: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # The model may have learnt which course this was.
    revealed: bool = False


class Uncovered(Exception):
    """A launch cannot run at sizes that were declared."""

    def __init__(self, point: Point, source: str, reason: str) -> None:
        super().__init__(reason)
        self.point, self.source = point, source


class Launches(Launcher):
    """With `offer`, an autotuner that has no hooks takes its first config, and the rest become the step's rivals."""

    def __init__(
        self, recorder: Recorder, questions: Questions, promised: set[sympy.Symbol], winners: Winners, *, offer: bool
    ) -> None:
        self._recorder = recorder
        self._env = recorder.env
        self._questions = questions
        self._promised = promised
        self._winners = winners
        self._offer = offer
        self._path = _Path()
        self._point: Point = {}
        self._watched: dict[Any, Any] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with intercept(self):
            try:
                yield
            finally:
                for tuner, config in self._watched.items():
                    tuner.best_config = config

    def records_for(self) -> Target:
        self._questions.asked = True
        return self._questions.target

    def see_grid(self, grid: Any) -> None:
        self._path.revealed |= leaves_a_trace(grid)

    def choose(
        self, tuner: Any, key: tuple[Any, ...], configs: list[Any], calls: Callable[[Any], list[KernelCall]]
    ) -> Any:
        """The config that won at the nearest example, or else the first that fits the target."""
        self._questions.asked = True
        offered = self._offer and not has_hooks(tuner)
        winners = {} if offered else self._winners.get(tuner, {})
        config = _nearest(winners, key, configs) or self._first_that_fits(configs, calls)
        if offered and not self._path.revealed:
            self._path.rivals += [rival for c in configs if c is not config and (rival := self._rival(c, calls))]
        self._path.configs[tuner] = config
        return config

    def _first_that_fits(self, configs: list[Any], calls: Callable[[Any], list[KernelCall]]) -> Any:
        for config in configs:
            try:
                for call in calls(config):
                    with builtins.suspended():
                        compile_kernel(specialize(call.mapped(lambda p: p, expr_of)), self._questions.target)
            except UNFIT:
                continue
            return config
        return configs[0]

    def _rival(self, config: Any, calls: Callable[[Any], list[KernelCall]]) -> tuple[Expr, KernelCall] | None:
        fork = Fork(functools.partial(self._at, self._point))
        with contextlib.suppress(Exception), self._env.forked(fork):
            (call,) = calls(config)
            return expr_of(sympy.And(*fork.taken)), self._located(call)
        return None

    @builtins.suspended()
    def _located(self, call: KernelCall) -> KernelCall:
        def located(pointer: Pointer) -> Pointer:
            tensor = self._recorder.fake(pointer.base)
            with torch._C.DisableTorchFunction():
                offset = expr_of(tensor.storage_offset() * tensor.itemsize)
            return dataclasses.replace(pointer, base=tensor, offset=offset)

        return call.mapped(located, expr_of)

    def launch(self, call: KernelCall) -> None:
        self._path.calls.append(self._located(call))

    def enclose(self, run: Callable[[], None]) -> None:
        records = self._recorder.tape.records
        before = len(records)
        first = self._follow(run, {})
        if len(records) > before or len(first.calls) != 1 or first.revealed:
            # A hook has worked on tensors, or the grid has told the model of the config. So this path cannot be one
            # among others: the model as a whole assumes it.
            self._assume(first)
            for call in first.calls:
                self._record([_Path(True, [call])], True)
            return
        paths, complete = self._explore(run, first)
        if len(records) > before:
            name = first.calls[0].name
            raise ExportError(f"{user_line()}: a hook of kernel {name} works on tensors at only some sizes")
        step = self._record(paths, True if complete else sympy.Or(*(path.condition for path in paths)))

        def seen() -> None:
            self._assume(first)
            step.rivals.clear()

        self._watched |= first.configs
        for tuner, config in first.configs.items():
            tuner.best_config = Watched(config, seen)

    def _assume(self, path: _Path) -> None:
        for term in sympy.And.make_args(path.condition):
            self._env.assume(term)

    def _follow(self, run: Callable[[], None], point: Point, fork: Fork | None = None) -> _Path:
        fork = fork or Fork(lambda symbol: self._at(point, symbol))
        self._path, self._point = _Path(), point
        with self._env.forked(fork):
            run()
        self._path.condition = sympy.And(*fork.taken)
        return self._path

    def _at(self, point: Point, symbol: sympy.Symbol) -> Any:
        return point[symbol] if symbol in point else self._env.example_value(symbol)

    @builtins.suspended()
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

    def _explore(self, run: Callable[[], None], first: _Path) -> tuple[list[_Path], bool]:
        paths, tried = [first], [first.condition]
        if not all(symbol.is_integer for symbol in symbols_of(first.condition)):
            return paths, False
        while symbols_of(*tried) and (point := self._space(tried).pick()) is not None:
            promised = point.keys() <= self._promised and all(point.values())
            if len(tried) >= (_PATH_LIMIT if promised else _OPEN_PATH_LIMIT):
                if promised:
                    reason = f"kernel {first.calls[0].name} would need more than {_PATH_LIMIT} compiled forms"
                    raise Uncovered(point, user_line(), f"{reason}; pass the size as an ordinary argument, or round it")
                return paths, False
            fork = Fork(functools.partial(self._at, point))
            try:
                paths.append(self._checked(self._follow(run, point, fork), fork))
                tried.append(paths[-1].condition)
            except Exception as error:
                if promised:
                    raise Uncovered(point, user_line(), f"{type(error).__name__}: {error}") from error
                tried.append(sympy.And(*fork.taken) if fork.taken else at_point(point))
        return paths, len(paths) == len(tried)

    @builtins.suspended()
    def _checked(self, path: _Path, fork: Fork) -> _Path:
        """Finds out now whether the kernel compiles. It need not where it has no work, as with a block of 0."""
        try:
            for call in path.calls:
                accesses(specialize(call), self._questions.target)
        except Exception:
            programs = math.prod(path.calls[0].grid)
            if value_at(programs, {symbol: fork.point(symbol) for symbol in symbols_of(programs)}) != 0:
                raise
            return _Path(sympy.And(path.condition, sympy.Eq(programs, 0)))
        return path

    @builtins.suspended()
    def _record(self, paths: list[_Path], covered: Expr) -> Launch:
        step = Launch(user_line(), [], [], [], covered)
        for index, path in enumerate(paths):
            call = self._attach(step, path.calls[0]) if path.calls else None
            step.paths.append((expr_of(path.condition), call))
            if call and (rivals := [self._alongside(step, call, *rival) for rival in path.rivals]) and any(rivals):
                step.rivals[index] = [rival for rival in rivals if rival]
        self._recorder.add(step)
        return step

    def _alongside(self, step: Launch, own: KernelCall, when: Expr, call: KernelCall) -> tuple[Expr, KernelCall] | None:
        """The rival over the step's storages, unless it needs a storage or a value that the step does not have."""
        storages = [self._recorder.storage(pointer.base, write=False) for pointer in call.pointers()]
        available = symbols_of(*own.numbers())
        if not all(s in step.storages for s in storages) or not symbols_of(when, *call.numbers()) <= available:
            return None
        numbers = map(step.storages.index, storages)
        return when, call.mapped(lambda pointer: dataclasses.replace(pointer, base=next(numbers)))

    def _attach(self, step: Launch, call: KernelCall) -> KernelCall:
        found = iter(accesses(specialize(call), self._questions.target))

        def attach(pointer: Pointer) -> Pointer:
            access = next(found) or "r"
            storage = self._recorder.storage(pointer.base, write="w" in access)
            return dataclasses.replace(pointer, base=step.use(storage, access))

        return call.mapped(attach)


def _nearest(winners: dict[tuple[Any, ...], Any], key: tuple[Any, ...], configs: list[Any]) -> Any:
    measured = [(seen, config) for seen, config in winners.items() if config in configs]
    alike = [(seen, config) for seen, config in measured if _comparable(seen, key)] or measured[:1]
    if not alike:
        return None
    best = alike[0]
    for other in alike[1:]:
        if other[1] is not best[1] and _distance(other[0], key) < _distance(best[0], key):
            best = other
    return best[1]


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
