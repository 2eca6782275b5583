"""The corners of attention, each as a package, against PyTorch in float64."""

import pytest
import torch
from decomposing import check_exported, check_lowered, exported
from exporting import agree, compiled
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

aten = torch.ops.aten


@pytest.fixture
def run(tmp_path, device):
    def run(function, *args, **kwargs):
        def model(*tensors):
            given = iter(tensors)
            return function(*(next(given) if torch.is_tensor(x) else x for x in args), **kwargs)

        tensors = tuple(filter(torch.is_tensor, args))
        return exported(model, tensors, None, device, tmp_path)(*tensors)

    return run


@pytest.fixture
def check(run):
    def check(q, k, v, mask=None, tolerance=2e-5, **options):
        wide = mask.double() if mask is not None and mask.is_floating_point() else mask
        expected = sdpa(q.double(), k.double(), v.double(), wide, **options).to(q.dtype)
        torch.testing.assert_close(run(sdpa, q, k, v, mask, **options), expected, rtol=tolerance, atol=tolerance)

    return check


def qkv(q_len, k_len, lead=(2, 3), width=24, value_width=24, dtype=torch.float32):
    shapes = (q_len, width), (k_len, width), (k_len, value_width)
    return [torch.randn(*lead, *shape, dtype=dtype) for shape in shapes]


def test_more_queries_than_keys_and_none_of_either(check):
    for q_len, k_len in [(131, 33), (70, 0), (0, 5)]:
        check(*qkv(q_len, k_len), is_causal=True)


@pytest.mark.parametrize(
    ("dtype", "width", "tolerance"),
    [(torch.float16, 128, 3e-3), (torch.bfloat16, 40, 2e-2), (torch.float32, 300, 2e-5), (torch.float64, 8, 1e-12)],
)
def test_types_and_widths(check, dtype, width, tolerance):
    check(*qkv(150, 140, (1, 2), width, 7, dtype), tolerance=tolerance, is_causal=True, scale=0.11)


def test_masks_broadcast_and_may_hide_whole_rows(check):
    for shape in [(70, 45), (2, 1, 1, 45)]:
        allowed = torch.rand(shape) > 0.6
        allowed[1] = False
        check(*qkv(70, 45), allowed)
        check(*qkv(70, 45), torch.randn(shape).masked_fill(~allowed, -torch.inf))


def test_a_row_masked_by_the_lowest_float_is_uniform(check):
    for q_len, k_len in [(70, 45), (1, 700)]:
        mask = torch.zeros(2, 1, 1, k_len)
        mask[0] = torch.finfo(torch.float32).min
        check(*qkv(q_len, k_len), mask)


def test_grouped_heads_in_prefill_and_decode(check):
    for q_len, k_len in [(1, 40), (5, 9000)]:
        q, (_, k, v) = torch.randn(2, 6, q_len, 24), qkv(0, k_len, (2, 2))
        check(q, k, v, enable_gqa=True, is_causal=q_len > 1)
        check(q, k, v, torch.rand(2, 6, 1, k_len) > 0.5, enable_gqa=True)


def test_causal_heads_that_start_in_groups_of_unequal_size(check):
    """So many keys that only two of the three heads fit the cache together."""
    check(*qkv(70, 16000, lead=(1, 3), width=256, value_width=256), is_causal=True)


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.3])
def test_a_scale_of_any_sign(run, scale):
    q, k, v = torch.randn(3, 1, 2, 70, 16)
    scores = (q @ k.mT * scale).masked_fill(torch.ones(70, 70).triu(1).bool(), -torch.inf)
    got = run(sdpa, q, k, v, is_causal=True, scale=scale)
    torch.testing.assert_close(got, scores.softmax(-1) @ v, rtol=1e-4, atol=1e-4)


def test_other_ranks_and_broadcast_batches(check):
    for lead in [(), (2, 2, 1, 3)]:
        check(*qkv(70, 45, lead))
    check(torch.randn(2, 3, 70, 24), *qkv(0, 45, (1, 1))[1:])


def test_views_of_one_buffer_give_eagers_layout(check):
    q, k, v = torch.randn(2, 70, 3, 4, 24).permute(2, 0, 3, 1, 4)
    check_lowered(sdpa, q, k, v, tolerance=2e-5)
    check(*(x.mT.contiguous().mT for x in (q, k, v)))


def test_the_ops_of_back_ends(run):
    q, k, v = qkv(70, 90)
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)
    got = run(aten._scaled_dot_product_flash_attention_for_cpu.default, q, k, v, is_causal=True)
    torch.testing.assert_close(got, (out, lse))
    got = run(aten._scaled_dot_product_efficient_attention.default, q, k, v, None, True, is_causal=True)
    torch.testing.assert_close((got[0], got[1][..., :70]), (out, lse))
    got = run(
        lambda *args, **kwargs: aten._scaled_dot_product_cudnn_attention(*args, **kwargs)[:2],
        q,
        k,
        v,
        None,
        True,
        is_causal=True,
    )
    torch.testing.assert_close((got[0], got[1][..., 0]), (out, lse))
    got = run(
        lambda *args, **kwargs: aten._scaled_dot_product_flash_attention(*args, **kwargs)[:2], q, k, v, is_causal=True
    )
    torch.testing.assert_close(got[0], sdpa(q, k, v, torch.ones(70, 90, dtype=torch.bool).tril(20)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.float32, 2e-5)])
def test_exported_at_dynamic_sizes(device, tmp_path, dtype, tolerance):
    def attend(x, step, keep):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        return sdpa(q, k, v, is_causal=True), sdpa(q, k, v, keep[:, None, None]), sdpa(step, k, v, enable_gqa=True)

    inputs = [
        (torch.randn(batch, n, 3, 2, 32).to(dtype), torch.randn(batch, 6, 1, 32).to(dtype), torch.rand(batch, n) > 0.3)
        for batch, n in [(2, 48), (1, 1), (3, 131), (1, 600)]
    ]
    batch, n = Dim("batch", min=1, max=8), Dim("n", min=1, max=1024)
    shapes = {0: batch, 1: n}, {0: batch}, {0: batch, 1: n}
    check_exported(attend, inputs, shapes, device, tmp_path, tolerance)


def test_exported_dropout_draws_afresh(device, tmp_path):
    def weights(q):
        return torch.nn.functional.scaled_dot_product_attention(
            q, q, torch.eye(64, device=q.device).expand_as(q), dropout_p=0.25
        )

    q = torch.randn(1, 4, 64, 64, device=device) / 4
    package = compiled(weights, (q,), tmp_path, device)
    first, second = package(q), package(q)
    assert not torch.equal(first, second)
    assert 0.23 < (first == 0).float().mean() < 0.27
    agree(first, (q @ q.mT / 8).softmax(-1) / 0.75 * (first != 0))
