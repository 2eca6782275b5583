"""Random programs that keep tensors, flags and counters in Python follow eager through random sequences of calls."""

import os
import random

import pytest
import torch
from exporting import agree, compiled, dim
from places import PLACES

import ingot

PROGRAMS = int(os.environ.get("INGOT_TEST_PROGRAMS", "7"))
WIDTH = 4


class Slot:
    def __init__(self, place, first):
        self.get, self.put = PLACES[place]()
        self.put(first)

    def read(self, otherwise):
        return otherwise if self.get() is None else self.get()


def in_place(change):
    return lambda a, b, n, x: a.get() is None or change(a.get(), b.read(x))


def swap(a, b, n, x):
    first, second = a.get(), b.get()
    a.put(second), b.put(first)


def when_odd(a, b, n, x):
    if n.get() % 2:
        a.put(b.read(x) - x)


# Each takes two slots for tensors, one for a number, and a row that follows from the input.
STATEMENTS = [
    lambda a, b, n, x: a.put(x * 2),
    lambda a, b, n, x: a.put(a.read(x) * 0.5 + x),
    lambda a, b, n, x: a.put(b.read(x).flip(0)),
    lambda a, b, n, x: a.put(torch.zeros_like(x)),
    lambda a, b, n, x: a.get() is None and a.put(torch.arange(WIDTH, device=x.device) / 2),
    lambda a, b, n, x: a.put(b.get()),
    lambda a, b, n, x: a.put(None),
    lambda a, b, n, x: n.put((n.get() + 1) % 2),
    lambda a, b, n, x: n.put(min(n.get() + 1, 2)),
    lambda a, b, n, x: n.put(0),
    in_place(lambda a, b: a.add_(b * 0.25)),
    in_place(lambda a, b: a[1:].copy_(b[:-1].cos())),
    in_place(lambda a, b: setattr(a, "data", a * 0.5 + 1)),
    swap,
    when_odd,
]


def program(seed, device):
    """Two entries over the same slots, as they are before any call."""
    choices = random.Random(seed)
    firsts = [choices.choice([None, torch.full((WIDTH,), index + 1.0, device=device)]) for index in range(2)]
    *slots, number = (Slot(choices.choice(sorted(PLACES)), first) for first in (*firsts, 0))

    def entry():
        body = [(choices.choice(STATEMENTS), choices.randrange(2), choices.random() < 0.2) for _ in range(3)]
        seen = choices.randrange(2)

        def call(rows):
            x, before = rows.mean(0), slots[seen].get()
            for statement, index, for_one_row in body:
                if not for_one_row or rows.shape[0] == 1:
                    statement(slots[index], slots[1 - index], number, x)
            return rows + slots[0].read(0) - 3 * slots[1].read(0) + number.get(), x if before is None else before

        return call

    return {"first": entry(), "second": entry()}


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_stateful_programs(tmp_path, device, seed):
    exported, eager, choices = program(seed, device), program(seed, device), random.Random(seed)
    examples = {name: (torch.randn(2, WIDTH, device=device),) for name in exported}
    shapes = {name: ({0: dim(high=16)},) for name in exported}
    try:
        package = compiled(exported, examples, tmp_path, device, shapes, validate=False)
    except ingot.ExportError as error:
        assert "more than 16 values" in str(error)
        pytest.skip("the program's state in Python takes too many values, and export says so")
    for name in choices.choices(sorted(eager), k=24):
        rows = torch.randn(choices.choice([1, 1, 2, 7]), WIDTH, device=device)
        expected = eager[name](rows)
        agree(getattr(package, name)(rows), expected)
        agree(exported[name](rows), expected)
