"""Random tile programs against NumPy, to exercise broadcasts, hoisting and the reuse of registers together."""

import random

import numpy as np
import pytest

from ingot import _core
from ingot._compiler.tile.builder import Builder
from ingot._compiler.tile.format import Instruction, Type, Value, encode

SIZE = 4096
FUNCTIONS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "xor": np.bitwise_xor, "max": np.maximum}


class Generator:
    """Emits instructions, and for each a Python function that does the same to a dict of arrays."""

    def __init__(self, seed, element):
        self.random, self.element, self.b = random.Random(seed), element, Builder()
        self.memory = np.random.default_rng(seed).integers(-999, 999, SIZE).astype(f"int{element[1:]}")
        self.values, self.steps = [], []

    def define(self, value, function, *operands):
        self.steps.append(lambda known: known.update({value: np.asarray(function(*(known[x] for x in operands)))}))
        self.values.append(value)
        return value

    def pick(self):
        return self.random.choice(self.values[-self.random.choice([2, 6, 99]) :])

    def shape(self, count):
        cuts = sorted(self.random.choices(range(count.bit_length()), k=2))
        return 1 << cuts[0], 1 << cuts[1] - cuts[0], count >> cuts[1]

    def reshape(self, x, shape):
        return self.define(self.b.reshape(x, shape), lambda x: x.reshape(shape), x)

    def load(self, indices):
        at = self.b.map("and", indices, SIZE - 1)
        operands = [self.pointers(self.source, at), self.b.map("ne", self.b.map("and", at, 37), 37), indices]
        value = self.b.value("load", indices.type, operands, 0)
        return self.define(value, lambda x: np.where(x & 37 != 37, self.memory[x % SIZE], x), indices)

    def pointers(self, base, at):
        return self.b.value(
            "offset", Type("ptr", at.shape), [self.b.broadcast(base, at.shape), at], self.memory.itemsize
        )

    def iota(self, shape):
        value = self.b.convert(self.b.value("iota", Type("i32", shape), []), self.element)
        return self.define(value, lambda: np.arange(np.prod(shape), dtype=self.memory.dtype).reshape(shape))

    def shaped(self, shape):
        """Some value of that shape: an old one where it broadcasts, else a new one that varies along some axes."""
        fitting = [x for x in self.values if all(a in (1, b) for a, b in zip(x.shape, shape))]
        if fitting and self.random.random() < 0.8:
            x = self.random.choice(fitting[-4:] + [x for x in fitting if x.shape == shape])
        else:
            x = self.load(self.iota(tuple(self.random.choice([1, size, size]) for size in shape)))
        return self.define(self.b.broadcast(x, shape), lambda x: np.broadcast_to(x, shape), x)

    def combine(self, opcode, x, shape, *immediates):
        with self.b.inside(
            self.b.emit(opcode, [Type(x.element, shape)], [x], *immediates), [Value(x.element)] * 2
        ) as op:
            self.b.jump(op, [self.b.map("add", *op.parameters)])
        return op.results[0]

    def instruction(self, depth):
        b, x, axis = self.b, self.pick(), self.random.randrange(3)
        count, dtype = int(np.prod(x.shape)), self.memory.dtype
        match self.random.choice(["map"] * 4 + ["move", "reduce", "scan", "pair", "gather", "load", "dot", "loop"]):
            case "map":
                name, y = self.random.choice(list(FUNCTIONS)), self.shaped(x.shape)
                self.define(b.map(name, x, y), FUNCTIONS[name], x, y)
            case "move":
                order = self.random.sample(range(3), 3)
                self.reshape(self.define(b.transpose(x, order), lambda x: x.transpose(order), x), self.shape(count))
            case "reduce":
                total = self.combine("reduce", x, x.shape[:axis] + x.shape[axis + 1 :], axis)
                total = b.reshape(total, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
                self.define(total, lambda x: x.sum(axis, dtype, keepdims=True), x)
            case "scan":
                self.define(
                    self.combine("scan", x, x.shape, axis, 1),
                    lambda x: np.flip(np.flip(x, axis).cumsum(axis, dtype), axis),
                    x,
                )
            case "pair":
                y, side = self.shaped(x.shape), axis % 2
                moved = b.reshape(b.transpose(b.join(x, y), [3, 0, 1, 2]), (*x.shape, 2))
                half = b.value("split", x.type, [moved], side)
                self.define(half, lambda x, y: np.stack([x, y]).reshape(*x.shape, 2)[..., side], x, y)
            case "gather":
                y = self.shaped((*x.shape[:axis], self.random.choice([1, x.shape[axis]]), *x.shape[axis + 1 :]))
                picked = b.value("gather", y.type, [x, b.convert(y, "i32")], axis)
                self.define(picked, lambda x, y: np.take_along_axis(x, y % x.shape[axis], axis), x, y)
            case "load":
                self.load(x)
            case "dot" if self.element == "i32" and x.shape[2] <= 32:
                y = self.shaped((x.shape[0], x.shape[2], x.shape[2]))
                z = self.shaped(x.shape)
                self.define(b.value("dot", x.type, [x, y, z]), lambda x, y, z: x @ y + z, x, y, z)
            case "loop" if depth < 3:
                self.loop([x, self.shaped(x.shape), self.pick()], depth)

    def body(self, parameters, like, depth):
        """Emits some instructions, and returns their steps with values of the same shapes as `like`."""
        outer = self.values, self.steps
        self.values, self.steps = [*self.values, *parameters], []
        for _ in range(self.random.randrange(6)):
            self.instruction(depth + 1)
        made = [self.shaped(x.shape) for x in like], self.steps
        self.values, self.steps = outer
        return made

    def loop(self, initial, depth):
        """A loop whose odd and even passes differ, and each go back on their own."""
        b, passes = self.b, self.random.randrange(4)
        start = [b.bits(0, Type("i32")), *initial]
        with (
            b.inside(b.emit("block", [x.type for x in initial], [])) as block,
            b.inside(b.emit("loop", [], start), start) as loop,
        ):
            index, *carried = loop.parameters
            with b.inside(b.emit("when", [], [b.map("eq", index, passes)])):
                b.jump(block, carried)
            with b.inside(b.emit("when", [], [b.convert(index, "i1")])):
                odd = self.body(carried, initial, depth)
                b.jump(loop, [b.map("add", index, 1), *odd[0]])
            even = self.body(carried, initial, depth)
            b.jump(loop, [b.map("add", index, 1), *even[0]])

        def run(known):
            current = [known[x] for x in initial]
            for results, steps in (even, odd, even)[:passes]:
                known.update(zip(carried, current))
                for step in steps:
                    step(known)
                current = [known[x] for x in results]
            known.update(zip(block.results, current))

        self.steps.append(run)
        self.values += block.results

    def kernel(self):
        """A kernel that stores each of a few values in a row of its own, and those values."""
        b = self.b
        with b.inside(Instruction("block"), [Value("ptr")] * 2) as root:
            self.source, out = root.parameters
            for _ in range(2):
                self.load(self.iota(self.shape(1 << self.random.randrange(11))))
            for _ in range(25):
                self.instruction(0)
            stored = [x for x in self.values[-3:] + self.random.sample(self.values, 3) if np.prod(x.shape) <= SIZE]
            for row, x in enumerate(stored):
                at = b.map("add", b.value("iota", Type("i32", x.shape), []), row * SIZE)
                b.emit("store", [], [self.pointers(out, at), b.bits(1, Type("i1", x.shape)), x])
            b.jump(root, [])
        known = {}
        for step in self.steps:
            step(known)
        return encode("random", root), [known[x].ravel() for x in stored]


def pointer(array):
    return array.ctypes.data, array.ctypes.data, array.ctypes.data + array.nbytes


@pytest.mark.parametrize("element", ["i32", "i64"])
def test_random_programs(element):
    for seed in range(100):
        generator = Generator(seed, element)
        binary, expected = generator.kernel()
        out = np.zeros((len(expected), SIZE), generator.memory.dtype)
        # The second program finds the registers as the first left them.
        _core.TileProgram(binary).run((2, 1, 1), [pointer(generator.memory), pointer(out)])
        for row, values in zip(out, expected):
            np.testing.assert_array_equal(row[: len(values)], values, f"seed {seed}")
