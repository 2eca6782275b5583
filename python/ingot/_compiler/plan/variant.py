"""Writes a program as one variant of an entry: what it accepts, its steps, and what it returns."""

from __future__ import annotations

from typing import Any

import sympy
import torch

from ingot._compiler.capture.shapes import Dimension, Input, Size
from ingot._compiler.capture.trace import Trace
from ingot._compiler.plan import steps
from ingot._compiler.plan.emit import PlanWriter, StepWriter
from ingot._compiler.plan.steps import SEED, dtype_name
from ingot._compiler.sizes.env import Condition
from ingot._compiler.sizes.exprs import Expr, Table, expr_of, symbols_of

_ALIGNMENT = 16
_KINDS = (("bool", (bool, torch.SymBool)), ("int", (int, torch.SymInt)), ("float", (float, torch.SymFloat)))


def _source(dimension: Dimension, inputs: tuple[Input, ...]) -> dict[str, Any]:
    sources: list[dict[str, Any]] = []
    for index, spec in enumerate(inputs):
        if spec.value == Size(dimension):
            sources.append({"kind": "scalar", "input": index})
        for axis, size in enumerate(spec.sizes):
            if isinstance(size, Size) and size.dimension == dimension:
                sources.append(
                    {"kind": "size", "input": index, "axis": axis, "scale": size.scale, "offset": size.offset}
                )
    return min(sources, key=lambda source: (source.get("scale", 1), abs(source.get("offset", 0))))


class VariantWriter:
    def __init__(self, plan: PlanWriter, names: list[str], trace: Trace, when: Expr, found: list[steps.Step]) -> None:
        self._when = [] if when is True else [Condition(when, "")]
        self._trace = trace
        self._names = names
        self._table = Table([*trace.variables.values(), *trace.floats])
        self._steps = StepWriter(plan, trace.env, found, self._table)

    def write(self) -> dict[str, Any]:
        trace, table = self._trace, self._table
        names = {symbol: sympy.Symbol(dimension.name) for dimension, symbol in trace.variables.items()}
        names |= {symbol: sympy.Symbol(self._names[index]) for symbol, index in trace.floats.items()}
        conditions = trace.conditions() + self._when
        guards = [condition for condition in conditions if symbols_of(condition.expr) <= names.keys()]
        written = self._steps.write([condition for condition in conditions if condition not in guards], names)
        record = {
            "guards": [
                {"condition": table(g.expr), "text": self._steps.text(g.expr), "source": g.source} for g in guards
            ],
            "inputs": [self._input(index, spec) for index, spec in enumerate(trace.inputs)],
            "outputs": [self._output(leaf) for leaf in trace.results],
            "result": trace.result_tree,
            "steps": written,
            "buffers": self._steps.buffers,
        }
        counts = list(map(table, trace.next_counts))
        symbols = [self._symbol(symbol) for symbol in table.symbols]
        if trace.phase is not None:
            value, following = trace.phase
            source = {"kind": "phase", "value": value, "next": following} | ({"counts": counts} if counts else {})
            symbols.append({"name": "phase", "source": source})
        return record | {"symbols": symbols, "exprs": table.nodes}

    def _symbol(self, symbol: sympy.Symbol) -> dict[str, Any]:
        trace = self._trace
        for dimension, own in trace.symbols.items():
            if own == symbol:
                low, high = trace.ranges[dimension]
                return {"name": dimension.name, "min": low, "max": high, "source": _source(dimension, trace.inputs)}
        for index, (dimension, own) in enumerate(trace.counts.items()):
            if own == symbol:
                return {"name": dimension.name, "min": dimension.low, "source": {"kind": "count", "index": index}}
        if symbol in trace.floats:
            index = trace.floats[symbol]
            return {"name": self._names[index], "float": True, "source": {"kind": "scalar", "input": index}}
        if symbol == SEED:
            return {"name": "seed", "source": {"kind": "seed"}}
        return {
            "name": f"value{self._steps.read.index(symbol)}",
            "float": not symbol.is_integer,
            "source": {"kind": "read"},
        }

    def _input(self, index: int, spec: Input) -> dict[str, Any]:
        layout = self._trace.layouts[index]
        if layout is None:
            fixed = {} if spec.value is None or isinstance(spec.value, Size) else {"value": spec.value}
            return {"kind": spec.kind} | fixed
        example = self._trace.example.leaves[index]
        return {
            "kind": "tensor",
            "dtype": dtype_name(layout.dtype),
            "sizes": list(map(self._table, layout.sizes)),
            "strides": list(map(self._table, layout.strides)),
            "alignment": _ALIGNMENT,
            "host": example.is_cpu and self._trace.subject.launcher.device.type != "cpu",
        } | ({"exact": True} if index in self._trace.exact else {})

    def _output(self, leaf: Any) -> dict[str, Any]:
        if isinstance(leaf, torch.Tensor):
            return {"kind": "tensor", "dtype": dtype_name(leaf.dtype), "sizes": list(map(self._table, leaf.shape))}
        return {
            "kind": next(kind for kind, types in _KINDS if isinstance(leaf, types)),
            "value": self._table(expr_of(leaf)),
        }
