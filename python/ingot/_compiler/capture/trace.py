"""One trace of the model, at one point of its declared sizes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sympy
import torch

from ingot._base.source import user_line
from ingot._compiler.capture import builtins, counts, helion, methods
from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.bodies import traced_through
from ingot._compiler.capture.collectives import reads_stored_rank, watching_rank
from ingot._compiler.capture.decisions import Decisions
from ingot._compiler.capture.execute import Execution
from ingot._compiler.capture.functions import Functions
from ingot._compiler.capture.given import Given
from ingot._compiler.capture.launches import Launches
from ingot._compiler.capture.loops import Loops
from ingot._compiler.capture.reach import Reach, unrecorded
from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.capture.rewrite import Rewriter
from ingot._compiler.capture.shapes import Dimension, Input, Size
from ingot._compiler.capture.state import Revised, State
from ingot._compiler.capture.strided import InputLayouts
from ingot._compiler.capture.tape import Layout, Op, Read, Storage
from ingot._compiler.capture.trees import flatten_result
from ingot._compiler.capture.weights import Weight, Weights
from ingot._compiler.kernels import cpu_order
from ingot._compiler.sizes.env import Condition, SizeEnv
from ingot._compiler.sizes.exprs import Expr, evaluate, expr_of, symbols_of, value_at
from ingot._compiler.triton import fake_device
from ingot._compiler.triton.eager import EagerLauncher, Winners
from ingot._compiler.triton.targets import Target
from ingot._torch.dispatch import (
    AutoDispatchBelowAutograd,
    DisableAutocast,
    DisablePythonDispatcher,
    DisableTorchFunction,
    disable_current_modes,
    expanded_by,
)
from ingot._torch.fake import without_gpu
from ingot._torch.plain import plain_python
from ingot._torch.seeding import seedings
from ingot._torch.symbols import as_written
from ingot._torch.tensors import physical_order
from ingot.errors import ExportError


@dataclasses.dataclass
class Subject:
    """What all traces of one entry share. `launcher` runs kernels where the examples' tensors are."""

    function: Callable[..., Any]
    weights: Weights
    rewriter: Rewriter
    launcher: EagerLauncher
    state: State
    phase: int = 0
    # The values read while tracing each example, in order, to steer traces at sizes that have no data.
    readings: dict[int, dict[int, Any]] = dataclasses.field(default_factory=dict)
    # None where tracing cannot start again, so that every Python loop is unrolled.
    decisions: Decisions | None = None
    # The package is for the CPU device alone, so its programs need suit no other.
    for_cpu: bool = False

    @property
    def reach(self) -> Reach:
        return self.state.reach


def _dense_strides(example: torch.Tensor, sizes: list[Any]) -> tuple[Any, ...]:
    """Row-major, unless the example's axes lie in another order."""
    order = list(range(example.ndim))
    if not example.is_contiguous() and 0 not in example.stride():
        order = physical_order(example)[0]
    strides: list[Any] = [1] * example.ndim
    step: Any = 1
    for axis in reversed(order):
        strides[axis], step = step, step * torch.sym_max(sizes[axis], 1)
    return tuple(strides)


class Trace:
    """After `run`: `tape` is the program, and `env.conditions` is what it assumes. After a failure, only the latter."""

    def __init__(
        self, subject: Subject, example: Example, inputs: tuple[Input, ...], point: dict[Dimension, int]
    ) -> None:
        self.subject, self.example, self.inputs = subject, example, inputs
        self.env = SizeEnv()
        self.recorder = Recorder(self.env, subject.weights, subject.rewriter)
        self.tape = self.recorder.tape
        self.symbols: dict[Dimension, sympy.Symbol] = {}
        self.ranges: dict[Dimension, tuple[int | None, int | None]] = {}
        # The symbol of each float input, with that input's number.
        self.floats: dict[sympy.Symbol, int] = {}
        self.layouts: list[Layout | None] = []
        self.results: list[Any] = []
        self.result_tree: Any = None
        self.portable = True
        # The inputs whose strides decided what the model does.
        self.exact: set[int] = set()
        # What the call adds to the dicts among its arguments.
        self.added_keys: list[str] = []
        self.next_phase = subject.phase
        # The weights that the call assigns, but that no call was known to read.
        self.dropped: set[Weight] = set()
        # Where Python's state has phases: the one that this trace is for, and the one that it leaves.
        self.phase: tuple[int, int] | None = None
        # The symbol of each count that the call finds, and what the call leaves in those of the next phase.
        self.counts: dict[Dimension, sympy.Symbol] = {}
        self.next_counts: list[Expr] = []
        self._numbers: dict[Dimension, Any] = {}
        self._values: dict[sympy.Symbol, Any] = {}
        self._execution: Execution | None = None
        self._declare({dimension: value for dimension, value in point.items() if not dimension.is_count})
        self._declare_counts(point)

    def _declare(self, point: dict[Dimension, int]) -> None:
        """Size 0 gets traces of its own: allowing for it would put max(1, n) into every stride of the usual one."""
        empty = any(value == 0 and dimension.is_size for dimension, value in point.items())
        for index, (dimension, value) in enumerate(point.items()):
            low, high = dimension.low, dimension.high
            if dimension.is_size and value == 0:
                low = high = 0
            elif dimension.is_size and not empty:
                low = max(low or 0, 1)
            number = self.env.declare(f"s{index}", value, low, high)
            self.symbols[dimension], self.ranges[dimension] = as_written(number), (low, high)
            self._numbers[dimension] = value if low is not None and low == high else number
            self._values[as_written(number)] = self.example.point[dimension]

    def _declare_counts(self, point: dict[Dimension, int]) -> None:
        """Where `point` has no value for one, it has the value that an earlier trace left."""
        for left in self.subject.state.phases[self.subject.phase].counts:
            dimension = Dimension(left.path, left.count.low, None, is_size=False, is_count=True)
            value = point.get(dimension, left.example)
            self._numbers[dimension] = self.env.declare(f"c{left.count.index}", value, dimension.low, None)
            self.counts[dimension] = as_written(self._numbers[dimension])
            self.ranges[dimension], self._values[self.counts[dimension]] = (dimension.low, None), value

    @property
    def variables(self) -> dict[Dimension, sympy.Symbol]:
        """All that selects a variant within a phase: sizes, integer inputs and counts."""
        return self.symbols | self.counts

    def _size(self, size: int | Size) -> Any:
        return size if isinstance(size, int) else size.scale * self._numbers[size.dimension] + size.offset

    def _leaf(self, index: int, spec: Input, example: Any) -> Any:
        if spec.kind == "tensor":
            sizes = [self._size(size) for size in spec.sizes]
            return self.recorder.add_input(Layout(example.dtype, tuple(sizes), _dense_strides(example, sizes)), index)
        if spec.kind == "float" and spec.value is None:
            number = self.env.unknown(real=True)
            self._values[expr_of(number)], self.floats[expr_of(number)] = example, index
            self.recorder.add(Read("", [], [], [expr_of(number)]))
            return number
        return self._size(spec.value) if isinstance(spec.value, Size) else spec.value

    def run(self, target: Target, winners: Winners) -> None:
        recorder, subject = self.recorder, self.subject
        promised = {symbol for dimension, symbol in self.symbols.items() if dimension.promised}
        self.env.oracle = self._example_value
        python = subject.reach.installed(contents := subject.state.phases[subject.phase].contents)
        with without_gpu(), fake_device.answers(target) as questions, python:
            leaves = [self._leaf(i, *pair) for i, pair in enumerate(zip(self.inputs, self.example.leaves, strict=True))]
            self.layouts = [Layout.of(leaf) if isinstance(leaf, torch.Tensor) else None for leaf in leaves]
            args, kwargs = self.example.arrange(leaves)
            given, layouts = Given([*args, *kwargs.values()]), InputLayouts(recorder, self.example.leaves)
            on_host = None if subject.launcher.target.is_cpu else self._is_on_host
            loops = Loops(recorder, subject.state, subject.decisions)
            with (
                plain_python("cuda", subject.launcher.device.type),
                expanded_by(subject.rewriter.expansions),
                seedings() as reseeded,
                watching_rank(recorder),
                cpu_order.as_on_cpu_if(
                    lambda: subject.launcher.target.is_cpu and questions.about(lambda t: t.is_cpu)()
                ),
                Launches(recorder, questions, promised, winners, offer=subject.launcher.defer).recording(),
                helion.Kernels(self.env, subject.launcher.device).traced(),
                traced_through(subject.rewriter.on_host),
                recorder.fake_mode,
                recorder,
                Functions(recorder, subject.rewriter, subject.state, layouts, loops, on_host),
            ):
                if self.counts:
                    counts.put_in(contents, [self._numbers[dimension] for dimension in self.counts])
                result = self._call(args, kwargs, loops)
                self._confirm_guesses()
                self.result_tree = flatten_result(result, self.results)
                # A weight that is returned untouched is read too.
                self.results[:] = [recorder.fake(x) if isinstance(x, torch.Tensor) else x for x in self.results]
                self.exact, self.added_keys = layouts.exact(), given.added_keys(result)
                self.next_phase, stores, left = subject.state.after_call(recorder, subject.phase, self._state_after)
                self.next_counts = [each.expr for each in left]
                self.dropped = subject.state.stores.record(recorder, stores, self.results)
                self.tape.outputs = [recorder.value(leaf) for leaf in self.results if isinstance(leaf, torch.Tensor)]
            for copy in layouts.copies:
                copy.guard(recorder)
        ops = (record.op for record in self.tape.all_records() if isinstance(record, Op))
        if reseeded and any(torch.Tag.nondeterministic_seeded in op.tags for op in ops):
            raise ExportError(
                f"{reseeded[0]}: the model sets the random state and draws from it, which a package cannot repeat; "
                "draw fixed numbers once into a buffer, or seed the package with manual_seed"
            )
        recorder.asked_rank |= reads_stored_rank(subject.reach.names(), subject.reach.values())
        self.env.oracle = self._execution = None
        self.portable = not questions.asked

    def _call(self, args: Any, kwargs: Any, loops: Loops) -> Any:
        subject, decisions = self.subject, self.subject.decisions
        plain = decisions is not None and decisions.plain_truths
        try:
            with (
                builtins.symbolic(subject.reach.entered, **loops.builtins()),
                methods.plain_truths(plain),
                loops.open,
            ):
                return subject.function(*args, **kwargs)
        except Exception as error:
            if "not SymBool" in str(error) and decisions and not plain:
                decisions.plain_truths = subject.state.must_revise = True
            if subject.state.must_revise:
                raise Revised from None
            raise

    def _has_example_sizes(self) -> bool:
        return all(self._values[symbol] == size for symbol, size in self.env.point.items())

    def _confirm_guesses(self) -> None:
        """A loop is unrolled after all if the example itself fails a check of a value that was guessed inside it."""
        env = self.env
        doubts = [(c, symbols) for c in env.conditions if (symbols := symbols_of(c.expr)) & env.guessed.keys()]

        def check(step: Read, numbers: dict[sympy.Symbol, Any]) -> None:
            for condition, symbols in doubts:
                last = max(symbols, key=list(env.var_to_range).index) if symbols & set(step.symbols) else None
                if last in step.symbols and not value_at(condition.expr, numbers):
                    env.guessed[min(symbols & env.guessed.keys(), key=str)](
                        f"{condition.source} needs a value that is read"
                    )

        if doubts and self._has_example_sizes():
            self._execute(check)

    def _is_on_host(self, tensor: torch.Tensor) -> bool:
        origin = self.recorder.outermost(tensor).origin
        if not isinstance(origin, Weight):
            return origin is not None and bool(self.example.leaves[origin].is_cpu)
        # What an earlier call has assigned may be anywhere.
        assigned = self.subject.phase != 0 and origin in self.subject.state.stores.assigned
        with unrecorded():
            return origin.tensor.is_cpu and not assigned

    def assumed(self) -> list[Condition]:
        """What tracing and lowering took for granted."""
        found = list(self.env.conditions)
        noted = {condition.expr for condition in found}
        found += [Condition(guard.expr, "") for guard in self.env.guards if guard.expr not in noted]
        # PyTorch can narrow the range of a value that is read without recording a check.
        for symbol in (s for s in self._read() if s.is_integer):
            found += [Condition(end, "") for end in self.env.ends(symbol) if end not in noted]
        return found

    def conditions(self) -> list[Condition]:
        """All that a call must meet: what was assumed, and the limits of launches that cover only some sizes."""
        limits = [Condition(step.covered, step.source) for step in self.tape.launches() if step.covered is not True]
        return [*self.assumed(), *limits, *(limit for limit in self.env.limits if limit.expr is not sympy.true)]

    def admits(self, example: Example) -> bool:
        return bool(self.admitted(example, [example.point])[0])

    def admitted(self, example: Example, points: list[dict[Dimension, int]]) -> np.ndarray:
        """Whether the ranges and conditions hold for the example at each of these sizes."""
        numbers: dict[sympy.Symbol, Any] = {
            s: np.array([point[d] for point in points]) for d, s in self.symbols.items()
        }
        inside = np.ones(len(points), dtype=bool)
        for dimension, symbol in self.symbols.items():
            sizes, (low, high) = numbers[symbol], self.ranges[dimension]
            inside &= (low is None or sizes >= low) & (high is None or sizes <= high)
        numbers |= {symbol: example.leaves[index] for symbol, index in self.floats.items()}
        for check in dict.fromkeys(condition.expr for condition in self.conditions()):
            if inside.any() and symbols_of(check) <= numbers.keys():
                inside &= evaluate(check, numbers) != 0
        return inside

    def _read(self) -> list[sympy.Symbol]:
        """The values that the model reads, in order."""
        return [s for s in self.env.var_to_range if s not in self.env.point and s not in self.env.counters]

    def _example_value(self, symbol: sympy.Symbol) -> Any:
        if symbol in self._values:
            return self._values[symbol]
        unknown = self._read()
        known = self.subject.readings.setdefault(id(self.example), {})
        if unknown.index(symbol) not in known:
            values = self._so_far().numbers
            known.update({i: values[s] for i, s in enumerate(unknown) if s in values})
        if unknown.index(symbol) not in known:
            raise ExportError("a body of torch.cond, torch.while_loop or scan branches on a value that it reads")
        return known[unknown.index(symbol)]

    def _real_input(self, storage: Storage) -> torch.Tensor:
        """The example's tensor for an input of the tape, copied if the tape writes it."""
        origin, state = storage.origin, self.subject.state.phases[self.subject.phase].values
        given = state.get(origin, origin.tensor) if isinstance(origin, Weight) else self.example.leaves[origin]
        return given.detach().to(self.subject.launcher.device, copy=storage.written)

    def _execute(self, *on_read: Any, earlier: Execution | None = None) -> Execution:
        with DisableTorchFunction(), disable_current_modes(), builtins.suspended(), really():
            if (execution := earlier) is None or not execution.follow(self._real_input):
                inputs = list(map(self._real_input, self.tape.inputs))
                execution = Execution(self.tape, inputs, dict(self._values), self.subject.launcher, *on_read)
            execution.finish()
        return execution

    def _so_far(self) -> Execution:
        """Each read goes on from the last, or a model with many would take time in their square."""
        earlier, self._execution = self._execution, None
        try:
            self._execution = self._execute(earlier=earlier)
        except Exception as error:
            if self._has_example_sizes():
                raise
            raise ExportError(
                f"{user_line()}: the model branches on a value that it reads, and the example's values do not fit "
                "these sizes; add an example that has them, or narrow the range in dynamic_shapes"
            ) from error
        return self._execution

    def _state_after(self) -> dict[Weight, torch.Tensor]:
        """What the example's call leaves in the weights that it writes."""
        tensors, inputs = self._execute().tensors, self.tape.inputs
        written = {s.origin: tensors[s.owner] for s in inputs if s.written and isinstance(s.origin, Weight)}
        return self.subject.state.phases[self.subject.phase].values | written


@contextlib.contextmanager
def really() -> Iterator[None]:
    """Leaves the tracing set-up for a moment, to compute on real tensors."""
    with DisablePythonDispatcher(), DisableAutocast(), AutoDispatchBelowAutograd():
        yield
