"""A size that a kernel takes as a constexpr is an argument of one compiled form, wherever that means the same."""

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled, dim, kernels

import ingot


@triton.jit
def halves_kernel(x, out, N: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, (N + 1) // 2, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + at, at < (N + 1) // 2, 0.0)
    if N > 100:
        total *= 2
    tl.store(out, tl.sum(total) / N)


def test_one_form_serves_every_size(tmp_path, device):
    def model(x):
        out = x.new_empty(1)
        halves_kernel[(1,)](x, out, x.shape[0], 32)
        return out

    package = compiled(model, (torch.randn(7, device=device),), tmp_path, device, ({0: dim(high=4096)},))
    assert len(kernels(tmp_path, device)) <= 2
    for n in (1, 16, 101, 4096):
        x = torch.randn(n, device=device)
        agree(package(x), x[: (n + 1) // 2].sum()[None] * (2 if n > 100 else 1) / n)


@triton.constexpr_function
def sign_of(n):
    return 1 if n else -1


@triton.jit
def differing_kernel(x, out, N: tl.constexpr, WAY: tl.constexpr):
    value = tl.load(x)
    if WAY == "floors":
        result = value + (N - 6) // 4
    elif WAY == "overflows":
        result = value + N * 1_000_000_000 // 500_000_000
    elif WAY == "doubles":
        result = value + ((N + 1e9) - 1e9)
    elif WAY == "wraps":
        result = (value.to(tl.int8) + 120) + N
    elif WAY == "asks":
        result = value + sign_of(N)
    tl.store(out, result)


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("floors", lambda n: (n - 6) // 4),
        ("overflows", lambda n: 2 * n),
        ("doubles", lambda n: n),
        ("wraps", lambda n: (120 + n + 128) % 256 - 128),
        ("asks", lambda n: 1 if n else -1),
    ],
)
def test_a_constexpr_stays_where_an_argument_would_differ(tmp_path, device, way, expected):
    def model(x):
        out = x.new_empty(1)
        differing_kernel[(1,)](x, out, x.shape[0] - 1, way)
        return out

    example, shapes = (torch.zeros(8, device=device),), ({0: dim(high=10)},)
    package = compiled(model, example, tmp_path, device, shapes, validate=False)
    assert [package(torch.zeros(n + 1, device=device)).item() for n in range(10)] == list(map(expected, range(10)))


def test_a_loop_with_long_steps_fixes_only_its_number_of_turns(tmp_path, device):
    def model(x):
        return torch.stack([x[start : start + 1000].sum() for start in range(0, x.shape[0], 1000)])

    package = compiled(model, (torch.randn(7, device=device),), tmp_path, device, ({0: dim(high=1900)},))
    for n in (1, 1000, 1001, 1900):
        agree(package(x := torch.randn(n, device=device)), model(x))
    with pytest.raises(ingot.InputError, match="a size is fixed unless export's dynamic_shapes names it"):
        compiled(model, (x[:3],), tmp_path, device)(x)
