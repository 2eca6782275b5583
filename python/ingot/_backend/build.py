"""Takes one segment through export's stages, at the sizes of one call."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import sympy
import torch
from torch.fx import GraphModule

from ingot._backend.boundary import Edge
from ingot._backend.fingerprint import fingerprint
from ingot._backend.interpret import Interpreter, Outside, names_in
from ingot._backend.packed import PackedArguments
from ingot._base.source import outside_model
from ingot._compiler.capture.shapes import Input
from ingot._compiler.capture.state import State
from ingot._compiler.capture.tape import Layout
from ingot._compiler.capture.trace import Trace
from ingot._compiler.capture.weights import Weights
from ingot._compiler.compile import compile_trace
from ingot._compiler.eager import reference
from ingot._compiler.pipeline import entries, write
from ingot._compiler.plan.program import Program, Unsupported
from ingot._compiler.triton.targets import Target
from ingot._export import export
from ingot._guards.guard import Guard
from ingot._guards.reads import Walk
from ingot._guards.watch import Watch
from ingot._torch.dispatch import DisableAutocast, disable_current_modes
from ingot.errors import ExportError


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
        return export.settings_for(self.libraries, self.optimize, full_tuning=self.tune == "full")


class _Trace(Trace):
    """Lays each input out as the graph recorded it, and counts the looks at the example's values."""

    orders: dict[int, tuple[int, ...] | None]
    questions = 0
    watch: Watch
    # The node that first ran each piece of the model's Python, with its label.
    scripted: dict[str, str]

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


class _Winners(dict[Any, Any]):
    """Notes whether the trace met an autotuner that a run on real values could have measured."""

    wanted = False

    def get(self, *args: Any) -> Any:
        self.wanted = True
        return super().get(*args)


class _SegmentModel:
    """The segment as a model for export. `trace` is None while it runs on real tensors."""

    def __init__(self, module: GraphModule, boundary: Edge) -> None:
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
        export.ONE_AT_A_TIME,
        torch.inference_mode(False),
        torch.no_grad(),
        DisableAutocast(),
        disable_current_modes(),
    ):
        yield


class Build:
    """Traces when it is made. Use it inside `compiling`. It raises `Outside` for nodes that no plan can hold."""

    def __init__(
        self,
        module: GraphModule,
        boundary: Edge,
        inputs: Sequence[Any],
        device: torch.device,
        options: Options,
        *,
        name: str = "forward",
        host_ops: Collection[Any] = (),
        weights: Weights | None = None,
        packed: PackedArguments | None = None,
    ) -> None:
        """Builds that go in one package share their `weights`, which are the constants in their graphs."""
        self._boundary, self.options, self.device, self.packed = boundary, options, device, packed
        self._function = _SegmentModel(module, boundary)
        examples = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in boundary.enter(inputs))
        shapes = {"args": specs} if (specs := boundary.dynamic_shapes()) else None
        (self.entry,) = entries.collect({name: self._function}, {name: examples}, {name: shapes}, host_ops, tune=False)
        subject = self.entry.subject
        subject.weights = Weights({}) if weights is None else weights
        subject.state = State(subject.reach, subject.weights)
        here = torch.empty(0, device=device)
        self.entry.subject.launcher = entries.launcher_for(
            [here], tune=bool(options.tune), defer=options.tune == "full"
        )
        self.target: Target = self.entry.subject.launcher.target
        self.entry.subject.launcher.winners = self._winners = _Winners()
        self.trace = self._traced()
        self.guard = self._guard()

    def _guard(self) -> Guard | None:
        """Of the Python values that ops' bodies and kernels have read, if there are any."""
        trace = self.trace
        walk = Walk(trace.watch, {}, set()).run([])
        if walk.impure:
            reason = f"it may call {walk.impure[0]}()"
            raise Outside({name: f"{label}: {reason}" for name, label in trace.scripted.items()}, self.entry.name)
        return Guard(walk.reads, {}, walk.values) if walk.reads else None

    def _traced(self) -> _Trace:
        example, subject = self.entry.arguments.examples[0], self.entry.subject
        trace = self._function.trace = _Trace(subject, example, example.inputs, example.point)
        trace.orders, trace.watch, trace.scripted = self._boundary.input_orders(), Watch(), {}
        try:
            with outside_model():
                trace.run(self.target, self._winners)
        except Outside as outside:
            outside.entry = self.entry.name
            raise
        finally:
            self._function.trace = None
        return trace

    def lowered(self) -> Program:
        """The segment first runs on copies of its inputs, if that lets its autotuners measure."""
        trace, subject, name = self.trace, self.entry.subject, self.entry.name
        with outside_model():
            if self.options.tune and self._winners.wanted:
                reference.run(subject, trace.example)
                trace = self._traced()
            try:
                return compile_trace(trace, self.target, optimize=self.options.optimize)
            except Unsupported as error:
                found = {
                    node: f"{source}: {op} cannot be packaged"
                    for op, source in error.found
                    for node in names_in([source])
                }
                raise (Outside(found, name) if found else error) from None
            except ExportError as error:
                if found := dict.fromkeys(names_in([str(error).partition(": ")[0]]), str(error)):
                    raise Outside(found, name) from error
                raise


def key_of(builds: list[Build]) -> str:
    options, packed = builds[0].options, [str(each.packed) for each in builds]
    settings = builds[0].target, options.tune, options.libraries, options.optimize, packed
    return fingerprint([each.trace for each in builds], *settings)
