"""Flex attention, with a score function and a block mask."""

import pytest
import torch
from exporting import agree, compiled, dim, kernels
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

# Each with whether it only adds to the score.
CHANGES = {
    "none": (lambda score, bias: score, True),
    "bias": (lambda score, bias: bias + score - 1, True),
    "cap": (lambda score, bias: (score / 2).tanh() * 2 + bias, False),
    "turned": (lambda score, bias: bias - score, False),
    "twice": (lambda score, bias: score + score, False),
    "weighted": (lambda score, bias: torch.add(bias, score, alpha=2), False),
    "ignored": (lambda score, bias: bias, False),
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


@pytest.mark.parametrize(("name", "masked"), [("none", True), ("bias", True), *((name, False) for name in CHANGES)])
def test_score_function_mask_and_grouped_heads(tmp_path, device, name, masked):
    (change, adds), slopes = CHANGES[name], torch.rand(4, device=device)
    model = model_of(change, slopes, masked)
    package = compiled(model, inputs(20, device), tmp_path, device, ({2: dim("n", 2, 300)},) * 3)
    heavy = {kernel["name"].split("_")[0] for kernel in kernels(tmp_path, device)} & {"attention", "matmul"}
    assert heavy == {"attention" if adds and (name == "none" or not masked) else "matmul"}
    for length in (2, 33, 128, 200):
        q, k, v = inputs(length, device)
        k[0, 0, -1] = torch.nan
        scores = scores_of(q, k, change, slopes, masked)
        weights = scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)
        agree(package(q, k, v), weights @ v.repeat_interleave(2, 1))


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
