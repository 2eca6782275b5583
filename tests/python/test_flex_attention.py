"""Flex attention, with a score function and a block mask."""

import pytest
import torch
from exporting import agree, compiled, dim, kernels, plan_of
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import ingot

TABLE = torch.randn(8, generator=torch.Generator().manual_seed(0))


def in_place(score, bias):
    score = score.clone()
    score += bias
    return score


# Each with whether the template takes it.
CHANGES = {
    "none": (lambda score, bias: score, True),
    "bias": (lambda score, bias: bias + score - 1, True),
    "cap": (lambda score, bias: (score / 2).tanh() * 2 + bias, True),
    "twice": (lambda score, bias: score * score + score, True),
    "picked": (lambda score, bias: torch.where(score > bias + 100, -torch.inf, score.double().sigmoid().float()), True),
    "ignored": (lambda score, bias: bias, True),
    "looked up": (lambda score, bias: score + TABLE.to(score.device)[(score != score).long() + 3], False),
    "in place": (in_place, False),
}


def sees(query, key):
    """The query at 5 sees nothing."""
    return (key <= query) & (query - key <= 9) & (query != 5)


def scores_of(q, k, change, slopes, masked=True):
    at = torch.arange(q.shape[2], device=q.device)
    scores = q @ k.repeat_interleave(2, 1).mT / 4
    scores = change(scores, slopes[:, None, None] * (at - at[:, None])).expand(scores.shape)
    return scores.masked_fill(~sees(at[:, None], at) & masked, -torch.inf)


def model_of(change, slopes, masked=True, **options):
    def model(q, k, v):
        def score_mod(score, batch, head, query, key):
            return change(score, slopes[head] * (key - query))

        mask = create_block_mask(lambda b, h, i, j: sees(i, j), None, None, q.shape[2], k.shape[2], device=q.device)
        return flex_attention(q, k, v, score_mod, mask if masked else None, enable_gqa=True, **options)

    return model


def inputs(length, device):
    return tuple(torch.randn(2, heads, length, 16, device=device) for heads in (4, 2, 2))


@pytest.mark.parametrize(
    ("name", "masked"), [("none", True), ("bias", True), ("cap", True), *((name, False) for name in CHANGES)]
)
def test_score_function_mask_and_grouped_heads(tmp_path, device, name, masked):
    (change, fused), slopes = CHANGES[name], torch.rand(4, device=device)
    model = model_of(change, slopes, masked)
    package = compiled(model, inputs(20, device), tmp_path, device, ({2: dim("n", 2, 300)},) * 3)
    heavy = {kernel["name"].split("_")[0] for kernel in kernels(tmp_path, device)} & {"attention", "matmul"}
    assert heavy == {"attention" if fused else "matmul"}
    for length in (2, 33, 128, 200):
        q, k, v = inputs(length, device)
        k[0, 0, -1] = torch.nan
        scores = scores_of(q, k, change, slopes, masked)
        weights = scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)
        agree(package(q, k, v), weights @ v.repeat_interleave(2, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_few_queries_with_a_soft_cap_over_keys_that_all_items_share(tmp_path, device, dtype):
    def model(q, k, v, filled):
        mask = create_block_mask(lambda b, h, i, j: j < filled[b], 3, None, q.shape[2], k.shape[2], device=q.device)
        return flex_attention(q, k, v, lambda score, b, h, i, j: (score + h - i).tanh() * 5, mask, enable_gqa=True)

    def given(keys):
        q, k, v = (torch.randn(*sizes, 32, device=device).to(dtype) for sizes in [(3, 6, 2), *[(1, 2, keys)] * 2])
        return q, k, v, torch.tensor([1, keys // 2, keys], device=device)

    keys = {2: dim("keys", 2, 2000)}
    package = compiled(model, given(40), tmp_path, device, (None, keys, keys, None))
    assert not any(kernel["name"].startswith("matmul") for kernel in kernels(tmp_path, device))
    for count in (2, 65, 1500):
        q, k, v, filled = given(count)
        shift = torch.arange(6, device=device)[:, None, None] - torch.arange(2, device=device)[:, None]
        scores = (q.float() @ k.float().repeat_interleave(3, 1).mT / 32**0.5 + shift).tanh() * 5
        weights = scores.masked_fill(torch.arange(count, device=device) >= filled[:, None, None, None], -torch.inf)
        expected = weights.softmax(-1) @ v.float().repeat_interleave(3, 1)
        torch.testing.assert_close(
            package(q, k, v, filled).float(), expected, rtol=0, atol=1e-4 if dtype == torch.float32 else 2e-2
        )


def test_a_score_function_compiles_for_a_gpu(tmp_path):
    model, given = model_of(CHANGES["cap"][0], torch.rand(4)), tuple(x.bfloat16() for x in inputs(20, "cpu"))
    ingot.export(
        model, given, path := tmp_path / "m.ingot", ({2: dim("n", 2, 300)},) * 3, ["sm_90"], tune=False, validate=False
    )
    assert {kernel["name"].split("_")[0] for kernel in plan_of(path, "sm_90")["kernels"]} & {"attention", "matmul"} == {
        "attention"
    }


def test_the_sums_of_each_row(tmp_path, device):
    change, slopes = CHANGES["none"][0], torch.rand(4, device=device)
    model = model_of(change, slopes, return_aux=AuxRequest(lse=True))

    def with_sums(q, k, v):
        result, statistics = model(q, k, v)
        return result, statistics.lse

    package = compiled(with_sums, inputs(20, device), tmp_path, device, ({2: dim("n", 1, 300)},) * 3)
    for length in (1, 33):
        q, k, v = inputs(length, device)
        scores = scores_of(q, k, change, slopes)
        agree(package(q, k, v), (scores.softmax(-1).nan_to_num() @ v.repeat_interleave(2, 1), scores.logsumexp(-1)))
