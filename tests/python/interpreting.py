"""Runs a model through the interpreter of the compiler's IR, with no generated kernel.

model = interpreted(function, examples, dynamic_shapes)
model(x)                      # the IR as lowering made it
model(x, after="pad_boxes")   # as that pass left it
"""

import contextlib
import dataclasses
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from ingot._compiler import compile
from ingot._compiler.capture.execute import Execution
from ingot._compiler.capture.shapes import Size
from ingot._compiler.capture.tape import Tape
from ingot._compiler.capture.weights import Weight
from ingot._compiler.lower.translate import Seed
from ingot._compiler.pipeline import entries
from ingot._compiler.pipeline.programs import build_programs
from ingot._compiler.sizes.exprs import expr_of, value_at
from ingot._compiler.triton import targets
from ingot.errors import InputError


@contextlib.contextmanager
def recorded():
    """Gives a list that gains each trace's `Compilation`."""
    found = []

    class Recorded(compile.Compilation):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            found.append(self)

    with mock.patch.object(compile, "Compilation", Recorded):
        yield found


def compilations(model, examples, shapes=None):
    """One for each variant that an export would make."""
    with recorded() as found:
        collected = entries.collect(model, examples, shapes, (), tune=False)
        built = build_programs(collected, targets.CPU, {}, True, lambda text: None, [])
    kept = [program.trace for _, programs in built for program in programs]
    return [compilation for compilation in found if compilation.trace in kept]


def stages(translation, *, folds=True):
    """The program after each pass, by that pass's name and in order; and the program of the folded weights."""
    program, found = translation.program.copy(), {}
    first_folded = len(translation.inputs) if folds else None
    ahead, *_ = program.run_passes(first_folded, lambda name: found.update({name: program.copy()}))
    return found, ahead


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().tobytes()


def _tensor(data, dtype):
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


class _Run(Execution):
    """One run of one tape. It answers the interpreter's questions, and takes opaque steps as `Execution` does."""

    def __init__(self, compilation, tape, numbers, inputs):
        super().__init__(Tape(), [], numbers, compilation.trace.subject.launcher)
        self._compilation, self._translation = compilation, compilation.translations[tape]
        self._written = [storage for storage in tape.inputs if storage.written]
        self._outputs = len(tape.outputs)
        self._inputs = [inputs(storage) for storage in self._translation.inputs]

    def results(self, after):
        """The bytes of each output, and those of each written input by its storage."""
        program = self._translation.program
        if after != "lower":
            programs, ahead = stages(self._translation)
            program = programs[after]
            self._inputs += ahead.interpret(self)
        self._after = after
        results = program.interpret(self)
        return results[: self._outputs], dict(zip(self._written, results[self._outputs :], strict=True))

    def symbol(self, number):
        return int(value_at(self._compilation.sizes.symbols[number], self.numbers))

    def real(self, number):
        return float(value_at(self._compilation.sizes.reals[number], self.numbers))

    def input(self, number):
        return self._inputs[number]

    def step(self, number, operands):
        record = self._translation.steps[number]
        if isinstance(record, Seed):
            return [_bytes(torch.randint(2**62, ()))]
        self.memory = {s: _tensor(data, s.owner.layout.dtype) for s, data in zip(record.storages, operands)}
        super().step(record)
        return [_bytes(self.memory[storage]) for storage in record.storages]

    def _nested(self, tape):
        def given(storage):
            origin = storage.origin
            return _weight(origin, origin.tensor) if isinstance(origin, Weight) else _bytes(self.memory[origin])

        for storage, data in _Run(self._compilation, tape, self.numbers, given).results(self._after)[1].items():
            self.memory[storage.origin] = _tensor(data, storage.origin.owner.layout.dtype)
        return False


def _laid_out(tensor, strides):
    return _bytes(torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor.detach()))


def _weight(weight, value):
    return _laid_out(value, weight.strides)


def _point(trace, leaves):
    point = {}
    for spec, leaf in zip(trace.inputs, leaves, strict=True):
        pairs = zip(spec.sizes, leaf.shape) if spec.kind == "tensor" else [(spec.value, leaf)]
        point |= {size.dimension: (n - size.offset) // size.scale for size, n in pairs if isinstance(size, Size)}
    return point


class Interpreted:
    """Takes the model's arguments by position, and gives a flat list of its results.

    It writes into its arguments as the model does. `state` has, by name, each weight that a call has written.
    """

    def __init__(self, compilations):
        self.compilations, self.state = compilations, {}

    def variant(self, *args):
        leaves = pytree.tree_leaves(args)
        for compilation in self.compilations:
            trace = compilation.trace
            example = dataclasses.replace(trace.example, leaves=leaves, point=_point(trace, leaves))
            fixed = [(s.value, x) for s, x in zip(trace.inputs, leaves) if isinstance(s.value, int | float)]
            if trace.admits(example) and all(value == given for value, given in fixed):
                return compilation
        raise InputError("no variant takes these arguments")

    def __call__(self, *args, after="lower"):
        compilation, leaves = self.variant(*args), pytree.tree_leaves(args)
        trace = compilation.trace
        numbers = {trace.symbols[dimension]: n for dimension, n in _point(trace, leaves).items()}
        numbers |= {symbol: leaves[index] for symbol, index in trace.floats.items()}

        def evaluated(sizes):
            return [value_at(expr_of(size), numbers) for size in sizes]

        def given(storage):
            if isinstance(origin := storage.origin, Weight):
                return _weight(origin, self.state.get(origin.name, origin.tensor))
            return _laid_out(leaves[origin], evaluated(storage.owner.layout.strides))

        outputs, written = _Run(compilation, trace.tape, numbers, given).results(after)
        for storage, data in written.items():
            layout = storage.owner.layout
            value = _tensor(data, layout.dtype).as_strided(evaluated(layout.sizes), evaluated(layout.strides))
            if isinstance(storage.origin, Weight):
                self.state[storage.origin.name] = value
            else:
                leaves[storage.origin].copy_(value)
        return [
            _tensor(outputs.pop(0), leaf.dtype).view(evaluated(leaf.shape))
            if isinstance(leaf, torch.Tensor)
            else value_at(expr_of(leaf), numbers)
            for leaf in trace.results
        ]


def interpreted(model, examples, shapes=None):
    return Interpreted(compilations(model, examples, shapes))
