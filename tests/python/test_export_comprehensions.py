"""List comprehensions over a size, or over what a call finds."""

import json

import pytest
import torch
from exporting import agree, compiled, dim, variants
from torch import stack
from torch.nn import functional

import ingot


def loops(folder, device):
    return max(json.dumps(variant["steps"]).count('"op": "loop"') for variant in variants(folder, device))


def over_a_range(x):
    return torch.stack([x[: t + 1].sum(0) * t for t in range(len(x))], dim=-1)


def over_rows(x):
    rows = [row.softmax(0)[None] for row in x]
    rows = torch.cat(rows)
    return rows * 2


def counted(x):
    parts = [a * b for a, b in zip(x, x.flip(0))]
    return stack(parts) / len(parts) if len(parts) > 2 else stack(parts)


def numbered(x):
    column = x.sum()
    return torch.cat([column[:2] + t for t, column in enumerate(x)]) + column


def unbound(x):
    return torch.stack([torch.stack([c * k for k in (1, 2)]).amax(0) for c in x.t().unbind(1)])


def carries_in_a_cell(x):
    state = x[0] * 0

    def step(row):
        nonlocal state
        state = (state + row).tanh()
        return state * 2

    return torch.stack([step(row) for row in x]), state


@pytest.mark.parametrize("model", [over_a_range, over_rows, counted, numbered, unbound])
def test_a_comprehension_runs_at_any_length(model, tmp_path, device):
    package = compiled(model, (torch.randn(7, 4, device=device),), tmp_path, device, ({0: dim(high=500)},))
    assert loops(tmp_path, device) == 1
    for length in (1, 2, 3, 61):
        agree(package(x := torch.randn(length, 4, device=device)), model(x))


def filters(x):
    return torch.stack([x[t] for t in range(len(x)) if t != 3])


def indexes_its_list(x):
    rows = [row * 2 for row in x]
    return torch.stack(rows) + rows[-2]


def reverses_its_list(x):
    rows = [row * 2 for row in x]
    rows.reverse()
    return torch.stack(rows)


def extends_its_list(x):
    rows = [row * 2 for row in x]
    rows += [x[0]]
    return torch.stack(rows) / len(rows)


def shares_its_list(x):
    rows = other = [row * 2 for row in x]
    return torch.stack(rows) + sum(other)


def hides_its_list_in_a_cell(x):
    rows = [row * 2 for row in x]
    return torch.stack(rows) + (lambda: rows[5])()


def has_a_len_of_its_own(x, len=lambda items: sum(1 for _ in items)):
    rows = [row * 2 for row in x]
    return torch.stack(rows) / len(rows)


def assigns(x):
    total = x[0] * 0
    return torch.stack([total := total + row for row in x]) + total


def fills_another_list(x):
    seen = []
    return torch.stack([seen.append(row) or row * 2 for row in x]) + seen[4]


def gives_no_tensors(x):
    seen = []
    pairs = [(seen.append(row), 1) for row in x]
    return x * len(pairs) + torch.stack(seen)


def counts_in_python(x):
    counts = [0]

    def scaled(row):
        counts[0] += 1
        return row * counts[0]

    return torch.stack([scaled(row) for row in x])


def advances(x):
    factors = iter(range(99))
    return torch.stack([row * next(factors) for row in x])


def writes_under_its_views(x):
    copy = x * 1
    rows = [row for row in copy]  # noqa: C416
    copy += 1
    return torch.stack(rows)


def grows(x):
    return torch.cat([x[: t + 1] for t in range(len(x))])


def fails_in_a_later_turn(x):
    def first_only(t):
        if t > 0:
            raise KeyError(t)
        return x[t]

    try:
        return torch.stack([first_only(t) for t in range(len(x))])
    except KeyError as error:
        kept = error
    return x * 3 if kept else x


@pytest.mark.parametrize(
    "model",
    [
        *(filters, indexes_its_list, reverses_its_list, extends_its_list, shares_its_list, hides_its_list_in_a_cell),
        *(has_a_len_of_its_own, assigns, fills_another_list, gives_no_tensors, counts_in_python, advances),
        *(writes_under_its_views, grows, fails_in_a_later_turn, carries_in_a_cell),
    ],
)
def test_a_comprehension_whose_turns_or_list_could_show_is_unrolled(model, tmp_path):
    package = compiled(model, (torch.randn(11, 4),), tmp_path, "cpu", ({0: dim(low=11, high=12)},), validate=False)
    assert loops(tmp_path, "cpu") == 0
    agree(package(x := torch.randn(12, 4)), model(x))


def stamp(pattern, place, side):
    """The pattern, stretched over `place`, on a line that cuts it at both ends."""
    width = max(int(place[1] - place[0]), 1)
    stretched = functional.interpolate(pattern[None, None], size=width, mode="linear")[0, 0]
    begin = max(place[0], 0)
    end = min(side, place[1])
    line = pattern.new_zeros(side)
    line[begin:end] = stretched[begin - place[0] : end - place[0]]
    return line


def stamps(patterns, places):
    kept = patterns[:, 0] > 0
    return torch.stack([stamp(pattern, place, 20) for pattern, place in zip(patterns[kept], places[kept])])


def test_each_turn_cuts_by_the_values_that_it_reads(tmp_path, device):
    places = torch.tensor([[2, 9], [-3, 4], [15, 26], [-5, 30], [7, 8], [0, 20], [19, 21], [-1, 1]], device=device)
    patterns = torch.rand(8, 5, device=device) + 0.1
    package = compiled(stamps, (patterns, places), tmp_path, device)
    for count in (1, 2, 3, 5, 8, 8):
        order, some = torch.randperm(8, device=device), patterns.clone()
        some[torch.randperm(8)[count:]] *= -1
        agree(package(some, places[order]), stamps(some, places[order]))


def test_the_greater_of_a_tensor_and_an_int_needs_no_branch_as_a_bound(tmp_path, device):
    def model(x, at):
        return x[: max(at[0], at[1], 2) + 1].sum() * int(min(at[1], 3))

    x = torch.randn(9, device=device)
    package = compiled(model, (x, torch.tensor([4, 1], device=device)), tmp_path, device)
    for at in ([-4, 1], [1, 7], [30, 3]):
        agree(package(x, at := torch.tensor(at, device=device)), model(x, at))


def divides(x, at):
    return x.double() * (max(at[0], 2) / 3)


def writes_through_it(x, at):
    end = max(at[0], 2)
    end += 1
    return x[:end].sum() + at[0]


def wraps_around(x, at):
    small = at[1].to(torch.uint8)
    return x[: max(at[0], 2) - small].sum()


def asks_its_type(x, at):
    end = max(at[0], 2)
    return x[:end].sum() * (2 if isinstance(end, int) else 3)


@pytest.mark.parametrize("model", [divides, writes_through_it, wraps_around, asks_its_type])
def test_where_its_type_could_show_it_is_a_branch(model, tmp_path):
    x = torch.randn(9)
    package = compiled(model, (x, torch.tensor([4, 3])), tmp_path, "cpu", validate=False)
    torch.testing.assert_close(package(x, torch.tensor([7, 3])), model(x, torch.tensor([7, 3])), rtol=1e-5, atol=1e-6)
    with pytest.raises(ingot.InputError, match="as at export"):
        package(x, torch.tensor([0, 3]))
