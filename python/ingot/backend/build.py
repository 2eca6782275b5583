"""Takes one segment through export's stages, at the sizes of one call."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import pathlib
import tempfile
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import sympy
import torch
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.cache import get_cache_manager

from ingot import _export
from ingot.backend.boundary import Boundary
from ingot.backend.fingerprint import fingerprint
from ingot.backend.interpret import Interpreter, Outside, names_in
from ingot.capture.shapes import Input
from ingot.capture.tape import Layout
from ingot.capture.trace import Trace
from ingot.errors import ExportError, PackageError
from ingot.launch.targets import Target
from ingot.lower.emit import Contents
from ingot.lower.program import Program, Unsupported, lower
from ingot.model import Model, load
from ingot.pipeline import entries, reference, write
from ingot.pipeline.entries import Entry
from ingot.source import outside_model
from ingot.tuning.plan import tuned_plan
from ingot.tuning.records import Records

_log = logging.getLogger("ingot.backend")
_PACKAGE, _OUTSIDE = "graph.ingot", "ingot-outside.json"


@dataclasses.dataclass(frozen=True)
class Options:
    """`for_backward` marks a forward graph, whose results a backward graph will read."""

    tune: bool | Literal["full"] = True
    libraries: Sequence[str] | None = None
    optimize: bool = True
    graphs: bool = True
    cache: bool = True
    for_backward: bool = False

    def __post_init__(self) -> None:
        if self.tune not in (True, False, "full"):
            raise ExportError(f'tune: expected True, False or "full", got {self.tune!r}')
        self.settings()

    def settings(self) -> write.Settings:
        return _export.settings_for(self.libraries, self.optimize, full_tuning=self.tune == "full")


class _Trace(Trace):
    """Lays each input out as the graph recorded it, and counts the looks at the example's values."""

    orders: dict[int, tuple[int, ...] | None]
    questions = 0

    def _leaf(self, index: int, spec: Input, example: Any) -> Any:
        if spec.kind != "tensor":
            return super()._leaf(index, spec, example)
        sizes = [self._size(size) for size in spec.sizes]
        strides: list[Any] = [1] * len(sizes)
        step: Any = 1
        for axis in reversed(self.orders[index] or range(len(sizes))):
            strides[axis], step = step, step * torch.sym_max(sizes[axis], 1)
        return self.recorder.add_input(Layout(example.dtype, tuple(sizes), tuple(strides)), index)

    def _example_value(self, symbol: sympy.Symbol) -> Any:
        self.questions += 1
        return super()._example_value(symbol)


class _Function:
    """The segment as a model for export. `trace` is None while it runs on real tensors."""

    def __init__(self, module: GraphModule, boundary: Boundary) -> None:
        self._module, self._boundary = module, boundary
        self.trace: _Trace | None = None

    def __call__(self, *args: Any) -> Any:
        inputs = self._boundary.unpack(args)
        results = Interpreter(self.trace).run(self._module, *inputs, top=self.trace is not None)
        return self._boundary.pack(args, inputs, results)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Compiling happens inside a call of the model, whose modes must not reach the tracer."""
    with (
        _export.ONE_AT_A_TIME,
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        _disable_current_modes(),
    ):
        yield


class Build:
    """Traces when it is made. Use it inside `compiling`. It raises `Outside` for nodes that no plan can hold."""

    def __init__(
        self,
        module: GraphModule,
        boundary: Boundary,
        inputs: Sequence[Any],
        device: torch.device,
        options: Options,
        *,
        name: str = "forward",
        host_ops: Collection[Any] = (),
    ) -> None:
        self._boundary, self._options, self._device = boundary, options, device
        self._function = _Function(module, boundary)
        examples = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in boundary.enter(inputs))
        shapes = {"args": boundary.dynamic_shapes()} if examples else None
        (self.entry,) = entries.collect({name: self._function}, {name: examples}, {name: shapes}, host_ops, tune=False)
        here = torch.empty(0, device=device)
        self.entry.subject.launcher = entries.launcher_for(
            [here], tune=bool(options.tune), defer=options.tune == "full"
        )
        self.target: Target = self.entry.subject.launcher.target
        self.trace = self._traced()

    def _traced(self) -> _Trace:
        example, subject = self.entry.arguments.examples[0], self.entry.subject
        trace = self._function.trace = _Trace(subject, example, example.inputs, example.point)
        trace.orders = self._boundary.input_orders()
        try:
            with outside_model():
                trace.run(self.target, subject.launcher.winners)
        finally:
            self._function.trace = None
        return trace

    def lowered(self, *, may_run: bool) -> Program:
        """With `may_run`, the segment first runs on copies of its inputs if that lets its autotuners measure."""
        trace = self.trace
        if may_run and self._options.tune and not self.target.is_cpu and not trace.portable:
            with outside_model():
                reference.run(self.entry.subject, trace.example)
            trace = self._traced() if self.entry.subject.launcher.winners else trace
        try:
            with outside_model():
                return lower(trace, self.target, optimize=self._options.optimize)
        except Unsupported as error:
            found = {name: f"{source}: {op} has no form" for op, source in error.found for name in names_in([source])}
            raise (Outside(found) if found else error) from None
        except ExportError as error:
            found = dict.fromkeys(names_in([str(error).partition(": ")[0]]), str(error))
            raise (Outside(found) if found else error) from error

    def model(self) -> Model:
        """The loaded plan, from the cache on disk if it is there."""
        options = self._options
        facts = self.target, options.tune, options.libraries, options.optimize
        cache = get_cache_manager(fingerprint(self.trace, *facts)) if options.cache else None
        if cache and (path := cache.get_file(_OUTSIDE)):
            with contextlib.suppress(ValueError):
                raise Outside(json.loads(pathlib.Path(path).read_text()))
        if cache and (path := cache.get_file(_PACKAGE)):
            with contextlib.suppress(PackageError):
                return load(path, self._device, graphs=options.graphs)
        # Ranks whose caches differ would not all take part in a trial run.
        alone = not any("c10d" in str(node.target) for node in self._function._module.graph.nodes)
        try:
            program = self.lowered(may_run=alone)
        except Outside as outside:
            if cache:
                cache.put(json.dumps(outside.reasons), _OUTSIDE, binary=False)
            raise
        with tempfile.TemporaryDirectory(".tmp", "ingot") as folder:
            written = pathlib.Path(folder, _PACKAGE)
            write_package(written, [(self.entry, [program])], self.target, self._device, options, may_run=alone)
            if cache:
                cache.put(written.read_bytes(), _PACKAGE)
            return load(written, self._device, graphs=options.graphs)


def write_package(
    path: pathlib.Path,
    programs: list[tuple[Entry, list[Program]]],
    target: Target,
    device: torch.device,
    options: Options,
    *,
    may_run: bool,
) -> None:
    contents, settings = Contents(), options.settings()

    def progress(text: str) -> None:
        _log.debug("%s", text)

    if options.tune and not target.is_cpu:
        full = options.tune == "full"
        plan = tuned_plan(
            programs, Records(target, str(device)), contents, settings, progress, full=full, runnable=may_run
        )
    else:
        plan = write.plan(programs, target, contents, settings, progress)
    write.package(str(path), [plan], contents, [])
