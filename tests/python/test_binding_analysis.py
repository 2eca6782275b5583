"""What export asks of the runtime: the values of sizes, the order of steps, and whether inputs fit."""

import itertools
import math
import random

import numpy as np
import packages
import pytest
import sympy
import torch

import ingot
from ingot import _core
from ingot._compiler.plan import order
from ingot._compiler.plan.steps import Buffer, Operand, Region, Step
from ingot._compiler.sizes.exprs import evaluate, evaluate_checked, expr_of, value_at
from ingot._compiler.sizes.space import Range, Space
from ingot._torch.symbols import FloorDiv

a, b = sympy.symbols("a b", integer=True, nonnegative=True)


def test_many_points_give_what_python_gives_at_each():
    points = np.random.default_rng(0).integers(-40, 40, (500, 2))
    values, valid = evaluate_checked(FloorDiv(a * a - 7, b), {a: points[:, 0], b: points[:, 1]})
    assert valid.tolist() == [y != 0 for _, y in points.tolist()]
    assert values.tolist() == [(x * x - 7) // y if y else 0 for x, y in points.tolist()]
    assert evaluate(a * b, {a: points[:, 0], b: 0.5}).tolist() == (points[:, 0] / 2).tolist()
    assert evaluate(a + 1, {a: points[:0, 0]}).shape == (0,)


def test_a_condition_that_overflows_does_not_hold():
    assert value_at(a * b < 5, {a: 2, b: 2}) is True
    assert value_at(a * b < 5, {a: 2**32, b: 2**32}) is False


def test_a_missing_value_hides_only_what_needs_it():
    nodes = [("symbol", 0), ("symbol", 1), ("float", "-inf"), ("add", 0, 1), ("mul", 0, 2)]
    assert [value for value, _ in _core.evaluate(nodes, [3, None], [0, 3, 4])] == [3, None, -math.inf]


@pytest.mark.parametrize(
    ("symbols", "wanted", "text"),
    [
        ([1, 2**63], [2], "an int of 64 bits"),
        ([1, np.ones(3)], [2], "a vector of int64"),
        ([np.arange(2), np.arange(3)], [2], "expected 2 values of symbol 1, got 3"),
        ([1], [2], "no symbol 1"),
        ([1, 2], [3], "no expression 3"),
    ],
)
def test_bad_arguments_are_named(symbols, wanted, text):
    with pytest.raises(ingot.InputError, match=text):
        _core.evaluate([("symbol", 0), ("symbol", 1), ("add", 0, 1)], symbols, wanted)


def test_the_search_passes_over_overflows_but_not_over_an_empty_size():
    space = Space({a: Range(1, 2**40), b: Range(0, 2**40)}, {a: 8, b: 8})
    space.remove(sympy.Ne(FloorDiv(a * a * a, b), -1, evaluate=False))
    assert space.extent(b) == (0, 0)


def ancestors(run):
    found = []
    for parents in order.predecessors(run):
        found.append(parents.union(*(found[parent] for parent in parents)))
    return found


def elements(operand, rows):
    sizes, strides = [value_at(size, {a: rows}) for size in operand.region.sizes], operand.region.strides
    first = value_at(operand.offset, {a: rows}) // 4
    return {first + int(np.dot(index, strides)) for index in itertools.product(*map(range, sizes))}


def test_steps_are_ordered_exactly_where_blocks_of_a_matrix_conflict():
    chance, buffer = random.Random(0), Buffer("temp", 0)

    def block():
        offset = expr_of(4 * (16 * a * chance.randrange(2) + chance.choice([0, 4, 8])))
        return Operand(buffer, offset, chance.choice(["r", "w", "rw"]), Region(4, (a, chance.choice([4, 8])), (16, 1)))

    for _ in range(50):
        operands, expected = [block() for _ in range(6)], []
        for index, mine in enumerate(operands):
            conflicts = {
                other
                for other, theirs in enumerate(operands[:index])
                if "w" in mine.access + theirs.access and any(elements(mine, n) & elements(theirs, n) for n in (1, 3))
            }
            expected.append(conflicts.union(*(expected[other] for other in conflicts)))
        assert ancestors([Step("step", "", [operand]) for operand in operands]) == expected


def test_inputs_fit_exactly_when_a_call_takes_them(tmp_path, device):
    model = ingot.load(packages.identity(tmp_path / "model.ingot"), device)
    for size in (0, 64):
        assert model._fits(x := torch.ones(size, device=device))
        assert torch.equal(model(x), x)
    for x in (torch.ones(65, device=device), torch.ones(2, 2, device=device), torch.ones(2, device=device).double()):
        assert not model._fits(x)
        with pytest.raises(ingot.InputError):
            model(x)
