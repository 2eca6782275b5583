"""Attention, in the interpreter and as kernels, against its formula."""

import math

import pytest
import torch
from exporting import agree, as_if_tuned, compiled, dim
from interpreting import interpreted
from launched import launched
from torch.nn.functional import scaled_dot_product_attention as attention

aten = torch.ops.aten


def formula(q, k, v, mask=None, diagonal=None, scale=None):
    """The result and the log-sum-exp, in float64. A query that sees no key gives 0."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    score = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        score = score.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else score + mask
    if diagonal is not None:
        score = score.masked_fill(torch.ones_like(score, dtype=torch.bool).triu(diagonal + 1), -math.inf)
    return (score.softmax(-1).nan_to_num(0) @ v).float(), score.logsumexp(-1).nan_to_num(neginf=0).float()


def operands(device, batch, queries, keys, heads=(4, 2), widths=(24, 40), dtype=torch.float32):
    sizes = (heads[0], queries, widths[0]), (heads[1], keys, widths[0]), (heads[1], keys, widths[1])
    return tuple(torch.randn(batch, n, h, d, device=device).to(dtype).transpose(1, 2) for h, n, d in sizes)


def mask_for(q, k, kind):
    """The first query sees nothing, or only keys that are all equally unwanted."""
    seen = torch.rand(q.shape[0], 1, q.shape[2], k.shape[2], device=q.device) < 0.7
    seen[:1, :, :1] = False
    return seen if kind == "bool" else torch.where(seen, torch.randn_like(seen.float()), torch.finfo(torch.float32).min)


def dynamic(most_queries=200, most_keys=200):
    batch, queries, keys = dim("batch", 0, 4), dim("queries", 0, most_queries), dim("keys", 1, most_keys)
    return {0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: keys}, {0: batch, 2: queries, 3: keys}


@pytest.mark.parametrize(("dtype", "causal"), [(torch.float32, True), (torch.bfloat16, True), (torch.float16, False)])
def test_grouped_heads_of_any_width_at_any_size(tmp_path, device, dtype, causal):
    def model(q, k, v):
        return attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2).flatten(2) * 2

    package = compiled(model, operands(device, 2, 9, 7, dtype=dtype), tmp_path, device, dynamic()[:3], validate=False)
    assert len(launched(tmp_path, device)) == 1
    for sizes in ((3, 131, 150), (1, 70, 3), (1, 1, 1), (0, 5, 5), (2, 0, 5)):
        given = operands(device, *sizes, dtype=dtype)
        expected = formula(*given, diagonal=0 if causal else None)[0].transpose(1, 2).flatten(2) * 2
        agree(package(*given).float(), expected, 1e-4 if dtype == torch.float32 else 0.03)


@pytest.mark.parametrize("kind", ["bool", "added"])
@pytest.mark.parametrize(("queries", "keys"), [(70, 200), (3, 1500)], ids=["many queries", "keys in shares"])
def test_masks_and_the_log_sum_exp(tmp_path, device, kind, queries, keys):
    def model(q, k, v, mask):
        if kind == "bool":
            return attention(q, k, v, mask, scale=-0.3, enable_gqa=True), None
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True, attn_mask=mask, scale=-0.3)

    def example(*sizes):
        q, k, v = operands(device, *sizes, widths=(24, 24))
        return q, k, v, mask_for(q, k, kind)

    package = compiled(model, example(2, 3, 7), tmp_path, device, dynamic(queries, keys), validate=False)
    for sizes in ((2, queries, keys - 1), (1, 1, 1), (1, 2, 65)):
        out, lse = package(*(given := example(*sizes)))
        expected = formula(*given, diagonal=None if kind == "bool" else 0, scale=-0.3)
        agree((out, expected[1] if lse is None else lse), expected)


def test_a_computed_mask_and_repeated_heads_are_never_stored(tmp_path, device):
    def model(q, k, v, position):
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        return attention(q, k, v, (torch.arange(1024, device=q.device) <= position)[None])

    given = operands(device, 1, 1, 1024, dtype=torch.bfloat16)
    package = compiled(model, (*given, torch.tensor(5, device=device)), tmp_path, device, validate=False)
    assert [name.partition("_")[0] for name in launched(tmp_path, device)] == ["attention", "reduction"]
    for position in (0, 300, 1023):
        expected = formula(*given, torch.arange(1024, device=device) <= position)[0]
        agree(package(*given, torch.tensor(position, device=device)).float(), expected, 0.02)


def test_the_interpreter_gives_the_formula():
    def model(q, k, v, mask):
        last = aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[:2]
        return *last, attention(q, k, v, mask, enable_gqa=True)

    q, k, v = operands("cpu", 2, 19, 17, widths=(3, 3))
    mask = mask_for(q, k, "bool")
    agree(interpreted(model, (q, k, v, mask))(q, k, v, mask), [*formula(q, k, v, None, -2), formula(q, k, v, mask)[0]])


def test_the_gradient_drops_the_weights_that_the_forward_pass_dropped(tmp_path, device):
    """With values that are the identity, the result shows the weights, and the values' gradient their transpose."""

    def model(q, k, v):
        out, lse, seed, offset = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.25)
        backward = aten._scaled_dot_product_efficient_attention_backward
        return out, backward(v, q, k, v, None, out, lse, seed, offset, 0.25, [True, True, True, False])[2]

    q, k, _ = operands(device, 2, 32, 32, (2, 2), (16, 32))
    v = torch.eye(32, device=device).repeat(2, 2, 1, 1)
    weights, gradient = compiled(model, (q, k, v), tmp_path, device, validate=False)(q, k, v)
    agree(weights, formula(q, k, v)[0] * (weights != 0) / 0.75)
    assert 0.2 < (weights == 0).float().mean() < 0.3
    agree(gradient, weights.mT)


@pytest.mark.parametrize("kind", ["padding", "window", "added"])
def test_blocks_that_a_mask_hides_at_either_end_are_never_read(tmp_path, device, kind):
    def mask_of(q, k, ends):
        key, query = torch.arange(k.shape[2], device=q.device), torch.arange(q.shape[2], device=q.device)[:, None]
        seen = (key >= ends[:, :1]) & (key < ends[:, 1:])
        seen = seen[:, None, None] & ((key - query).abs() < 700 if kind != "padding" else True)
        return torch.where(seen, key / 999, -math.inf).to(q.dtype) if kind == "added" else seen

    def model(q, k, v, ends):
        return attention(q, k, v, mask_of(q, k, ends))

    def example(queries, keys):
        tensors = (torch.randn(4, 1, count, 16, device=device).half() for count in (queries, keys, keys))
        return *tensors, torch.tensor([[0, keys], [300, 420], [keys - 1, keys], [7, 7]], device=device)

    shapes = {2: dim("queries", 17)}, *[{2: dim("keys", 2)}] * 2, None
    package = compiled(model, example(20, 9), tmp_path, device, shapes, validate=False)
    for sizes in ((150, 1200), (17, 513), (70, 100)):
        q, k, v, ends = example(*sizes)
        expected = formula(q, k, v, mask_of(q, k, ends))[0]
        # A block that was read would give 0 times this.
        v[1, :, : 256 * (sizes[1] > 500)] = v[1, :, 512:] = math.nan
        agree(package(q, k, v, ends).to(expected.dtype), expected, 5e-3)


@pytest.mark.parametrize(("kind", "causal"), [("bool", False), ("added", True)])
def test_a_mask_that_all_rows_share_may_change_any_key(tmp_path, device, monkeypatch, kind, causal):
    def model(q, k, v, mask):
        if causal:
            return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True, attn_mask=mask)[0]
        return attention(q, k, v, mask)

    def example(queries, keys):
        seen = torch.ones(4, 1, 1, keys, dtype=torch.bool, device=device)
        seen[1, ..., keys // 2] = seen[2, ..., keys * 2 // 3 :] = seen[3, ..., 0] = False
        added = torch.where(seen, 0, -math.inf).half()
        added[0, ..., keys * 3 // 4] = 4
        return *operands(device, 4, queries, keys, (1, 1), (16, 16), torch.half), seen if kind == "bool" else added

    as_if_tuned(monkeypatch)
    queries, keys = dim("queries", 2), dim("keys", 2)
    shapes = {2: queries}, {2: keys}, {2: keys}, {3: keys}
    package = compiled(model, example(20, 9), tmp_path, device, shapes, validate=False)
    for sizes in ((1100, 1100), (70, 512), (33, 64), (5, 3)):
        given = example(*sizes)
        agree(package(*given).float(), formula(*given, diagonal=0 if causal else None)[0], 0.004)


def test_many_queries_take_taller_blocks(tmp_path, gpu, monkeypatch):
    def example(batch, length):
        shown = torch.arange(length, device=gpu) < torch.randint(length + 1, (batch, 1, 1, 1), device=gpu)
        return *torch.randn(3, batch, 8, length, 48, device=gpu).half().unbind(), shown

    def model(q, k, v, shown):
        return attention(q, k, v, shown)

    as_if_tuned(monkeypatch)
    batch, length = dim("batch", 2, 32), dim("length", 2, 512)
    shapes = *[{0: batch, 2: length}] * 3, {0: batch, 3: length}
    package = compiled(model, tuple(x.clone() for x in example(2, 9)), tmp_path, gpu, shapes, validate=False)
    for sizes in ((16, 512), (22, 385), (22, 383)):
        given = example(*sizes)
        agree(package(*given).float(), formula(*given)[0], 0.004)
