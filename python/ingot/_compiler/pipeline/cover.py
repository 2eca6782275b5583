"""Traces an entry again and again, at sizes that no earlier trace covers, until its declared range is covered."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
import sympy

from ingot._base.source import failing_line, outside_model
from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.launches import Uncovered
from ingot._compiler.capture.shapes import Dimension, Input, Size
from ingot._compiler.capture.state import REMEDY
from ingot._compiler.capture.trace import Subject, Trace
from ingot._compiler.compile import compile_trace
from ingot._compiler.plan.program import Program, Unsupported
from ingot._compiler.sizes.exprs import Expr, evaluate, symbols_of, value_at
from ingot._compiler.sizes.space import OPEN_LIMIT, Range, Space
from ingot._compiler.triton.eager import Winners
from ingot._compiler.triton.targets import Target
from ingot.errors import ExportError

_VARIANT_LIMIT = 64
# Where the range is open, this many further traces are tried.
_OPEN_TRACES = 6
# Traces in a row that each serve one value of a size, and so many values in all, show that the code fixes that size.
_FIXED_TRACES = 8
_INDEX_LIMIT = 2**31 - 1
# How far from 0 a count is followed.
_COUNT_LIMIT = 2**60

Sizes = dict[Dimension, int]


def _show(point: Sizes) -> str:
    return ", ".join(f"{dimension.name} = {value}" for dimension, value in point.items())


def _with_fixed_scalars(example: Example) -> Example:
    """The example with each int and float that `dynamic_shapes` does not name held at its value."""

    def free(spec: Input) -> bool:
        return spec.kind == "float" or (isinstance(spec.value, Size) and not spec.value.dimension.is_size)

    pairs = zip(example.inputs, example.leaves, strict=True)
    inputs = tuple(dataclasses.replace(spec, value=leaf) if free(spec) else spec for spec, leaf in pairs)
    point = {dimension: value for dimension, value in example.point.items() if dimension.is_size}
    return dataclasses.replace(example, inputs=inputs, point=point)


@dataclasses.dataclass
class Cover:
    subject: Subject
    target: Target
    winners: Winners
    optimize: bool
    progress: Callable[[str], None]
    programs: list[Program] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def run(self, examples: list[Example]) -> None:
        for example in examples:
            self._add_example(example)
        for trace, example in itertools.product([program.trace for program in self.programs], examples):
            if trace.inputs == example.inputs and trace.admits(example):
                trace.env.examples.append({symbol: example.point[d] for d, symbol in trace.symbols.items()})
        for inputs in dict.fromkeys(program.trace.inputs for program in list(self.programs)):
            self._explore([program.trace for program in self.programs if program.trace.inputs == inputs])

    def _build(self, trace: Trace) -> None:
        sizes = _show({dimension: trace.env.point[symbol] for dimension, symbol in trace.variables.items()})
        with outside_model():
            self.progress(f"tracing {sizes}")
            trace.run(self.target, self.winners)
            _refuse_if_fixed(trace)
            self.progress(f"lowering {sizes}")
            self.programs.append(compile_trace(trace, self.target, optimize=self.optimize))

    def _serves(self, example: Example) -> bool:
        return any(p.trace.inputs == example.inputs and p.trace.admits(example) for p in self.programs)

    def _add_example(self, example: Example) -> None:
        """Starts from sizes of at least 2 and scalars that vary, and gives that up only where the model insists."""
        fixed = _with_fixed_scalars(example)
        general = {d: max(n, min(2, d.high or 2)) if d.is_size else n for d, n in example.point.items()}
        attempts = [(example, general), (example, example.point), (fixed, fixed.point)]
        attempts = [
            a for i, a in enumerate(attempts) if all((a[0].inputs, a[1]) != (b[0].inputs, b[1]) for b in attempts[:i])
        ]
        for index, (version, point) in enumerate(attempts):
            if self._serves(example) or self._serves(fixed):
                return
            trace = Trace(self.subject, version, version.inputs, point)
            try:
                self._build(trace)
            except Exception as error:
                if index == len(attempts) - 1 or isinstance(error, Unsupported | Uncovered | _Fixed):
                    raise _explained(error, trace, "") from error
                continue
            if version is fixed and fixed.inputs != example.inputs:
                self.notes.append(
                    "the int and float inputs are fixed at the example's values: the model needs plain numbers"
                )

    def _explore(self, traces: list[Trace]) -> None:
        first = traces[0]
        names = {dimension: sympy.Symbol(f"s{i}", integer=True) for i, dimension in enumerate(first.variables)}
        regions = [_region(trace, names) for trace in traces]
        extra, held = 0, set[tuple[Dimension, int]]()
        while (point := _next_point(first, names, regions)) is not None:
            promised = all(dimension.promised or not dimension.is_size for dimension in point)
            example = min((t.example for t in traces), key=lambda e: sum(abs(e.point[d] - point[d]) for d in e.point))
            trace = Trace(self.subject, example, first.inputs, point)
            fixed = max(collections.Counter(dimension for dimension, _ in held).values(), default=0)
            if len(regions) >= _VARIANT_LIMIT or fixed >= _FIXED_TRACES or (extra >= _OPEN_TRACES and not promised):
                self._give_up(traces[-1], point, promised)
                return
            try:
                self._build(trace)
                traces.append(trace)
            except Exception as error:
                empty = any(value == 0 and dimension.is_size for dimension, value in point.items())
                # The model itself may fail at a count that no call reaches, or that it has no room for.
                beyond = _moves_a_count(point, traces) and not isinstance(error, ExportError)
                if promised and not empty and not beyond:
                    raise _explained(error, trace, f" at {_show(point)}, inside the declared range") from error
                self.notes.append(f"refused at run time, since {_explained(error, trace, f' at {_show(point)}')}")
            extra += 1
            held = held | now if (now := _held_sizes(trace)) else set()
            regions.append(_region(trace, names))

    def _give_up(self, last: Trace, point: Sizes, promised: bool) -> None:
        numbers = {symbol: point[dimension] for dimension, symbol in last.variables.items()}
        known = [c for c in last.assumed() if c.source and symbols_of(c.expr) <= numbers.keys()]
        lines = ", ".join(dict.fromkeys(c.source for c in known if not value_at(c.expr, numbers))) or "the model"
        reason = f"the code at {lines} takes another course for too many sizes, such as {_show(point)}"
        if promised:
            raise _uncovered(last, reason)
        self.notes.append(f"some sizes are refused at run time: {reason}")


def _moves_a_count(point: Sizes, traces: list[Trace]) -> bool:
    return any(point[dimension] != traces[0].env.point[symbol] for dimension, symbol in traces[0].counts.items())


class _Fixed(ExportError):
    """No other trace can do better."""


def _uncovered(trace: Trace, reason: str) -> _Fixed:
    loops = dict.fromkeys(trace.subject.decisions.unrolled.values() if trace.subject.decisions else ())
    return _Fixed(
        f"the declared range cannot be covered: {reason}. Narrow the range in dynamic_shapes, or keep the size "
        "symbolic there: its text, its hash, a NumPy array of it and most uses of its `range` need a plain number."
        + "".join(f" The loop at {line} is unrolled, since {why}." for line, why in loops)
    )


def _refuse_if_fixed(trace: Trace) -> None:
    """Where code took a size as a plain number, it does so at every size that gets there, and each needs a variant."""
    for expr, line, _ in trace.env.fixed:
        for dimension in (d for d, symbol in trace.counts.items() if symbols_of(expr) == {symbol}):
            if (
                len(np.unique(evaluate(expr, {trace.counts[dimension]: np.arange(1, OPEN_LIMIT, 997)})))
                > _VARIANT_LIMIT
            ):
                raise _Fixed(
                    f"the model keeps a count in Python ({dimension.name!r}), and the code at {line or 'the model'} "
                    f"needs it as a plain number; {REMEDY}"
                )
    promised = {symbol: d for d, symbol in trace.symbols.items() if d.promised and d.is_size}
    for expr, line, position in trace.env.fixed if len(promised) == sum(d.is_size for d in trace.symbols) else ():
        for symbol in symbols_of(expr) & promised.keys():
            dimension, (low, high) = promised[symbol], trace.ranges[promised[symbol]]
            assert low is not None and high is not None
            sizes = np.arange(max(low, 2), min(high, low + OPEN_LIMIT) + 1)
            numbers = {s: np.full_like(sizes, value) for s, value in trace.env.point.items()} | {symbol: sizes}
            arrives = np.ones(len(sizes), dtype=bool)
            for condition in trace.env.conditions[:position]:
                if symbols_of(condition.expr) <= numbers.keys():
                    arrives &= evaluate(condition.expr, numbers) != 0
            values = len(np.unique(np.broadcast_to(evaluate(expr, numbers), sizes.shape)[arrives]))
            if values > (_FIXED_TRACES + 1 if values == arrives.sum() else _VARIANT_LIMIT):
                reason = f"the code at {line or 'the model'} takes another course for too many sizes"
                at = _show({dimension: int(sizes[arrives][-1])})
                raise _uncovered(trace, f"{reason}, such as {at}, since it needs {dimension.name} as a plain number")


def _held_sizes(trace: Trace) -> set[tuple[Dimension, int]]:
    """The sizes that the trace's conditions hold to the one value, of 2 or more, at which it was made."""
    equalities = [condition.expr for condition in trace.assumed() if isinstance(condition.expr, sympy.Eq)]
    return {
        (dimension, value)
        for dimension, symbol in trace.variables.items()
        for equality in equalities
        if (value := trace.env.point[symbol]) > 1 and symbols_of(equality) == {symbol}
        if not evaluate(equality, {symbol: value + np.arange(1, 65)}).any()
    }


def _explained(error: Exception, trace: Trace, where: str) -> ExportError:
    if isinstance(error, Uncovered):
        point = {dimension: error.point[s] for dimension, s in trace.variables.items() if s in error.point}
        return ExportError(
            f"{error.source}: the launch cannot run at {_show(point)}, inside the declared range: {error}"
        )
    if isinstance(error, ExportError):
        return ExportError(f"{error}{where and f' (found{where})'}")
    # An error from PyTorch's C++ ends with a dump of the native stack.
    reason = str(error).partition("\nException raised from")[0]
    return ExportError(f"{failing_line(error) or 'the model'}: tracing fails{where}: {type(error).__name__}: {reason}")


def _region(trace: Trace, names: dict[Dimension, sympy.Symbol]) -> Expr:
    """The sizes that would take this trace's course. Indexing beyond 32 bits is followed only where it is promised."""
    renamed = {symbol: names[dimension] for dimension, symbol in trace.variables.items()}
    bounded = {symbol for dimension, symbol in trace.symbols.items() if dimension.promised}
    terms = [
        c.expr
        for c in trace.assumed()
        if symbols_of(c.expr) <= renamed.keys() and (symbols_of(c.expr) <= bounded or not c.expr.has(_INDEX_LIMIT))
    ]
    terms = [term.xreplace(renamed) for term in terms]
    for dimension, (low, high) in trace.ranges.items():
        terms += [rel(names[dimension], end) for end, rel in ((low, sympy.Ge), (high, sympy.Le)) if end is not None]
    return sympy.And(*terms)


def _next_point(first: Trace, names: dict[Dimension, sympy.Symbol], regions: list[Expr]) -> Sizes | None:
    if not names:
        return None
    hint = {names[dimension]: first.env.point[symbol] for dimension, symbol in first.variables.items()}
    ranges = {
        name: Range(d.low or 0, max(OPEN_LIMIT, hint[name]) if d.high is None else d.high)
        if d.is_size
        else Range(hint[name], hint[name])
        for d, name in names.items()
    }
    ranges |= {names[d]: Range(-_COUNT_LIMIT if d.low is None else d.low, _COUNT_LIMIT) for d in first.counts}
    space = Space(ranges, hint, regions)
    renamed = {symbol: names[dimension] for dimension, symbol in first.symbols.items()}
    for dimension, symbol in first.symbols.items():
        # Where the model ties an open size to others, other combinations are not the model's to run.
        tied = first.env.replace(symbol)
        if (
            tied != symbol
            and not dimension.promised
            and symbols_of(tied) <= renamed.keys()
            and hint[names[dimension]] > 1
        ):
            space.tie(names[dimension], tied.xreplace(renamed))
    for name, span in ranges.items():
        space.remove(sympy.Or(name < span.low, name > span.high))
    for region in regions:
        space.remove(region)
    point = space.pick()
    return None if point is None else {dimension: point[name] for dimension, name in names.items()}
