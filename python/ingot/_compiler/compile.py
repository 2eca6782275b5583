"""From a trace to the steps of its plan, through the IR."""

from __future__ import annotations

import functools
import itertools
import os
import pathlib
from collections.abc import Callable

import torch

from ingot._compiler import _ir
from ingot._compiler.capture import tape
from ingot._compiler.capture.trace import Trace
from ingot._compiler.capture.weights import Weight, derived_weight
from ingot._compiler.generate import Generated
from ingot._compiler.kernels import cpu_order
from ingot._compiler.lift import Lifter
from ingot._compiler.lower.blame import blamed_by_bisection, blamed_on
from ingot._compiler.lower.decompose import Decomposer
from ingot._compiler.lower.sizes import Sizes
from ingot._compiler.lower.tensor import Graph
from ingot._compiler.lower.translate import Seed, Translation, Translator
from ingot._compiler.plan import collectives, opaque, steps
from ingot._compiler.plan.program import Lifting, Prepare, Program, Unsupported
from ingot._compiler.plan.steps import Buffer, Operand
from ingot._compiler.sizes.exprs import Expr, symbols_of, value_at
from ingot._compiler.triton import fake_device
from ingot._compiler.triton.targets import Target
from ingot._torch.fake import without_gpu
from ingot._torch.tensors import make_contiguous_strides_for

_DUMPS = itertools.count()


def _dumper() -> Callable[[str, object], None]:
    """Writes one program's files into a folder of their own under `INGOT_DUMP_IR`."""
    if not (root := os.environ.get("INGOT_DUMP_IR")):
        return lambda name, text: None
    folder, numbers = pathlib.Path(root, f"{os.getpid()}-{next(_DUMPS):03}"), itertools.count()
    folder.mkdir(parents=True, exist_ok=True)

    def dump(name: str, text: object) -> None:
        (folder / f"{next(numbers):03}-{name}").write_text(str(text))

    return dump


def _weight(weight: Weight) -> Buffer:
    return Buffer("weight", weight.tensor.numel() * weight.tensor.itemsize, weight)


class Compilation:
    def __init__(self, trace: Trace, target: Target, *, optimize: bool) -> None:
        self.trace, self.target, self.optimize = trace, target, optimize
        self.liftings: list[Lifting] = []
        self.sizes = Sizes(trace.env)
        self.counter = Buffer("temp", 8)
        self.folded: Prepare | None = None
        self.limits: set[tuple[Expr, int]] = set()
        self._assumes_few = 0
        self.translations: dict[tape.Tape, Translation] = {}
        self._decompose = Decomposer(trace.env, trace.subject.weights)
        self._unsupported = list(trace.recorder.unsupported)
        self._translate(trace.tape)
        if self._unsupported:
            raise Unsupported(self._unsupported)

    def translation(self, recorded: tape.Tape) -> Translation:
        graph = Graph(self.sizes, like_cpu=self.trace.subject.launcher.target.is_cpu)
        lifter = Lifter(recorded, self.target, self.liftings, optimize=self.optimize)
        return Translator(graph, self._decompose, self._unsupported, lifter).run(recorded)

    def _translate(self, recorded: tape.Tape) -> None:
        self.translations[recorded] = self.translation(recorded)
        for record in recorded.records:
            for body in (body for body in vars(record).values() if isinstance(body, tape.Tape)):
                self._translate(body)

    def program(self, *, few_rows: int = 0) -> Program:
        """With `few_rows`, it takes each count of rows to be within its limit, if that is so many or more."""
        self.folded, self.limits, self._assumes_few = None, set(), few_rows
        found, counter = self.steps_of(self.trace.tape, {}), self.counter
        if random := any(o.buffer is counter for block in steps.blocks(found) for step in block for o in step.operands):
            found.insert(0, steps.Fill("zero", "", [Operand(counter, access="w")], counter.bytes))
        assumed = sorted((each for each in self.limits if 0 < few_rows <= each[1]), key=lambda e: (-e[1], str(e[0])))
        return Program(self.trace, found, random, self.folded, self.liftings, dict(assumed))

    def steps_of(self, recorded: tape.Tape, outer: dict[tape.Storage, Buffer]) -> list[steps.Step]:
        translation, dump = self.translations[recorded], _dumper()
        inputs = [self._buffer(storage, outer) for storage in translation.inputs]
        program, folds = translation.program.copy(), self.optimize and recorded is self.trace.tape
        numbers = [index for index, leaf in enumerate(self.trace.results) if isinstance(leaf, torch.Tensor)]
        with blamed_by_bisection(recorded, functools.partial(self._rehearse, folds=folds)):
            ahead, keys, counts = program.run_passes(
                len(inputs) if folds else None,
                lambda name: dump(f"{name}.ir", program),
                self._assumes_few,
                self.trace.subject.for_cpu,
            )
            self.limits |= {(self.sizes.expr(rows), most) for rows, most in counts}
            if keys:
                inputs += self._fold(ahead, keys, translation, inputs)
            found = self._steps(program, translation, inputs, lambda i, size: Buffer("output", size, numbers[i]), dump)
        return collectives.overlap(found) if self.optimize else found

    def _rehearse(self, recorded: tape.Tape, *, folds: bool) -> None:
        """Runs the passes and generates the kernels, only to see whether that fails."""
        translation = self.translation(recorded)
        ahead, keys, _ = translation.program.run_passes(
            len(translation.inputs) if folds else None, lambda name: None, self._assumes_few, self.trace.subject.for_cpu
        )
        if keys:
            ahead.run_passes(None, lambda name: None)
            ahead.schedule()
        translation.program.schedule()

    def _buffer(self, storage: tape.Storage, outer: dict[tape.Storage, Buffer]) -> Buffer:
        if isinstance(storage.origin, Weight):
            return _weight(storage.origin)
        return (
            outer[storage.origin]
            if storage.origin in outer
            else Buffer("input", storage.owner.layout.bytes, storage.origin)
        )

    def _fold(
        self, program: _ir.Program, keys: list[str], translation: Translation, inputs: list[Buffer]
    ) -> list[Buffer]:
        derived, dump = self.trace.subject.weights.derived, _dumper()
        results = []
        for key, (dtype, shape) in zip(keys, program.outputs, strict=True):
            sizes = [size.hint for size in shape]
            strides = make_contiguous_strides_for(sizes)
            results.append(derived_weight(derived, key, sizes, strides, getattr(torch, dtype)))
        program.run_passes(None, lambda name: dump(f"{name}.ir", program))
        sources = [inputs[number].origin for kind, number, _ in program.buffers if kind == "input"]
        self.folded = Prepare(
            sources, results, self._steps(program, translation, inputs, lambda i, _: _weight(results[i]), dump)
        )
        return list(map(_weight, results))

    def _steps(
        self, program: _ir.Program, translation: Translation, inputs: list[Buffer], output: Callable[..., Buffer],
        dump: Callable[[str, object], None],
    ) -> list[steps.Step]:  # fmt: skip
        def buffer(kind: str, number: int, size: _ir.Index) -> Buffer:
            if kind == "input":
                return inputs[number]
            return output(number, self.sizes.expr(size)) if kind == "output" else Buffer(kind, self.sizes.expr(size))

        buffers = list(itertools.starmap(buffer, program.buffers))

        def copy(source: int, target: int) -> steps.Step:
            return steps.Copy(
                "copy", "", [Operand(buffers[source]), Operand(buffers[target], access="w")], buffers[target].bytes
            )

        found: list[steps.Step] = []
        for copies, work in program.schedule():
            found += itertools.starmap(copy, copies)
            if isinstance(work, _ir.Kernel):
                dump(f"{work.name}.py", work.source)
                operands = [Operand(buffers[index], access=access) for index, _, access in work.pointers]
                with blamed_on(work.line, f"the kernel {work.name}"):
                    found.append(Generated(work, self.sizes, operands).step())
            else:
                found += self._opaque(translation.steps[work[0]], [buffers[index] for index in work[1]])
        return [*found, *itertools.starmap(copy, program.last_copies)]

    def _opaque(self, record: tape.Step | Seed, buffers: list[Buffer]) -> list[steps.Step]:
        if isinstance(record, Seed):
            return [opaque.seeds(record.source, Operand(buffers[0], access="w"), 1, self.counter)]
        made = opaque.steps_of(record, [Operand(b, access=access) for b, access in zip(buffers, record.access)])
        for field in steps.bodies(made[0]) if made else ():
            setattr(made[0], field, self.steps_of(getattr(record, field), dict(zip(record.storages, buffers))))
        return made


def compile_trace(trace: Trace, target: Target, *, optimize: bool = True) -> Program:
    """The one way from a trace to a program, for export, the backend, training steps and validation alike."""
    with (
        without_gpu(),
        fake_device.answers(target) as questions,
        cpu_order.as_on_cpu_if(lambda: trace.subject.launcher.target.is_cpu and questions.about(lambda t: t.is_cpu)()),
    ):
        compilation = Compilation(trace, target, optimize=optimize)
        general, limits = compilation.program(), compilation.limits
    trace.portable &= not questions.asked

    @functools.cache
    def for_few_rows() -> Program | None:
        # A lower limit is a layer norm's, which gains too little to repay the tuning of a variant that no example uses.
        lower = [(rows, most) for rows, most in limits if most < _ir.FEW_ROWS]
        used = any(all(value_at(rows, point) <= most for rows, most in lower) for point in trace.env.examples)
        if not (wanted := [most for _, most in limits if used or most >= _ir.FEW_ROWS]):
            return None
        with without_gpu(), fake_device.answers(target):
            found = compilation.program(few_rows=min(wanted))
        # Since the translation, another entry or a later call may have turned out to write a weight.
        return None if found.folded and any(weight.state for weight in found.folded.sources) else found

    if limits and symbols_of(*(rows for rows, _ in limits)) <= set(trace.symbols.values()):
        general.for_few_rows = for_few_rows
    return general
