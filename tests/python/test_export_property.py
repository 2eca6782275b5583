"""Random programs of ops, views, writes and launches give what plain PyTorch gives, at random sizes."""

import os
import random

import pytest
import torch
from exporting import agree, compiled, dim
from user_kernels import add_one_2d, scale

WIDTH = 6
PROGRAMS = int(os.environ.get("INGOT_TEST_PROGRAMS", "10"))


class Kernels:
    add_one, double = staticmethod(add_one_2d), staticmethod(scale)


class Plain:
    @staticmethod
    def add_one(x, out=None):
        return (x + 1).contiguous() if out is None else out.copy_(x + 1)

    @staticmethod
    def double(x):
        return x * 2


# Each takes two tensors of `rows` by WIDTH, which may be views of one another, and gives a third.
OPERATIONS = [
    lambda k, a, b, w: a + b,
    lambda k, a, b, w: (a * b).tanh(),
    lambda k, a, b, w: a.softmax(0) - b.mean(1, keepdim=True),
    lambda k, a, b, w: a.cumsum(1) / 3,
    lambda k, a, b, w: (a @ w).relu(),
    lambda k, a, b, w: a @ w + b,
    lambda k, a, b, w: (w @ a.T).T,
    lambda k, a, b, w: a.flip(0).roll(1, 1),
    lambda k, a, b, w: torch.cat([a, b], 1)[:, 2 : 2 + WIDTH],
    lambda k, a, b, w: torch.stack([a, b], 2)[..., 1],
    lambda k, a, b, w: a.T.contiguous().T,
    lambda k, a, b, w: a[:],
    lambda k, a, b, w: a.unflatten(1, (2, 3)).flatten(1),
    lambda k, a, b, w: a.add_(b.clone(), alpha=0.5),
    lambda k, a, b, w: (a[:, 1::2].neg_(), a)[1],
    lambda k, a, b, w: (a[-1].copy_(b.sum(0) / b.shape[0]), b)[1],
    lambda k, a, b, w: k.add_one(a),
    lambda k, a, b, w: k.add_one(a, out=a),
    lambda k, a, b, w: k.add_one(b.clone(), out=a),
    lambda k, a, b, w: (k.add_one(a[:, :3], out=a[:, 3:]), b)[1],
    lambda k, a, b, w: k.add_one(a.T).T,
    lambda k, a, b, w: k.double(a.sin().contiguous()),
]


def program(seed, kernels):
    def run(x, y, w):
        choices = random.Random(seed)
        live = [x, y]
        for _ in range(14):
            a, b = (live[choices.randrange(len(live))] for _ in range(2))
            live.append(OPERATIONS[choices.randrange(len(OPERATIONS))](kernels, a, b, w))
        return [live[-1], *(live[choices.randrange(len(live))] for _ in range(4))]

    return run


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_programs(tmp_path, device, seed):
    def inputs(rows):
        return tuple(torch.randn(n, WIDTH, device=device) / 2 for n in (rows, rows, WIDTH))

    sizes, rows = random.Random(seed), {0: dim("rows", 1, 200)}
    example = inputs(sizes.choice([1, 6, 16]))
    model, shapes = program(seed, Kernels), (rows, rows, None)
    packages = [
        compiled(model, example, tmp_path, device, shapes, validate=False, optimize=optimize)
        for optimize in ((True,) if seed % 3 else (True, False))
    ]
    for count in (1, 2, *sizes.sample(range(3, 201), 3)):
        theirs = inputs(count)
        copies = [[x.clone() for x in theirs] for _ in packages]
        results = [package(*ours) for package, ours in zip(packages, copies)]
        expected = program(seed, Plain)(*theirs)
        for got, ours in zip(results, copies):
            agree(got, expected, 1e-3)
            agree(ours, list(theirs), 1e-3)
        for unoptimised in results[1:]:
            agree(results[0], unoptimised, 1e-3)
