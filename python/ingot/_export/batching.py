"""`ingot.Batching`: how requests combine, as the user declares it and as a plan records it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.export import Dim

from ingot._compiler.capture.shapes import Dimension, Input, Size
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.pipeline.programs import Programs
from ingot._compiler.plan.emit import Contents, Json, every_step
from ingot._compiler.plan.program import Program
from ingot._compiler.sizes.exprs import expr_of, symbols_of
from ingot._compiler.triton import targets
from ingot._compiler.triton.targets import Target
from ingot.errors import ExportError


@dataclasses.dataclass(frozen=True)
class Batching:
    """How a server's requests combine into one call, in terms of the `Dim`s of `dynamic_shapes` or their names.

    Attributes:
        batch: The size along which requests lie end to end.
        pad: The sizes that grow to the longest request's, each with the value that is added at the end: a number, or a
            dict with one for each input that has that size.
        offsets: For each input that holds offsets, the size of the jagged inputs that they divide into rows. It has an
            element for each row, where that row starts, and perhaps one more for the end.
        lengths: The same, for inputs that hold each row's length.
    """

    batch: Dim | str
    pad: Mapping[Dim | str, float | Mapping[str, float]] = dataclasses.field(default_factory=dict)
    offsets: Mapping[str, Dim | str] = dataclasses.field(default_factory=dict)
    lengths: Mapping[str, Dim | str] = dataclasses.field(default_factory=dict)


class Declaration:
    """A `Batching` for one entry. `inputs` has the plan's record of each input, or None for one that is shared."""

    def __init__(self, batching: Batching, entry: Entry) -> None:
        self.entry, self._names = entry, entry.arguments.names
        columns = list(zip(*(example.inputs for example in entry.arguments.examples), strict=True))
        self._specs = [[spec for spec in column if spec.kind != "none"] for column in columns]
        self._optional = [len(specs) < len(column) for specs, column in zip(self._specs, columns, strict=True)]
        self.batch = self._dimension(batching.batch)
        self._fillers = {self._dimension(dim): value for dim, value in batching.pad.items()}
        described = [*batching.offsets.items(), *batching.lengths.items()]
        self._jagged = {self._index(name): self._dimension(dim) for name, dim in described}
        self._lengths = {self._index(name) for name in batching.lengths}
        self.padded = list(self._fillers)
        self.joined = [self.batch, *dict.fromkeys(self._jagged.values())]
        if len({*self.joined, *self.padded}) < len(self.joined + self.padded) or len(self._jagged) < len(described):
            self.refuse(
                "a size is the batch, padded or jagged, and an input holds offsets or lengths: not two of these"
            )
        for name in (name for value in self._fillers.values() if isinstance(value, Mapping) for name in value):
            self._index(name)
        self.inputs = [self._agreed(index) for index in range(len(self._names))]

    def refuse(self, reason: str) -> NoReturn:
        raise ExportError(f"the requests of entry {self.entry.name!r} can't be batched: {reason}")

    def _dimension(self, dim: Dim | str) -> Dimension:
        known = {d.name: d for example in self.entry.arguments.examples for d in example.point if d.is_size}
        name = dim if isinstance(dim, str) else getattr(dim, "__name__", repr(dim))
        if name not in known:
            self.refuse(f"batching names the size {name!r}, but those that vary are {list(known)}")
        return known[name]

    def _index(self, name: str) -> int:
        if name not in self._names:
            self.refuse(f"batching names the input {name!r}, but the inputs are {self._names}")
        return self._names.index(name)

    def _agreed(self, index: int) -> Json | None:
        records = [self._record(index, spec) for spec in self._specs[index]] or [None]
        if any(record != records[0] for record in records):
            self.refuse(f"the examples differ in the axes or the dtype of {self._names[index]!r}")
        return records[0]

    def _record(self, index: int, spec: Input) -> Json | None:
        name = self._names[index]
        if isinstance(spec.value, Size) and spec.value.dimension in (*self.joined, *self.padded):
            self.refuse(
                f"the number {name!r} is tied to the size {spec.value.dimension.name!r}, which batching changes"
            )
        joined, padded = _axes(spec, self.joined), _axes(spec, self.padded)
        if not (joined or padded or index in self._jagged):
            return None
        if len(joined) != 1:
            self.refuse(
                f"input {name!r} needs exactly one axis of the batch or of a jagged size, and has {len(joined)}"
            )
        size = spec.sizes[joined[0]]
        assert isinstance(size, Size)
        record: Json = {"axis": joined[0]}
        if index in self._jagged:
            return record | self._description(index, spec, size)
        if size.offset:
            self.refuse(
                f"input {name!r} has {size.offset:+} on its axis {joined[0]}; if it holds offsets, declare that"
            )
        return record | ({"padded": padded, "filler": self._filler(name, spec, padded)} if padded else {})

    def _description(self, index: int, spec: Input, size: Size) -> Json:
        kinds = {0: "lengths"} if index in self._lengths else {0: "starts", 1: "offsets"}
        fits = len(spec.sizes) == 1 and spec.dtype in (torch.int32, torch.int64) and not self._optional[index]
        if not fits or size.offset not in kinds:
            self.refuse(
                f"expected {self._names[index]!r} to be a vector of int32 or int64, with an element for each row"
            )
        return {"describes": kinds[size.offset], "described": self._input_with(Size(self._jagged[index]))}

    def _filler(self, name: str, spec: Input, axes: list[int]) -> list[int]:
        given = [self._fillers[size.dimension] for axis in axes if isinstance(size := spec.sizes[axis], Size)]
        values = [value.get(name) if isinstance(value, Mapping) else value for value in given]
        if None in values or len(set(map(repr, values))) > 1:
            self.refuse(f"expected one value to pad {name!r} with, got {values}")
        assert spec.dtype is not None
        exact = torch.tensor(values[:1], device="cpu", dtype=torch.float64 if isinstance(values[0], float) else None)
        element = exact.to(spec.dtype)
        if not (spec.dtype.is_floating_point or spec.dtype.is_complex) and element.item() != values[0]:
            self.refuse(f"input {name!r} is of {spec.dtype}, and so can't be padded with {values[0]!r}")
        return element.view(torch.uint8).tolist()

    def _input_with(self, size: Size) -> int:
        """An input that is always there, and whose axis has that size."""
        for index, specs in enumerate(self._specs):
            if not self._optional[index] and all(size in spec.sizes for spec in specs):
                return index
        self.refuse(f"no input that every example gives has an axis of exactly the size {size.dimension.name!r}")

    def _rows(self) -> int:
        fits = [
            index
            for index, specs in enumerate(self._specs)
            if not self._optional[index] and {Size(self.batch), Size(self.batch, 1, 1)} & set(specs[0].sizes)
        ]
        return fits[0] if fits else self._input_with(Size(self.batch))

    def _output_axes(self, programs: Sequence[Program]) -> list[int]:
        """A variant for one size may have no symbol for it, so the others decide."""
        if len({len(program.trace.results) for program in programs}) > 1:
            self.refuse("the number of outputs depends on the sizes")
        found = []
        for index, leaves in enumerate(zip(*(program.trace.results for program in programs), strict=True)):
            axes: set[int] = set()
            for trace, leaf in zip((program.trace for program in programs), leaves, strict=True):
                sizes = [symbols_of(expr_of(size)) for size in getattr(leaf, "shape", ())]
                if not set().union(*sizes) <= set(trace.symbols.values()):
                    self.refuse(f"the sizes of output {index} depend on the inputs' values")
                joined = {trace.symbols.get(dimension) for dimension in self.joined}
                axes |= {axis for axis, symbols in enumerate(sizes) if symbols & joined}
            if len(axes) != 1:
                self.refuse(
                    f"output {index} needs exactly one axis of the batch or of a jagged size, and has {len(axes)}"
                )
            found.append(axes.pop())
        return found

    def _check_effects(self, variant: Json, contents: Contents) -> None:
        sources = {symbol["source"]["kind"] for symbol in variant["symbols"]}
        buffers, steps = variant["buffers"], list(every_step(variant["steps"]))
        if "phase" in sources or any(b["kind"] == "weight" and contents.weights[b["index"]].state for b in buffers):
            self.refuse("it has state, through which one request would see another")
        if "seed" in sources:
            self.refuse("it draws random numbers, so a result alone can't be compared with one in a batch")
        if any(step["op"] == "collective" for step in steps):
            self.refuse("it has collectives")
        for operand in (operand for step in steps for operand in step["operands"] if "w" in operand["access"]):
            if (buffer := buffers[operand["buffer"]])["kind"] == "input":
                self.refuse(f"it writes its input {self._names[buffer['index']]!r}")

    def programs_in(self, programs: Programs) -> list[Program]:
        return next(found for entry, found in programs if entry is self.entry)

    def write(self, programs: Mapping[Target, Programs], plans: Mapping[Target, Json], contents: Contents) -> None:
        counted = dict.fromkeys(self._input_with(Size(dimension)) for dimension in (*self.joined[1:], *self.padded))
        for target, plan in plans.items():
            record = next(entry for entry in plan["entries"] if entry["name"] == self.entry.name)
            for variant in record["variants"]:
                self._check_effects(variant, contents)
            record["batching"] = {
                "inputs": self.inputs,
                "outputs": self._output_axes(self.programs_in(programs[target])),
                "rows": self._rows(),
                "tokens": list(counted) or [self._rows()],
            }


def _axes(spec: Input, dimensions: Sequence[Dimension]) -> list[int]:
    return [axis for axis, size in enumerate(spec.sizes) if isinstance(size, Size) and size.dimension in dimensions]


def declarations(batching: Any, entries: list[Entry], wanted: list[Target]) -> list[Declaration]:
    """From the argument of `export`."""
    by_name = {entry.name: entry for entry in entries}
    given = dict.fromkeys(by_name, batching) if isinstance(batching, Batching) else batching or {}
    if not isinstance(given, Mapping) or not all(k in by_name and isinstance(v, Batching) for k, v in given.items()):
        raise ExportError(f"batching is an ingot.Batching, or a dict of them with keys among {list(by_name)}")
    if given and not any(map(targets.device_for, wanted)):
        raise ExportError("batching must be validated, but none of the targets can run here; add 'cpu' to them")
    return [Declaration(value, by_name[name]) for name, value in given.items()]
