"""Loops over a tensor, and loops whose number of turns a call finds."""

import json

import pytest
import torch
from exporting import agree, compiled, dim, variants
from torch import nn

import ingot


def count_of(op, folder, device):
    return max(json.dumps(variant["steps"]).count(f'"op": "{op}"') for variant in variants(folder, device))


def over_rows(x):
    state, outputs = x.new_zeros(4), []
    for row in x:
        state = (state + row).tanh()
        outputs.append(state)
    return torch.stack(outputs)


def over_columns(x):
    total = x.new_zeros(4)
    for column in x.t().unbind(dim=-1):
        total = total * 0.5 + column
    return total


def zipped(x):
    out = torch.zeros_like(x)
    for target, row, later in zip(out, x, x[1:] * 2):
        target += row * later
    return out


def numbered(x):
    total = x.new_zeros(4)
    for number, row in enumerate(x):
        total = total * 0.5 + row * number
    return total


@pytest.mark.parametrize("model", [over_rows, over_columns, zipped, numbered])
def test_a_loop_over_a_tensor_runs_at_any_length(model, tmp_path, device):
    package = compiled(model, (torch.randn(7, 4, device=device),), tmp_path, device, ({0: dim(high=500)},))
    assert count_of("loop", tmp_path, device) == 1
    for length in (1, 2, 3, 61):
        agree(package(x := torch.randn(length, 4, device=device)), model(x))


def in_place(x):
    found = x[x[:, 0] > 0]
    out = torch.zeros(len(found), device=x.device)
    for i in range(len(found)):
        width = int(found[i, 1].abs().ceil().item()) + 1
        out[i] = nn.functional.interpolate(found[i][None, None], size=width, mode="linear").sum()
    return out


def carried(x):
    total = x.new_zeros(4)
    for row in x[x[:, 0] > 0]:
        total = total * 0.5 + row
    return total


def collected(x):
    rows = []
    for number, row in enumerate(x[x[:, 0] > 0]):
        rows.append(row * number)
    return torch.stack(rows)


def every_other(x):
    found, out = x[x[:, 0] > 0], x.new_zeros(4)
    for i in range(0, len(found), 2):
        out += found[i]
    return out


def two_finds(x):
    out = x.new_zeros(4)
    for row, other in zip(x[x[:, 0] > 0], x[x[:, 0] > -1].flip(0)):
        out += row * other
    return out


def with_found(count, device):
    x = torch.randn(12, 4, device=device) * 3
    x[:, 0] = torch.randperm(12, device=device) - (11.5 - count)
    return x


@pytest.mark.parametrize(
    ("model", "least"), [(in_place, 0), (carried, 1), (collected, 1), (every_other, 0), (two_finds, 0)]
)
def test_a_loop_over_what_a_call_finds(model, least, tmp_path, device):
    package = compiled(model, (with_found(5, device),), tmp_path, device)
    for count in (least, 1, 2, 12):
        agree(package(x := with_found(count, device)), model(x))
    if least:
        with pytest.raises(ingot.InputError, match="as at export"):
            package(with_found(0, device))


def test_a_turn_that_branches_on_what_it_reads_follows_the_example(tmp_path):
    def model(x):
        total = x.new_zeros(4)
        for row in x[x[:, 0] > 0]:
            total += row if row[1] > 0 else -2 * row
        return total

    x = with_found(4, "cpu")
    x[:, 1] = 1
    x[x[:, 0].argmax(), 1] = -1
    package = compiled(model, (x,), tmp_path, "cpu", validate=False)
    agree(package(x * 2), model(x * 2))
    with pytest.raises(ingot.InputError, match="as at export"):
        package(x.abs())


class Experts(nn.Module):
    """The last expert passes its tokens through."""

    def __init__(self, turn):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.named = nn.ModuleDict({f"expert_{i}": expert for i, expert in enumerate(self.experts)})
        self.forward = turn.__get__(self)


def adds_in_place(self, x, chosen):
    out, mask = torch.zeros_like(x), nn.functional.one_hot(chosen, 5).t()
    for place in mask.any(1).nonzero():
        (tokens,) = torch.where(mask[place[0]])
        if tokens.numel() == 0:
            continue
        out.index_add_(0, tokens, x[tokens] if place == 4 else self.experts[place](x[tokens]))
    return out


def carries(self, x, chosen):
    total = x.sum(0)
    for place in torch.where(torch.zeros(5, device=x.device).index_fill(0, chosen, 1))[0]:
        if place < 4:
            total = self.named[f"expert_{place}"](total)
    return total


def counts_in_python(self, x, chosen):
    total, count = x.sum(0), 0
    for place in nn.functional.one_hot(chosen, 5).any(0).nonzero():
        count += 2
        total = total + place * count
    return total


def writes_its_item(self, x, chosen):
    places = nn.functional.one_hot(chosen, 5).any(0).nonzero()
    for place in places:
        place += 1
    return x.sum(0) + places.sum()


def takes_some(self, x, chosen):
    total = x.sum(0)
    for place in nn.functional.one_hot(chosen, 5).any(0).nonzero()[1:]:
        total = total * 2 + place
    return total


def routed(turn, folder, device, **options):
    model, n = Experts(turn).to(device), dim(high=64)
    example = torch.randn(6, 4, device=device), torch.tensor([1, 3, 3, 1, 4, 3], device=device)
    return model, compiled(model, example, folder, device, ({0: n}, {0: n}), **options)


@torch.no_grad()
@pytest.mark.parametrize("turn", [adds_in_place, carries])
def test_a_loop_over_the_experts_that_were_picked(turn, tmp_path, device):
    model, package = routed(turn, tmp_path, device)
    assert count_of("branch", tmp_path, device) >= 4
    for chosen in ([0], [4, 4], [2, 0, 1, 4, 3, 2], [3, 1] * 20):
        given = torch.randn(len(chosen), 4, device=device), torch.tensor(chosen, device=device)
        agree(package(*given), model(*given))


@torch.no_grad()
@pytest.mark.parametrize("turn", [counts_in_python, writes_its_item, takes_some])
def test_a_loop_over_places_that_cannot_be_branches(turn, tmp_path):
    model, package = routed(turn, tmp_path, "cpu", validate=False)
    assert count_of("branch", tmp_path, "cpu") == 0
    given = torch.randn(5, 4), torch.tensor([0, 2, 2, 3, 0])
    agree(package(*given), model(*given))


def test_integers_that_are_the_same_in_every_call_are_not_read(tmp_path):
    def model(x):
        ends, changed = torch.tensor([2, 1, 3]).cumsum(0), torch.tensor([1, 2])
        changed += x[0].long()
        return x.view(torch.cat([torch.tensor([-1]), ends[:1]]).tolist())[: ends[1]] * changed[1].item()

    package = compiled(model, (torch.zeros(8),), tmp_path, "cpu")
    assert count_of("read", tmp_path, "cpu") == 1
    agree(package(x := torch.arange(3.0, 11)), model(x))


def test_a_key_that_is_made_from_a_value_follows_the_example(tmp_path):
    def model(x):
        return x * {"2": 5}.get(f"{x.argmax()}", 1)

    package = compiled(model, (x := torch.tensor([0.0, 1, 2]),), tmp_path, "cpu", validate=False)
    agree(package(x), x * 5)
    with pytest.raises(ingot.InputError, match="as at export"):
        package(-x)


def test_each_read_sees_the_writes_before_it_and_the_example_is_left_alone(tmp_path):
    def model(x, y):
        z = x.t().sin().t_()
        for _ in range(3):
            z = z * 2 if y.sum() > 0 else z + 1
            y -= 1
            z = z - 1 if z[0, 1] > 0 else z
        return z

    x, y = torch.randn(3, 2), torch.tensor([1.5])
    package = compiled(model, (x, y), tmp_path, "cpu", validate=False)
    assert y.item() == 1.5
    agree(package(x, y.clone()), model(x, y))


def test_sizes_that_the_examples_values_do_not_fit_need_an_example(tmp_path):
    def model(x, lengths):
        return sum(part.sum() * 2 if part.sum() > 0 else part.sum() for part in x.split(lengths.tolist()))

    shapes, two = (None, {0: dim(low=2, high=3)}), (torch.ones(6), torch.tensor([2, 4]))
    with pytest.raises(ingot.ExportError, match=r"add an example that has them.*n = 3"):
        compiled(model, two, tmp_path, "cpu", shapes)
    package = compiled(model, [two, (torch.ones(6), torch.tensor([1, 2, 3]))], tmp_path, "cpu", shapes)
    agree(package(x := torch.rand(6), lengths := torch.tensor([3, 1, 2])), model(x, lengths))


def test_an_option_and_a_sequence_in_an_index_may_follow_from_sizes_and_values(tmp_path):
    def model(x):
        y = nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=len(x) > 3)[0]
        y[(x[:, 0].argmax(), x[:, 1].argmin()), (0, 2)] = 7
        return y[[0, len(x) - 1], :]

    package = compiled(model, (torch.randn(5, 4),), tmp_path, "cpu", ({0: dim(high=64)},))
    for length in (1, 3, 4, 30):
        agree(package(x := torch.randn(length, 4)), model(x))


def with_three_or_more(x, count):
    number = count.item()
    torch._check(number >= 3)
    torch._check(number <= len(x))
    return x * x[:number].sum()


def in_a_turn(x, wanted, count):
    for _ in wanted.nonzero():
        x = with_three_or_more(x, count)
    return x + min(len(x), 3)


def in_a_branch(x, wanted, count):
    return torch.cond(wanted[0], with_three_or_more, lambda x, count: x.clone(), (x, count)) + min(len(x), 3)


@pytest.mark.parametrize("model", [in_a_turn, in_a_branch])
def test_a_check_in_a_body_says_nothing_of_calls_that_skip_it(model, tmp_path):
    example = torch.randn(6), torch.tensor([True]), torch.tensor(4)
    package = compiled(model, example, tmp_path, "cpu", ({0: dim(high=64)}, None, None), validate=False)
    agree(package(x := torch.randn(1), torch.tensor([False]), torch.tensor(4)), x + 1)
    agree(package(x := torch.randn(5), torch.tensor([True]), torch.tensor(4)), x * x[:4].sum() + 3)


def test_a_size_that_no_value_can_suit_is_refused_before_anything_runs(tmp_path):
    def model(x, count):
        first = x.narrow(0, 0, min(len(x), 3)).cumsum(0)
        return first, with_three_or_more(x, count + first.isnan().sum())

    package = compiled(
        model, (torch.randn(6), torch.tensor(4)), tmp_path, "cpu", ({0: dim(high=64)}, None), validate=False
    )
    with pytest.raises(ingot.InputError, match="n >= 3"):
        package(torch.randn(1), torch.tensor(3))
