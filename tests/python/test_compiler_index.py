"""The index simplifier and the prover, against NumPy at every point of small ranges."""

import math
import operator
import random

import numpy as np
import pytest

from ingot._compiler import _ir

RANGES = {"s0": (1, 5), "s1": (0, 4), "s2": (-3, 2)}
FUNCTIONS = {
    "div": lambda a, b: a // np.maximum(b, 1),
    "mod": lambda a, b: a % np.maximum(b, 1),
    "min": np.minimum,
    "max": np.maximum,
}


def evaluated(index, values):
    """Through its text, which has the remainders that kernels use."""
    return eval(repr(index), FUNCTIONS, values)


class Expressions:
    """Each is an index with its plain values. `meant` leaves out the points at which some divisor is below 1."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        symbols = {
            name: _ir.symbol(k, *span, self.random.randint(*span)) for k, (name, span) in enumerate(RANGES.items())
        }
        s0, s1, _ = symbols.values()
        extents = self.random.choices([2, 3, 4, 8, s0, s1, s0 + 1, 2 * s0, s0 * s1, (s0 + 1) // 2], k=2)
        spans = [range(low, high + 1) for low, high in RANGES.values()] + [range(20)] * 2
        grid = dict(zip([*RANGES, "i0", "i1"], (axis.ravel() for axis in np.meshgrid(*spans))))
        inside = (grid["i0"] < evaluated(extents[0], grid)) & (grid["i1"] < evaluated(extents[1], grid))
        self.values = {name: column[inside] for name, column in grid.items()}
        self.meant = np.ones(inside.sum(), bool)
        self.symbols = [(index, self.values[name]) for name, index in symbols.items()]
        self.variables = list(zip(_ir.variables(extents), (self.values["i0"], self.values["i1"])))
        self.extents = [(_ir.Index(0) + extent, evaluated(extent, self.values)) for extent in extents]

    def fixed(self):
        number = self.random.choice([-7, -2, -1, 1, 2, 2, 3, 4, 4, 6, 8, 12])
        a, x = self.random.choice([*self.symbols, *self.extents])
        return self.random.choice(
            [(_ir.Index(number), number)] * 3 + [(a, x), (a * number, x * number), (a + 1, x + 1)]
        )

    def draw(self, depth=4):
        if depth == 0:
            return self.random.choice(self.variables) if self.random.random() < 0.7 else self.fixed()
        a, x = self.draw(depth - 1)
        op = self.random.choice([operator.add, operator.add, operator.sub, operator.mul, "div", "mod", "min", "max"])
        b, y = self.fixed() if op in (operator.mul, "div", "mod") else self.draw(self.random.randrange(depth))
        if op in ("div", "mod") and np.any(self.meant & (y >= 1)):
            self.meant &= y >= 1
            return a // b if op == "div" else a % b, FUNCTIONS[op](x, y)
        if op in ("min", "max"):
            return (_ir.minimum if op == "min" else _ir.maximum)(a, b), FUNCTIONS[op](x, y)
        op = op if callable(op) else operator.mul
        return op(a, b), op(x, y)

    def where_meant(self, values):
        return np.broadcast_to(values, self.meant.shape)[self.meant]


def test_a_simplified_index_keeps_its_value_at_every_point():
    for seed in range(800):
        drawn = Expressions(seed)
        index, values = drawn.draw(5)
        assert drawn.where_meant(evaluated(index, drawn.values) == values).all(), (seed, index)


def test_the_prover_proves_nothing_false_and_most_tight_bounds():
    proved = 0
    for seed in range(600):
        drawn = Expressions(seed)
        index, values = drawn.draw(3)
        least, most = (int(end(drawn.where_meant(values))) for end in (np.min, np.max))
        assert not _ir.is_non_negative(index - least - 1), (seed, index)
        assert not _ir.is_non_negative(most - 1 - index), (seed, index)
        proved += _ir.is_non_negative(index - least)
        bound, limits = drawn.fixed()
        assert not _ir.is_non_negative(bound - index) or drawn.where_meant(values <= limits).all(), (seed, index, bound)
    assert proved > 360


@pytest.mark.parametrize("seed", range(4))
def test_composed_reshapes_transposes_and_flips_read_what_numpy_reads(seed):
    draw, n = random.Random(seed), _ir.symbol(0, 1, 7, 3)
    for _ in range(40):
        factors = [n, *map(_ir.Index, draw.choices([2, 2, 3, 4], k=3))]
        shape, arrays = factors, {size: np.arange(evaluated(math.prod(factors), {"s0": size})) for size in (1, 2, 5)}
        address = _flat(_ir.variables(shape), shape)
        for _ in range(3):
            draw.shuffle(factors := list(factors))
            cut = draw.randint(1, 2)
            sizes, order = (
                [math.prod(factors[:cut]), factors[cut], math.prod(factors[cut + 1 :])],
                draw.sample(range(3), 3),
            )
            new = [sizes[axis] for axis in order]
            point = _ir.variables(new)
            point[0] = new[0] - 1 - point[0]
            address = address.substitute(_ir.unflatten(_flat([point[order.index(a)] for a in range(3)], sizes), shape))
            shape = new
            arrays = {
                k: x.reshape([evaluated(s, {"s0": k}) for s in sizes]).transpose(order)[::-1] for k, x in arrays.items()
            }
        for size, expected in arrays.items():
            values = dict(zip(("i0", "i1", "i2"), np.indices(expected.shape))) | {"s0": size}
            assert (evaluated(address, values) == expected).all(), address


def _flat(point, shape):
    return sum(coordinate * math.prod(shape[axis + 1 :]) for axis, coordinate in enumerate(point))


def test_splitting_a_place_and_joining_it_again_takes_no_division():
    n, m = _ir.symbol(0, 1, None, 5), _ir.symbol(1, 0, 1000, 3)
    for shape in ([n, 4, m], [3, n + 1, 2 * m, 8], [n * m, 1, n]):
        (place,), point = _ir.variables([math.prod(shape)]), _ir.variables(shape)
        assert _flat(_ir.unflatten(place, shape), shape) == place
        assert _ir.unflatten(_flat(point, shape), shape) == point


def test_a_rule_that_holds_only_at_the_example_is_not_used():
    (i,) = _ir.variables([_ir.symbol(0, 1, 65, 8)])
    assert i // 65 == 0
    assert evaluated(i // 64, {"i0": 64}) == 1
    assert evaluated((i - 3) // 64, {"i0": 2}) == -1


def test_a_coefficient_beyond_64_bits_is_an_error():
    with pytest.raises(OverflowError, match="64 bits"):
        _ir.symbol(0, 1, 9, 2) * 2**40 * 2**40
