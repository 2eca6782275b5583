"""The sampling functions of ingot.ops, run eagerly, against filters that sort."""

import pytest
import torch
from exporting import agree
from paging import ints, kept_tokens

import ingot
from ingot import ops

VOCABULARY = 128_256
SMALL = 50


def hard_logits(device):
    """Rows that are flat, peaked, full of ties, mostly masked, and with their best tokens all in one lane."""
    logits = torch.randn(6, VOCABULARY) * torch.tensor([1, 5, 3, 2, 1, 0.01])[:, None]
    logits[2] = logits[2].round()
    logits[3, 20:] = -torch.inf
    logits[4, 7::4096] += 9
    return logits.to(device)


def test_cuts_of_a_large_vocabulary(device):
    logits = hard_logits(device)
    probs = logits.softmax(1)
    for top_k in (ints([1, 50, 10, 50, 20, 5000], device), ints([3000, 0, VOCABULARY, 5, 40, 1], device), 1000):
        kept = kept_tokens(logits.double().exp(), top_k).to(device)
        assert torch.equal(ops.top_k_mask_logits(logits, top_k), logits.masked_fill(~kept, -torch.inf))
        kept = probs * kept_tokens(probs, top_k).to(device)
        torch.testing.assert_close(ops.top_k_renorm_probs(probs, top_k), kept / kept.sum(1, True), rtol=1e-4, atol=0)
    for top_p in torch.tensor([[0.9, 0.9, 0.5, 0.99, 0.3, 0.1], [0.0, 1.0, 0.999, 0.0, 0.9, 1.0]], device=device):
        got = ops.top_p_renorm_probs(probs, top_p)
        fewest, most = (kept_tokens(probs, top_p=top_p, slack=slack).to(device) for slack in (-2e-6, 2e-6))
        assert ((got > 0) >= fewest).all() and ((got > 0) <= most).all()
        kept = probs * (got > 0)
        torch.testing.assert_close(got, kept / kept.sum(1, True), rtol=1e-4, atol=0)


def test_no_sample_of_a_large_vocabulary_is_outside_its_set(device):
    logits = hard_logits(device).bfloat16()
    rows = torch.arange(6, device=device).repeat(12)
    top_k, top_p = ints([50, 1000, 3, 50, 20, 0], device), torch.tensor([0.9, 0.6, 0.5, 0.2, 0.5, 0.01], device=device)
    tokens = ops.top_k_top_p_sampling_from_logits(logits, top_k[rows], top_p[rows], rows)
    assert tokens.dtype == torch.int64
    assert kept_tokens(logits.double().softmax(1), top_k, top_p, slack=1e-5)[rows.cpu(), tokens.cpu()].all()
    # Draws reach every depth of a lane, and not only the first block.
    assert len(set((tokens[rows == 5] // 4096).tolist())) > 5


CASES = {
    "sampling_from_probs": {},
    "sampling_from_logits": {},
    "top_k_sampling_from_probs": {"top_k": 7},
    "top_p_sampling_from_probs": {"top_p": 0.4},
    "min_p_sampling_from_probs": {"min_p": 0.2},
    "top_k_top_p_sampling_from_probs": {"top_k": 9, "top_p": 0.6},
    "top_k_top_p_sampling_from_logits": {"top_k": 12, "top_p": 0.6, "filter_apply_order": "joint"},
}


@pytest.mark.parametrize("name", CASES)
def test_frequencies_follow_the_filtered_distribution(device, name):
    logits = torch.randn(2, SMALL, device=device)
    filters = {key: value for key, value in CASES[name].items() if key != "filter_apply_order"}
    expected = logits.softmax(1).cpu() * kept_tokens(logits.softmax(1), **filters, joint=len(CASES[name]) == 3)
    draws = 4000
    rows = torch.arange(2, dtype=torch.int32, device=device).repeat_interleave(draws)
    tokens = getattr(ops, name)(logits if "logits" in name else logits.softmax(1), **CASES[name], indices=rows)
    assert tokens.dtype == torch.int32
    for drawn, weights in zip(tokens.cpu().view(2, draws), expected):
        check_frequencies(drawn, weights)


def check_frequencies(drawn, weights):
    counts, mean = torch.bincount(drawn, minlength=len(weights)), len(drawn) * weights / weights.sum()
    assert counts[weights == 0].sum() == 0
    assert ((counts - mean).abs() <= 4.5 * mean.sqrt() + 1).all()


def test_frequencies_within_a_lane(device):
    probs = torch.zeros(1, 3 * 4096, device=device)
    probs[0, [5, 4101, 8197, 6, 8198, 9000]] = torch.tensor([6.0, 2, 4, 3, 5, 1], device=device)
    tokens = ops.top_p_sampling_from_probs(probs, 0.8, torch.zeros(1500, dtype=torch.int32, device=device))
    check_frequencies(tokens.cpu(), (probs * (probs > 2.5))[0].cpu())


def test_seeds(device):
    probs = torch.rand(64, SMALL, device=device)

    def draw(**options):
        return ops.sampling_from_probs(probs, **options).tolist()

    generator = torch.Generator(device).manual_seed(5)
    first, second = draw(generator=generator), draw(generator=generator)
    assert first != second and first == draw(generator=generator.manual_seed(5))
    torch.manual_seed(5)
    assert [draw(), draw()] == [first, second]
    big = 2**64 - 3
    assert draw(seed=big, offset=2**40) == draw(seed=big, offset=2**40) != draw(seed=big, offset=0) == draw(seed=big)
    seeds = torch.tensor([-3, 9] * 32, device=device)
    each = draw(seed=seeds, offset=torch.tensor([2**40], device=device))
    assert each[::2] == draw(seed=big, offset=2**40)[::2] and each[1::2] == draw(seed=9, offset=2**40)[1::2]


def test_graph_replays_draw_anew(gpu):
    probs = torch.rand(64, SMALL, device=gpu)
    ops.top_p_sampling_from_probs(probs, 0.9)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = ops.top_p_sampling_from_probs(probs, 0.9)
    assert len({graph.replay() or tuple(tokens.tolist()) for _ in range(3)}) == 3


def test_rows_with_little_or_nothing_to_draw(device):
    probs = torch.zeros(4, SMALL, device=device)
    probs[1], probs[1, 8], probs[2, 49], probs[3, 3] = torch.nan, 0.1, 1e-30, torch.inf
    tokens, valid = ops.sampling_from_probs(probs, return_valid=True)
    assert (tokens.tolist(), valid.tolist()) == ([0, 8, 49, 0], [False, True, True, False])
    tokens, valid = ops.sampling_from_logits(probs.log(), return_valid=True)
    assert (tokens.tolist(), valid.tolist()) == ([0, 8, 49, 3], [False, True, True, True])
    assert ops.top_k_top_p_sampling_from_logits(torch.ones(2, 1, device=device), 1, 0.5).tolist() == [0, 0]
    assert ops.sampling_from_probs(probs[:0]).shape == (0,)
    with pytest.raises(ValueError, match="contains NaN"):
        ops.sampling_from_probs(probs, check_nan=True)


@pytest.mark.parametrize("value", [0, torch.nan])
def test_a_row_with_nothing_to_draw_is_an_error_unless_the_caller_asks_which_are_valid(value):
    probs = torch.rand(3, SMALL)
    probs[1] = value
    with pytest.raises(RuntimeError):
        torch.multinomial(probs, 1)
    for call, x in (
        (ops.sampling_from_probs, probs),
        (ops.sampling_from_logits, probs.log()),
        (lambda x, **options: ops.top_k_top_p_sampling_from_logits(x, 5, 0.9, **options), probs.log()),
    ):
        with pytest.raises(ingot.DeviceError, match="finite, positive mass"):
            call(x)
        assert call(x, return_valid=True)[1].tolist() == [True, False, True]
        assert call(x, indices=torch.tensor([2, 0])).shape == (2,)


@pytest.mark.parametrize("negative", [-0.25, -torch.inf])
def test_logits_given_as_probabilities_are_an_error(negative):
    logits = torch.rand(3, SMALL)
    logits[2, -1] = negative
    for call in (
        ops.sampling_from_probs,
        lambda x: ops.top_k_top_p_sampling_from_probs(x, 5, 0.9),
        lambda x: ops.top_k_renorm_probs(x, 5),
        lambda x: ops.top_p_renorm_probs(x, 0.9),
    ):
        with pytest.raises(ingot.DeviceError, match="probs that are not negative"):
            call(logits)
    logits[2] = -0.0
    logits[2, 7] = 1
    assert ops.sampling_from_probs(logits)[2] == 7


def test_zeros_of_both_signs_tie_and_strides_are_free(device):
    logits = torch.tensor([0.0, -0.0, -1.0, 1e-45, -1e-45] * 40, device=device).repeat(2, 1).half()
    logits[:, 77] = 2
    got = ops.top_k_mask_logits(logits.t().contiguous().t(), 2)
    agree(got, logits.masked_fill(logits < 0, -torch.inf), 0)


def test_bad_arguments_are_named(device):
    probs = torch.rand(3, SMALL, device=device)
    cases = {
        r"probs of shape \[batch, vocabulary\]": lambda: ops.sampling_from_probs(probs[0]),
        "at least one column": lambda: ops.sampling_from_logits(probs[:, :0]),
        "got torch.int64": lambda: ops.top_k_mask_logits(probs.long(), 1),
        "top_p from 0 to 1, got 1.5": lambda: ops.top_p_sampling_from_probs(probs, 1.5),
        r"top_k of shape \[3\], got \[2\]": lambda: ops.top_k_renorm_probs(probs, ints([1, 2], device)),
        "filter_apply_order": lambda: ops.top_k_top_p_sampling_from_probs(probs, 1, 1.0, None, "top_p_first"),
        "a seed along with the offset": lambda: ops.sampling_from_probs(probs, offset=4),
        "got both": lambda: ops.sampling_from_probs(probs, generator=torch.Generator(device), seed=1),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="top_k to be a tensor or of type int, got float"):
        ops.top_k_sampling_from_probs(probs, 0.5)
    with pytest.raises(NotImplementedError, match="max_top_k is not supported"):
        ops.top_k_top_p_sampling_from_probs(probs, 1, 1.0, max_top_k=4)
    with pytest.raises(ingot.DeviceError, match="an index is not that of a row"):
        ops.sampling_from_probs(probs.cpu(), ints([3], "cpu"))
