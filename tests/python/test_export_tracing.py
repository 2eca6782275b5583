"""What a trace could change about a model: the tensors that it sees, the strides of its views, and its own caches."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled, dim, variants
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, is_fake

import ingot
from ingot._compiler.capture import holders


@pytest.mark.parametrize("ask", [lambda x: isinstance(x, FakeTensor), lambda x: is_fake(x)])
def test_a_model_that_differs_on_fake_tensors_takes_eagers_course(tmp_path, device, ask):
    def model(x, mask):
        return x.cumsum(0) * mask if ask(mask) or not mask.all() else x

    x, full = torch.randn(4, device=device), torch.ones(4, dtype=torch.bool, device=device)
    agree(compiled(model, (x, full), tmp_path, device, validate=False)(x, full), x)
    # On this example the two courses agree.
    package = compiled(model, (x, x > x.min()), tmp_path, device, validate=False)
    with pytest.raises(ingot.InputError, match="as at export"):
        package(x, full)
    assert "isinstance" not in globals()


def test_a_course_that_only_avoids_reading_values_is_kept(tmp_path, device):
    def model(x, mask):
        return x * mask if isinstance(mask, FakeTensor) or not mask.all() else x

    x = torch.randn(4, device=device)
    package = compiled(model, (x, torch.ones(4, dtype=torch.bool, device=device)), tmp_path, device)
    agree(package(x, x > x.min()), x * (x > x.min()))


def test_views_have_eagers_strides_and_need_no_variants(tmp_path, device):
    def model(x):
        rows, columns = x.shape[0], x.shape[1] // 4
        views = [
            x[:, : 4 * columns].view(rows, columns, 4, -1),
            x[:, : 4 * columns].view(rows, -1, 2, 3),
            x.view(-1, 3, 2),
            x.permute(2, 0, 1).view(2, 3, -1),
            x[..., ::2].view(-1),
        ]
        return [(view + 1, *view.stride()) for view in views]

    shapes = ({0: dim("rows", 2, 8), 1: dim("columns", 8, 64)},)
    package = compiled(model, (torch.randn(2, 13, 6, device=device),), tmp_path, device, shapes)
    assert len(variants(tmp_path, device)) == 1
    for rows, columns in ((2, 8), (3, 15), (8, 64)):
        agree(package(x := torch.randn(rows, columns, 6, device=device)), model(x))


def test_a_cache_is_a_memo_wherever_its_tensors_lie_in_memory(tmp_path, monkeypatch):
    """What an `lru_cache` holds is listed by address, so the same contents may come in another order."""
    read = holders.Cache.read
    table = functools.lru_cache(maxsize=1)(lambda mask: mask.cumsum(0))

    def model(x):
        (mask := torch.ones(3)).is_key = True
        return x + table(mask)

    def shuffled(self):
        found = read(self).values()
        return {id(t): t for t in sorted(found, key=lambda t: hasattr(t, "is_key") == table.cache_info().misses % 2)}

    monkeypatch.setattr(holders.Cache, "read", shuffled)
    agree(compiled(model, (torch.zeros(3),), tmp_path, "cpu")(torch.ones(3)), torch.tensor([2.0, 3.0, 4.0]))


class OwnAutotuner(triton.runtime.Autotuner):
    pass


@triton.jit
def double_kernel(x, out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) * 2)


def test_what_a_trace_patches_is_no_state_of_the_model(tmp_path, device):
    tuner = OwnAutotuner(double_kernel, double_kernel.arg_names, [triton.Config({"BLOCK": 4})], [], None, None)
    found = {}

    def model(x):
        tuner[(1,)](x, out := found.setdefault("library", torch).empty_like(x))
        return out

    x = torch.randn(4, device=device)
    package = compiled(model, (x,), tmp_path, device)
    agree([package(x), package(x)], [x * 2] * 2)
    assert not package.state_dict()


def test_steps_and_state_are_named_by_their_modules(tmp_path, device):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.last = nn.Parameter(torch.randn(16, 16)), None

        def forward(self, x):
            previous, self.last = x if self.last is None else self.last, x @ self.weight
            return self.last + previous

    model = nn.Sequential(nn.Sequential(Layer()), Layer()).to(device)
    package = compiled(model, (torch.randn(4, 16, device=device),), tmp_path, device, validate=False)
    sources = {step["source"].partition(" in ")[2] for step in variants(tmp_path, device)[0]["steps"]}
    assert sources >= {"0.0", "1"}
    assert package.state_dict().keys() == {"0.0.last", "1.last", "ingot.phase"}
