import pytest
import torch
from layer_formulas import follows

from ingot import DeviceError, nn

TOKENS, EXPERTS, K, WIDTH = 37, 5, 2, 40


def routing(device, map_type):
    """The map, probabilities in its shape, and for each row its token and the column of its probability."""
    experts = torch.rand(TOKENS, EXPERTS, device=device).topk(K).indices
    probs = torch.randn(TOKENS, K, device=device).softmax(1)
    rows = sorted((e, t, k) for t, chosen in enumerate(experts.tolist()) for k, e in enumerate(chosen))
    if map_type == "index":
        return experts.int(), probs.requires_grad_(), [(t, k) for _, t, k in rows]
    dense = torch.zeros(TOKENS, EXPERTS, device=device).scatter(1, experts, probs)
    return (dense > 0).int(), dense.requires_grad_(), [(t, e) for e, t, _ in rows]


@pytest.mark.parametrize("map_type", ["mask", "index"])
@pytest.mark.parametrize("count", [TOKENS * K, 50, 2 * TOKENS * K + 3])
def test_rows_are_grouped_by_expert_dropped_or_filled_and_merged(device, map_type, count):
    chosen, probs, rows = routing(device, map_type)
    gains = torch.randn(count, 1, device=device)

    def run(x, probs):
        grouped, row_map = nn.moe_permute(x, chosen, count, map_type=map_type)
        weighted = nn.moe_unpermute(grouped * gains, row_map, probs, map_type=map_type)
        return grouped, weighted, nn.moe_unpermute(grouped * gains, row_map, restore_shape=x.shape, map_type=map_type)

    def formula(_, x, probs):
        grouped, weighted, plain = x.new_zeros(count, WIDTH), torch.zeros_like(x), torch.zeros_like(x)
        for row, (token, column) in enumerate(rows[:count]):
            grouped[row] = x[token]
            weighted[token] += x[token] * gains[row] * probs[token, column]
            plain[token] += x[token] * gains[row]
        return grouped, weighted, plain

    follows(run, formula, [torch.randn(WIDTH, TOKENS, device=device).t().requires_grad_(), probs])


@pytest.mark.parametrize("map_type", ["mask", "index"])
def test_a_round_trip_in_one_graph_returns_the_tokens(device, map_type):
    torch.compiler.reset()
    chosen, probs, _ = routing(device, map_type)

    def trip(x, probs):
        grouped, row_map = nn.moe_permute(x, chosen, TOKENS * K if map_type == "mask" else 0, map_type=map_type)
        return nn.moe_unpermute(grouped, row_map, probs, map_type=map_type)

    x, used = torch.randn(TOKENS, WIDTH, device=device, requires_grad=True), chosen if map_type == "mask" else 1
    compiled = torch.compile(trip, fullgraph=True)
    torch.testing.assert_close(compiled(x, probs), x)
    follows(compiled, lambda _, x, probs: x * (probs * used).sum(1, keepdim=True), [x, probs])


def test_the_layout_of_the_maps(device):
    x = torch.randn(4, WIDTH, device=device)
    mask = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 1], [0, 1, 0]], device=device).bool()
    grouped, row_map = nn.moe_permute(x, mask, 6)
    assert row_map.dtype == torch.int32
    assert row_map.tolist() == [
        [0, 4, -1, 0, 2, -1, 2], [-1, -1, -1, -1, -1, -1, 0], [1, 2, 5, 0, 1, 2, 3], [3, -1, -1, 1, -1, -1, 1],
    ]  # fmt: skip
    torch.testing.assert_close(nn.moe_unpermute(grouped, row_map), x * mask.sum(1, keepdim=True))
    with pytest.warns(DeprecationWarning, match="merging_probs"):
        torch.testing.assert_close(
            nn.moe_unpermute(grouped, row_map, probs=mask / 2), x * mask.sum(1, keepdim=True) / 2
        )

    grouped, row_map = nn.moe_permute(
        x, torch.tensor([[2, 0], [1, 2], [0, 1], [2, 1]], device=device), map_type="index"
    )
    assert row_map.tolist() == [5, 2, 1, 7, 0, 6, 3, 4]
    assert torch.equal(nn.moe_unpermute(grouped, row_map, map_type="index"), torch.cat([x, x]))


@pytest.mark.parametrize("map_type", ["mask", "index"])
def test_no_tokens(device, map_type):
    x, probs = (torch.randn(0, n, device=device, requires_grad=True) for n in (WIDTH, EXPERTS))
    grouped, row_map = nn.moe_permute(x, probs.int(), 0, map_type=map_type)
    nn.moe_unpermute(grouped, row_map, probs, map_type=map_type).sum().backward()
    assert (x.grad.shape, probs.grad.shape) == (x.shape, probs.shape)


@pytest.mark.parametrize("routing", [[[0, 1], [2, 0]], [[0, 1], [-1, 0]], [[0.0, 1.0], [0.5, 0.5]]])
def test_a_mask_of_other_values_is_refused(routing):
    """The usual cause is a list of experts without map_type="index"."""
    with pytest.raises(DeviceError, match="expected a mask of 0 and 1"):
        nn.moe_permute(torch.ones(2, 8), torch.tensor(routing), 4)


@pytest.mark.parametrize("map_type", ["mask", "index"])
def test_merging_fewer_rows_than_the_map_names_is_an_error(map_type):
    chosen, probs, _ = routing("cpu", map_type)
    grouped, row_map = nn.moe_permute(torch.ones(TOKENS, WIDTH), chosen, TOKENS * K, map_type=map_type)
    with pytest.raises(DeviceError, match="every row that row_id_map names"):
        nn.moe_unpermute(grouped[:-1], row_map, probs, map_type=map_type)


def test_bad_arguments_are_refused():
    x, mask = torch.ones(4, 8), torch.ones(4, 2, dtype=torch.int32)
    grouped, row_map = nn.moe_permute(x, mask, 8)
    for call, words in [
        (lambda: nn.moe_permute(x, mask), "positive num_out_tokens"),
        (lambda: nn.moe_permute(x, mask[:3], 6), r"routing_map of shape \[4, n\]"),
        (lambda: nn.moe_permute(x, mask, 8, max_token_num=3), "max_token_num=3"),
        (lambda: nn.moe_permute(x, mask, 8, map_type="list"), "map_type"),
        (lambda: nn.moe_unpermute(grouped, row_map, map_type="index"), "row_id_map that moe_permute gives"),
        (lambda: nn.moe_unpermute(grouped, row_map, torch.ones(4, 3)), "merging_probs"),
        (lambda: nn.moe_unpermute(grouped, row_map, restore_shape=(8, 8)), r"restore_shape \[4, 8\]"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
