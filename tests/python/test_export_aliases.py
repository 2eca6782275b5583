"""Views and copies of weights, and what a model does to the arguments that it is given."""

import dataclasses
import functools

import pytest
import torch
from exporting import agree, compiled, dim, variants
from torch import nn

import ingot


class Lazy(nn.Linear):
    packed = None

    def forward(self, x):
        if self.packed is None:
            self.packed = (self.weight.detach() * 2).t()
        return x @ self.packed + self.bias


class Cached(nn.Linear):
    @functools.cached_property
    def scale(self):
        return self.weight.detach().norm(dim=1)

    def forward(self, x):
        return super().forward(x) / self.scale


class Early(nn.Linear):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.transposed = self.weight.detach().t().contiguous().half()

    def forward(self, x):
        return super().forward(x) + x @ self.transposed.float()


@pytest.mark.parametrize("kind", [Lazy, Cached])
def test_what_a_first_call_derives_from_a_weight_follows_an_update(tmp_path, device, kind):
    new, x = kind(12, 12, device=device), torch.randn(2, 12, device=device)
    package = compiled(kind(12, 12, device=device), (x,), tmp_path, device)
    package(x)
    package.update_weights(new.state_dict())
    agree(package(x), new(x))


@pytest.mark.parametrize(("kind", "copy"), [(Lazy, "packed"), (Cached, "scale"), (Early, "transposed")])
def test_a_copy_from_before_export_must_be_updated_with_its_weight(tmp_path, device, kind, copy):
    old, new, x = kind(12, 12, device=device), kind(12, 12, device=device), torch.randn(2, 12, device=device)
    before, after = old(x), new(x)
    package = compiled(old, (x,), tmp_path, device)
    with pytest.raises(ingot.InputError, match=f"'{copy}' was computed from 'weight'"):
        package.update_weights(new.state_dict())
    agree(package(x), before)
    package.update_weights(new.state_dict() | {copy: getattr(new, copy)})
    agree(package(x), after)


def test_an_unrelated_table_does_not_hinder_an_update(tmp_path, device):
    def make():
        model = nn.Linear(12, 12, device=device)
        model.table = torch.arange(12.0, device=device).cos()
        model.register_forward_hook(lambda module, args, result: result * module.table)
        return model

    new, x = make(), torch.randn(2, 12, device=device)
    package = compiled(make(), (x,), tmp_path, device)
    package.update_weights(new.state_dict())
    agree(package(x), new(x))


def test_views_of_a_weight_follow_an_update(tmp_path, device):
    model, x = nn.Linear(4, 4, device=device), torch.randn(4, device=device)
    bits, column = model.weight.detach().view(torch.int32), model.weight.detach()[:, 1]
    package = compiled(lambda x: (bits + 0, model(x) * column), (x,), tmp_path, device)
    model.weight.data.normal_()
    package.update_weights(model.state_dict())
    agree(package(x), (bits, model(x) * column))


def test_a_write_reaches_every_view_of_its_memory(tmp_path, device):
    def make():
        whole = torch.zeros(6, device=device)
        left, right = whole[:4], whole[2:]
        return lambda x: (left.add_(x), right * 1)[1]

    package, eager = compiled(make(), (torch.ones(4, device=device),), tmp_path, device), make()
    for x in torch.randn(3, 4, device=device):
        agree(package(x), eager(x))


@pytest.mark.parametrize("dense", [torch.Tensor.contiguous, lambda x: x.reshape(-1), lambda x: x.flatten()])
def test_strides_that_decide_whether_an_input_is_written_are_checked(tmp_path, device, dense):
    package = compiled(lambda x: dense(x).mul_(2).sum(), (torch.ones(3, 4, device=device),), tmp_path, device)
    agree(package(x := torch.ones(3, 4, device=device)), torch.tensor(24.0, device=device))
    assert (x == 2).all()
    with pytest.raises(ingot.InputError, match="strides"):
        package(x := torch.ones(4, 3, device=device).t())
    assert (x == 1).all()


@dataclasses.dataclass
class Carry:
    h: torch.Tensor


@pytest.mark.parametrize(
    ("model", "argument", "cause"),
    [
        (lambda s: s.update(h=s["h"] + 1) or s, lambda x: {"h": x}, "item 'h' of a dict"),
        (lambda s: s.pop("h") + 1, lambda x: {"h": x}, "item 'h' of a dict"),
        (lambda s: s.setdefault("g", s["h"] + 1), lambda x: {"h": x}, "item 'g' of a dict"),
        (lambda s: s.update(g=s.get("g", 0) + s["h"]) or s, lambda x: {"h": x}, "adds 'g' to a dict"),
        (lambda s: s.append(s[0] * 2) or s[-1], lambda x: [x], "item 1 of a list"),
        (lambda s: setattr(s, "h", s.h + 1) or s.h, Carry, "item 'h' of a Carry"),
        (lambda x: x.unsqueeze_(0) + 1, lambda x: x, "sizes or strides of an input"),
        (lambda x: setattr(x, "data", x + 1) or x, lambda x: x, "assign to .data of an input"),
    ],
)
def test_a_change_that_cannot_reach_the_caller_is_refused(tmp_path, model, argument, cause):
    example = argument(torch.ones(3))
    with pytest.raises(ingot.ExportError, match=cause):
        compiled(model, (example,), tmp_path, "cpu")
    assert repr(example) == repr(argument(torch.ones(3)))


def test_a_dict_that_is_returned_may_gain_items(tmp_path, device):
    def model(features):
        features["mean"] = features["tokens"].mean(0)
        return features

    package, x = compiled(model, ({"tokens": torch.ones(2, 3, device=device)},), tmp_path, device), torch.randn(2, 3)
    agree(package({"tokens": x.to(device)}), model({"tokens": x.to(device)}))


def test_the_order_of_a_dict_is_checked_only_where_it_matters(tmp_path, device):
    example = ({key: torch.ones(2, device=device) for key in "abc"},)
    same, other = ({key: torch.randn(2, device=device) for key in keys} for keys in ("abc", "cba"))
    for model in (lambda d: sum(d.values()) * d["a"], lambda d: {key: value * 2 for key, value in d.items()}):
        agree(compiled(model, example, tmp_path, device)(other), model(other))
    for model in (lambda d: torch.cat(list(d.values())), lambda d: list(d.values())[1] * 2):
        package = compiled(model, example, tmp_path, device)
        agree(package(same), model(same))
        with pytest.raises(ingot.InputError, match="order"):
            package(other)
    with pytest.raises(ingot.ExportError, match="order of its keyword arguments"):
        compiled(lambda **parts: torch.cat(list(parts.values())), example[0], tmp_path, device)


def writes_the_source(copy):
    def model(x):
        source = (x * 1).permute(2, 1, 0)
        result = copy(source)
        source.add_(1)
        return result

    return model


def writes_the_result(copy):
    def model(x):
        source = x.permute(2, 1, 0)
        return copy(source).mul_(2) * 3

    return model


def writes_in_a_branch(copy):
    def body(x):
        source = (x * 1).permute(2, 1, 0)
        copy(source).add_(1)
        return source.contiguous() * 2

    return lambda x: torch.cond(x.sum() < 1e9, body, lambda x: x.permute(2, 1, 0).contiguous() * 3, (x,))


@pytest.mark.parametrize("kind", [writes_the_source, writes_the_result, writes_in_a_branch])
@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.flatten(0, 1),
        lambda x: x.contiguous(),
        lambda x: x[None].permute(0, 3, 1, 2).to(memory_format=torch.channels_last),
    ],
)
def test_a_copy_that_is_a_view_at_size_one(tmp_path, device, kind, copy):
    model = kind(copy)
    package = compiled(
        model, (torch.randn(4, 3, 5, device=device),), tmp_path, device, ({2: dim(high=9)},), validate=False
    )
    for size in (1, 2, 9):
        ours, theirs = (x := torch.randn(4, 3, size, device=device)), x.clone()
        agree((package(ours), ours), (model(theirs), theirs))


def test_a_write_that_nothing_else_sees_needs_no_variant(tmp_path):
    example, shapes = (torch.randn(4, 3, 5),), ({2: dim()},)
    compiled(lambda x: (x * 2).permute(2, 1, 0).flatten(0, 1).relu_(), example, tmp_path, "cpu", shapes)
    assert len(variants(tmp_path, "cpu")) == 1
