"""The sizes at which an entry is validated besides its examples', and the nearest ones that its programs serve."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.shapes import Dimension, Input
from ingot._compiler.eager.budget import Meter
from ingot._compiler.eager.values import Vary
from ingot._compiler.sizes.exprs import evaluate, symbols_of
from ingot._compiler.validation.judge import Case

Point = dict[Dimension, int]

# Where a size has no upper bound, so many times the example stands for one.
_OPEN_FACTOR = 4
# An odd size is the next above the example's, or above this, about half of it.
_SMALL = 128
# A size that no program serves is moved by up to this much, as it may have to be a multiple of something.
_NUDGE = 32


@dataclasses.dataclass(frozen=True)
class Wish:
    """Sizes to run an example at. It may take `share` of the budget that is left, and shrinks to fit that."""

    case: Case
    point: Point
    share: float = 1.0
    # It is wanted even if another call has had these sizes.
    again: bool = False
    vary: Vary = Vary.EVERYTHING
    # Cheaper sizes that do as well, to take before it shrinks.
    instead: Point | None = None


def show(point: Point) -> str:
    return ", ".join(f"{dimension.name} = {value}" for dimension, value in point.items() if dimension.is_size)


def key(case: Case, point: Point) -> tuple[object, ...]:
    return case.entry.name, case.example.inputs, show(case.example.point | point)


def _low(dimension: Dimension) -> int:
    return min(max(dimension.low or 0, 1), _high(dimension, 1))


def _high(dimension: Dimension, example: int) -> int:
    return _OPEN_FACTOR * max(example, dimension.low or 0, 4) + 1 if dimension.high is None else dimension.high


def _odd(dimension: Dimension, example: int) -> int:
    start = example // 2 if example > _SMALL else max(example + 1, 3)
    near = [start | 1, (example - 2) | 1, example]
    return next((n for n in near if _low(dimension) <= n <= _high(dimension, example)), example)


def wishes(case: Case, meters: list[Meter], repeats: int) -> list[Wish]:
    """The most useful first: an odd size, then the lower ends. `repeats` more calls let the state move on."""
    sizes = {dimension: n for dimension, n in case.example.point.items() if dimension.is_size}
    low, high = {d: _low(d) for d in sizes}, {d: _high(d, n) for d, n in sizes.items()}
    traces = [meter.program.trace for meter in meters if meter.program.trace.inputs == case.example.inputs]
    odd, small_odd = ({d: _odd(d, n) for d, n in start.items()} for start in (sizes, low))
    found = [Wish(case, odd, again=True, instead=small_odd), Wish(case, low, again=True)]
    found += [Wish(case, sizes, 0.25, again=True)] * repeats
    # One size alone can often reach its end where all together cannot.
    found += [Wish(case, low | {d: high[d]}, 1 / len(sizes)) for d in sizes if len(sizes) > 1]
    found.append(Wish(case, high, 0.75))
    return found + [Wish(case, {d: trace.env.point[trace.symbols[d]] for d in sizes}) for trace in traces[1:]]


def around(wish: Wish, values: set[int]) -> Iterator[Wish]:
    """Each size just above each value, which is where a block of that size stops covering it."""
    for dimension in wish.point:
        for value in sorted(values):
            if _low(dimension) < value + 1 < _high(dimension, wish.case.example.point[dimension]):
                yield Wish(wish.case, wish.point | {dimension: value + 1}, 0.5)


class Served:
    """Finds which of an entry's programs a call would run."""

    def __init__(self, meters: list[Meter]) -> None:
        self.meters = meters

    def _admitted(self, example: Example, points: list[Point]) -> list[Meter | None]:
        found: list[Meter | None] = [None] * len(points)
        for meter in self.meters:
            trace = meter.program.trace
            if not _same_form(trace.inputs, example):
                continue
            inside = trace.admitted(example, points)
            found = [known or (meter if admitted else None) for known, admitted in zip(found, inside, strict=True)]
        return found

    def meter(self, example: Example) -> Meter | None:
        return self._admitted(example, [example.point])[0]

    def meter_for(self, example: Example) -> Meter:
        """For a call that is known to be served."""
        alike = (meter for meter in self.meters if _same_form(meter.program.trace.inputs, example))
        return self.meter(example) or next(alike)

    def near(self, example: Example, wanted: Point) -> Iterator[tuple[Point, Meter]]:
        """Served sizes on the way from the wanted ones to the example's, about halving the distance each time."""
        while True:
            nudged = [
                example.point | {d: n + max(-step, min(step, example.point[d] - n)) for d, n in wanted.items()}
                for step in range(_NUDGE + 1)
            ]
            points = [tied for point in nudged for tied in (point, *self._tied(example, point))]
            pairs = zip(points, self._admitted(example, points), strict=True)
            yield from [(point, meter) for point, meter in pairs if meter][:1]
            if all(example.point[d] == n for d, n in wanted.items()):
                return
            wanted = {d: example.point[d] + int((n - example.point[d]) / 2) for d, n in wanted.items()}

    def _tied(self, example: Example, point: Point) -> Iterator[Point]:
        """With each size that the model ties to others following those."""
        for trace in [m.program.trace for m in self.meters if _same_form(m.program.trace.inputs, example)][:1]:
            numbers = {symbol: point[dimension] for dimension, symbol in trace.symbols.items()}
            rules = {d: rule for d, s in trace.symbols.items() if (rule := trace.env.replace(s)) != s}
            if rules and all(symbols_of(rule) <= numbers.keys() for rule in rules.values()):
                yield point | {dimension: int(evaluate(rule, numbers)) for dimension, rule in rules.items()}


def _same_form(inputs: tuple[Input, ...], example: Example) -> bool:
    """A trace may have had to fix an int or a float that the example leaves free."""
    triples = zip(inputs, example.inputs, example.leaves, strict=True)
    return all(a == b or (a.kind == b.kind != "tensor" and a.value == leaf) for a, b, leaf in triples)
