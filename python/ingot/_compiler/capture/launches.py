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

from ingot._base.source import user_line
from ingot._compiler.capture import builtins
from ingot._compiler.capture.configs import Watched, leaves_a_trace, nearest
from ingot._compiler.capture.constexprs import Constexprs
from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.capture.tape import Launch, Op, View
from ingot._compiler.sizes.env import Fork
from ingot._compiler.sizes.exprs import Expr, expr_of, symbols_of, value_at
from ingot._compiler.sizes.space import OPEN_LIMIT, Point, Range, Space, at_point
from ingot._compiler.triton.binaries import Specialization, specializations
from ingot._compiler.triton.call import KernelCall, Pointer, Request, Traced, specialize
from ingot._compiler.triton.compiler import UNFIT, accesses, compile_kernel
from ingot._compiler.triton.eager import Winners
from ingot._compiler.triton.fake_device import Questions
from ingot._compiler.triton.intercept import Launcher, has_hooks, intercept
from ingot._compiler.triton.targets import Target
from ingot._torch.dispatch import DisableTorchFunction
from ingot.errors import ExportError

# How many paths one launch may have: where the whole range is promised, and where it is open.
_PATH_LIMIT = 128
_OPEN_PATH_LIMIT = 24


@dataclasses.dataclass
class _Path:
    """One course through a launch's own Python. `candidates` are the calls that its autotuner's other configs make."""

    condition: Expr = True
    calls: list[KernelCall] = dataclasses.field(default_factory=list)
    candidates: list[tuple[Expr, KernelCall]] = dataclasses.field(default_factory=list)
    configs: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # The model may have learnt which course this was.
    revealed: bool = False
    # What to do when it learns that later.
    reveal: Callable[[], None] = lambda: None


class Uncovered(Exception):
    """A launch cannot run at sizes that were declared."""

    def __init__(self, point: Point, source: str, reason: str) -> None:
        super().__init__(reason)
        self.point, self.source = point, source


class Launches(Launcher):
    """With `offer`, an autotuner that has no hooks takes its first config, and the rest become candidates."""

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
        # Each recorded launch's number, and how many barriers had been met by then.
        self._recorded: dict[Launch, tuple[int, int]] = {}
        self._fitting: dict[str, bool] = {}
        self._over = False
        self._constexprs = Constexprs(recorder.env, questions.target)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with intercept(self):
            try:
                yield
            finally:
                self._over = True
                for tuner, config in self._watched.items():
                    tuner.best_config = config

    def records_for(self) -> Target:
        self._questions.asked = True
        return self._questions.target

    def see_grid(self, grid: Any) -> None:
        self._path.revealed |= leaves_a_trace(grid)

    def at_run_time(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> frozenset[str]:
        return self._constexprs.at_run_time(kernel, args, kwargs)

    def compiles(self, call: KernelCall) -> Callable[[], tuple[Request, Target]]:
        """The specialization that a GPU runs when the sizes are multiples of 16."""
        path = self._path

        def look() -> tuple[Request, Target]:
            if not self._over:
                path.reveal()
            return self._specializations(call, marks=True)[0].request, self.records_for()

        return look

    @builtins.suspended()
    def _specializations(self, call: KernelCall, *, marks: bool) -> list[Specialization]:
        with DisableTorchFunction():
            placed = call.mapped(lambda pointer: dataclasses.replace(pointer, offset=_offset(pointer.base)), expr_of)
        return specializations(placed, self._env, marks=marks)

    def choose(
        self, tuner: Any, key: tuple[Any, ...], configs: list[Any], calls: Callable[[Any], list[KernelCall]]
    ) -> Any:
        """The config that won at the nearest example if it fits the target, or else the first that does."""
        self._questions.asked = True
        offered = self._offer and not has_hooks(tuner)
        winners = {} if offered else self._winners.get(tuner, {})
        config = self._first_that_fits(nearest(winners, key, configs), configs, calls)
        if offered and not self._path.revealed:
            self._path.candidates += [
                candidate for c in configs if c is not config and (candidate := self._candidate(c, calls))
            ]
        self._path.configs[tuner] = config
        return config

    def _first_that_fits(self, winner: Any, configs: list[Any], calls: Callable[[Any], list[KernelCall]]) -> Any:
        """Tries what would be packaged. A config whose specializations all fit is preferred, unless another has won."""
        passable = []
        for config in configs if winner is None else [winner, *configs]:
            try:
                made = calls(config)
            except UNFIT:
                continue
            unfit = [each for call in made for each in self._unfit(self._located(call))]
            if all(each.optional for each in unfit):
                if config is winner or not unfit:
                    return config
                passable.append(config)
        return [*passable, *configs][0]

    @builtins.suspended()
    def _unfit(self, call: KernelCall) -> list[Specialization]:
        target = self._questions.target
        found = self._specializations(call, marks=not target.is_cpu)
        for each in (each for each in found if each.request.key not in self._fitting):
            self._fitting[each.request.key] = _fits(each, target)
        return [each for each in found if not self._fitting[each.request.key]]

    def _candidate(self, config: Any, calls: Callable[[Any], list[KernelCall]]) -> tuple[Expr, KernelCall] | None:
        fork = Fork(functools.partial(self._at, self._point))
        with contextlib.suppress(Exception), self._env.forked(fork):
            (call,) = calls(config)
            return expr_of(sympy.And(*fork.taken)), self._located(call)
        return None

    @builtins.suspended()
    def _located(self, call: KernelCall) -> KernelCall:
        def located(pointer: Pointer) -> Pointer:
            tensor = self._recorder.fake(pointer.base)
            with DisableTorchFunction():
                return dataclasses.replace(pointer, base=tensor, offset=_offset(tensor))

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
                self._record([_Path(True, [call], configs=first.configs)], True)
            return
        paths, complete = self._explore(run, first)
        if len(records) > before:
            name = first.calls[0].name
            raise ExportError(f"{user_line()}: a hook of kernel {name} works on tensors at only some sizes")
        step = self._record(paths, True if complete else sympy.Or(*(path.condition for path in paths)))

        def seen() -> None:
            self._assume(first)
            step.candidates.clear()

        first.reveal = seen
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
                    reason = f"kernel {first.calls[0].name} would need more than {_PATH_LIMIT} specializations"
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
        step, follows = Launch(user_line(), [], [], [], covered), self._last_in_stream()
        step.autotuned = any(path.configs for path in paths)
        self._recorded[step] = (number := len(self._recorded)), self._questions.barriers

        def traced(call: KernelCall) -> KernelCall:
            code = call.code()
            self._questions.asked |= code.asks_for_target
            return dataclasses.replace(
                call, traced=Traced(code.digest, self._questions.asked_sm_count, number, follows)
            )

        for index, path in enumerate(paths):
            call = traced(self._attach(step, path.calls[0])) if path.calls else None
            step.paths.append((expr_of(path.condition), call))
            others = [self._alongside(step, call, *candidate) for candidate in path.candidates] if call else []
            if any(others):
                step.candidates[index] = [(other[0], traced(other[1])) for other in others if other]
        self._recorder.add(step)
        return step

    def _last_in_stream(self) -> int | None:
        """The number of the launch before, if eager would have done nothing on the GPU since."""
        last = next((record for record in reversed(self._recorder.tape.records) if not _is_idle(record)), None)
        number, barriers = self._recorded.get(last, (None, 0)) if isinstance(last, Launch) else (None, 0)
        return number if barriers == self._questions.barriers else None

    def _alongside(self, step: Launch, own: KernelCall, when: Expr, call: KernelCall) -> tuple[Expr, KernelCall] | None:
        """The candidate over the step's storages, unless it needs a storage or a value that the step does not have."""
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


def _fits(wanted: Specialization, target: Target) -> bool:
    try:
        compile_kernel(wanted.request, target)
    except Exception as error:
        if not (wanted.optional or isinstance(error, UNFIT)):
            raise
        return False
    return True


def _offset(tensor: Any) -> Expr:
    """In bytes. `warmup` may be given a dtype in place of a tensor."""
    return expr_of(tensor.storage_offset() * tensor.itemsize) if isinstance(tensor, torch.Tensor) else 0


def _is_idle(record: Any) -> bool:
    allocates = isinstance(record, Op) and record.op.namespace == "aten" and "empty" in record.op.name()
    return allocates or isinstance(record, View) or (isinstance(record, Op) and record.op.is_view)
