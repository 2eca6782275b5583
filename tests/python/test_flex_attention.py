"""Flex attention, with a score function and a block mask."""

import torch
from exporting import agree, compiled, dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def reference(q, k, v, slopes):
    at = torch.arange(q.shape[2], device=q.device)
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = q @ k.mT / 4 + slopes[:, None, None] * (at - at[:, None])
    return scores.masked_fill((at > at[:, None]) | (at[:, None] - at > 9), -torch.inf).softmax(-1) @ v


def test_score_function_mask_and_grouped_heads(tmp_path, device):
    slopes = torch.rand(4, device=device)

    def model(q, k, v):
        def window(batch, head, query, key):
            return (key <= query) & (query - key <= 9)

        def alibi(score, batch, head, query, key):
            return score + slopes[head] * (key - query)

        mask = create_block_mask(window, None, None, q.shape[2], k.shape[2], device=q.device)
        return flex_attention(q, k, v, alibi, mask, enable_gqa=True)

    def inputs(length):
        return tuple(torch.randn(2, heads, length, 16, device=device) for heads in (4, 2, 2))

    package = compiled(model, inputs(20), tmp_path, device, ({2: dim("length", 1, 300)},) * 3)
    for length in (1, 33, 128, 200):
        given = inputs(length)
        agree(package(*given), reference(*given, slopes))
