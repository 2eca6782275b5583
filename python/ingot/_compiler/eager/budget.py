"""How much validation may do beyond the examples. Work is counted and priced at fixed rates, never timed, so a
loaded machine checks exactly what an idle one does."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch

from ingot._compiler.capture.tape import Tape
from ingot._compiler.capture.weights import Weight
from ingot._compiler.eager import kernels
from ingot._compiler.plan import steps
from ingot._compiler.plan.program import Program
from ingot._compiler.sizes.exprs import Expr, expr_of, symbols_of, value_at
from ingot._compiler.triton.call import KernelCall

# Prices in seconds. An op of the model costs the first when it is traced and written, and the second when it is run.
_TRACED_OP, _EAGER_OP = 1.2e-3, 6e-5
_WRITTEN_BYTE = 1 / 1.5e9
_LAUNCH = 1e-3


class _Rates(NamedTuple):
    """The prices of a byte of a tensor, and of a floating-point operation."""

    byte: float
    flop: float


_GPU = _Rates(1 / 300e9, 1 / 30e12)
_EAGER = {"cpu": _Rates(1 / 4e9, 1 / 20e9), "cuda": _GPU}
_PACKAGE = {"cpu": _Rates(1 / 500e6, 1 / 4e9), "cuda": _GPU}
# Comparing passes this many times over an output, and making an input over that.
_PASSES = 8
# A run with shadows costs as much as this many without.
SHADOWED = 4
_SHARE = 0.2
# For any model. An export that opens a GPU, and tunes on it, takes longer.
_LEAST, _LEAST_ON_GPU = 0.15, 1.0
# However large the model, there is room for an odd size and for the lower ends.
_LEAST_CALLS = 2.2
# A call may hold this many tensors like its largest at once. On the host it may take this many bytes.
_ALIVE, _HOST_MEMORY = 12, 2 << 30


def _tapes(tape: Tape) -> Iterator[Tape]:
    yield tape
    for record in tape.records:
        for body in vars(record).values():
            if isinstance(body, Tape):
                yield from _tapes(body)


@dataclasses.dataclass(frozen=True)
class Work:
    """Of one call. `edge` is the bytes of its inputs and outputs, and `largest` those of its largest new tensor."""

    ops: int
    bytes: float
    flops: float
    # The bytes given to the model's own kernels, and the operations of their matmuls.
    launched: float
    dots: float
    edge: float
    state: float
    largest: float

    def eager(self, device: str) -> float:
        """Making the inputs, and running the model on them."""
        kind = torch.device(device).type
        launched = self.launched * (_PACKAGE[kind].byte - _EAGER[kind].byte) + self.dots * _PACKAGE[kind].flop
        return self.ops * _EAGER_OP + self._run(_EAGER[kind]) + launched + self.state * _EAGER["cpu"].byte

    def package(self, device: str) -> float:
        """Running the package, and comparing."""
        kind = torch.device(device).type
        compared = _PASSES * self.edge * _EAGER[kind].byte + 3 * self.state * _EAGER["cpu"].byte
        return self._run(_PACKAGE[kind]) + self.dots * _PACKAGE[kind].flop + compared

    def _run(self, rates: _Rates) -> float:
        return self.bytes * rates.byte + self.flops * rates.flop

    def fits(self, device: str) -> bool:
        room = _HOST_MEMORY if device == "cpu" else torch.cuda.mem_get_info(device)[0] / 2
        return _ALIVE * self.largest <= room


class Meter:
    """Counts a program's work at any sizes."""

    def __init__(self, program: Program) -> None:
        self.program, tape = program, program.trace.tape
        self.ops = sum(len(inner.records) for inner in _tapes(tape))
        self.weights = {s.origin for s in tape.inputs if isinstance(s.origin, Weight)}
        owned = [
            s
            for inner in _tapes(tape)
            for s in dict.fromkeys(inner.storages.values())
            if not isinstance(s.origin, Weight)
        ]
        self._tensors = collections.Counter(_factors(storage.owner.layout) for storage in owned)
        edges = [*(s.owner for s in tape.inputs if not isinstance(s.origin, Weight)), *tape.outputs]
        self._edges = collections.Counter(_factors(value.layout) for value in edges)
        self._flops: collections.Counter[tuple[Expr, ...]] = collections.Counter()
        self._launches: collections.Counter[tuple[bool, tuple[Expr, ...]]] = collections.Counter()
        for step in (step for block in steps.blocks(program.steps) for step in block):
            if isinstance(step, steps.Template | steps.Launch) and step.flops is not None:
                self._flops[step.flops,] += 1
            elif isinstance(step, steps.Launch) and not step.generated:
                call = next((call for _, call in step.paths if isinstance(call, KernelCall)), None)
                if call is not None and not kernels.is_ours(call, "ingot._compiler.kernels."):
                    self._launches[kernels.has_dot(call), tuple(o.buffer.bytes for o in step.operands)] += 1

    def at(self, point: dict[Any, int]) -> Work:
        numbers = {symbol: point[dimension] for dimension, symbol in self.program.trace.symbols.items()}
        # A size that is read from a tensor is taken to be as large as the largest that is known.
        unknown = max([*(n for d, n in point.items() if d.is_size), 64])
        known: dict[Expr, float] = {}

        def value(expr: Expr) -> float:
            if not isinstance(expr, sympy.Basic):
                return float(expr)
            if expr not in known:
                known[expr] = abs(value_at(expr, {s: numbers.get(s, unknown) for s in symbols_of(expr)}))
            return known[expr]

        def total(counted: collections.Counter[tuple[Expr, ...]]) -> float:
            return sum(count * math.prod(map(value, factors)) for factors, count in counted.items())

        launches = [(count, dot, sum(map(value, sizes))) for (dot, sizes), count in self._launches.items()]
        return Work(
            self.ops,
            2 * total(self._tensors) + sum(weight.tensor.nbytes for weight in self.weights),
            total(self._flops),
            sum(count * size for count, _, size in launches),
            sum(count * _dot_flops(size) for count, dot, size in launches if dot),
            total(self._edges),
            sum(weight.tensor.nbytes for weight in self.weights if weight.state),
            max((math.prod(map(value, factors)) for factors in self._tensors), default=0),
        )


def _factors(layout: Any) -> tuple[Expr, ...]:
    return layout.dtype.itemsize, *map(expr_of, layout.sizes)


def _dot_flops(bytes_given: float) -> float:
    """Of a user's kernel with a matmul only the operands are known. They are taken for those of a square one."""
    return float((bytes_given / 4) ** 1.5)


def launch_price(call: KernelCall, device: str) -> float:
    size = kernels.bytes_given(call)
    rates = _PACKAGE[torch.device(device).type]
    return _LAUNCH + size * rates.byte + kernels.has_dot(call) * _dot_flops(size) * rates.flop


@dataclasses.dataclass
class Budget:
    """In seconds, at the prices above."""

    left: float = math.inf

    def grant(self, meters: list[Meter], examples: float, one_call: float, spent: float, *, on_gpu: bool) -> None:
        """A share of the least that the rest of the export costs, of which `examples` is for validating those.

        `one_call` is the price of the cheapest example on the first device.
        """
        weights = {weight for meter in meters for weight in meter.weights}
        written = sum(weight.tensor.nbytes for weight in weights) * _WRITTEN_BYTE
        least = _LEAST_ON_GPU if on_gpu else _LEAST
        allowed = least + _SHARE * (sum(meter.ops for meter in meters) * _TRACED_OP + written + examples)
        self.left = max(allowed - spent, allowed / 2, _LEAST_CALLS * one_call)
