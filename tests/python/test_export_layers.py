"""Parts of PyTorch whose own Python cannot be traced as it stands."""

import functools

import pytest
import torch
from exporting import agree, compiled, dim, variants
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention

import ingot


@pytest.mark.parametrize("mask_check", [True, False])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_gives_what_its_fast_path_gives_in_the_padding_too(mask_check, tmp_path, device):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8), mask_check=mask_check).to(device).eval()
    model.norm.bias.normal_()

    def inputs(*rows):
        mask = torch.tensor([[mark == "." for mark in row] for row in rows], device=device)
        return {"src": torch.randn(*mask.shape, 8, device=device), "src_key_padding_mask": mask}

    axes = {0: dim("batch", 2, 8), 1: dim(low=2, high=64)}
    package = compiled(model, inputs("xxxx", "xx.."), tmp_path, device, {"src": axes, "src_key_padding_mask": axes})
    for given in (inputs("xxx..", "x....", "xxxx."), inputs("x.xx.x", "xxxx..")):
        agree(package(**given), model(**given))


def test_causal_biases(tmp_path, device):
    made_before = causal_upper_left(3, 5)

    def model(q, k):
        from_the_end = scaled_dot_product_attention(q, k, k, causal_lower_right(q.shape[2], k.shape[2]))
        return from_the_end, scaled_dot_product_attention(q, k, k, attn_mask=made_before)

    def inputs(queries, keys):
        return torch.randn(1, 2, queries, 16, device=device), torch.randn(1, 2, keys, 16, device=device)

    package = compiled(model, inputs(4, 24), tmp_path, device, ({2: dim("q", 2, 16)}, {2: dim("k", 16, 200)}))
    for given in (inputs(2, 130), inputs(16, 16)):
        agree(package(*given), model(*given))
    assert type(causal_lower_right(2, 3)) is type(made_before)


def test_linspace_of_a_size(tmp_path, device):
    def model(x):
        n = x.shape[0]
        return x + torch.linspace(0, 1, n, device=x.device), torch.linspace(-3, n, steps=n, dtype=torch.float64)

    package = compiled(model, (torch.ones(21, device=device),), tmp_path, device, ({0: dim()},))
    for n in (1, 2, 333):
        x = torch.ones(n, device=device)
        agree([result.cpu() for result in package(x)], [result.cpu() for result in model(x)], 1e-6)


@functools.lru_cache(maxsize=2)
def positions(shape, device):
    return torch.arange(shape[0], device=device)[:, None] / shape[0]


def test_a_cached_function_leaves_its_sizes_symbolic(tmp_path, device):
    def model(x):
        return x + positions(x.shape, x.device) * positions(x[1:].shape, x.device).sum()

    package = compiled(model, (torch.ones(5, 2, device=device),), tmp_path, device, ({0: dim(low=3)},))
    assert len(variants(tmp_path, device)) == 1
    for n in (3, 5, 100):
        agree(package(x := torch.randn(n, 2, device=device)), model(x))


def test_a_branch_on_the_greatest_position_covers_the_range(tmp_path, device):
    def model(x):
        positions = torch.arange(x.shape[0], device=x.device)[None] + 2
        changed = positions.clone().sub_(x.long())
        return x * (3 if torch.max(positions) + 1 > 16 else 5) + (1 if changed.max() > 1 else 0)

    package = compiled(model, (torch.zeros(5, device=device),), tmp_path, device, ({0: dim(low=2, high=64)},))
    for n in (14, 15, 2, 64):
        agree(package(x := torch.rand(n, device=device)), model(x))
    with pytest.raises(ingot.InputError, match="as at export"):
        package(torch.full((5,), 9.0, device=device))


def test_the_grid_sample_that_a_gpu_gives_to_cudnn(tmp_path, device):
    def model(x, grid):
        return nn.functional.grid_sample(x, grid, align_corners=True)

    def inputs(batch):
        return torch.randn(batch, 3, 5, 6, device=device), torch.randn(batch, 4, 7, 2, device=device)

    package = compiled(model, inputs(2), tmp_path, device, ({0: dim(high=8)},) * 2)
    agree(package(*(given := inputs(3))), model(*given))


def test_the_rows_of_a_tensor_whose_size_is_read(tmp_path, device):
    def model(x):
        return torch.stack([row * row.ndim for row in x[x[:, 0] > 0][:2]])

    package = compiled(model, (torch.rand(4, 3, device=device),), tmp_path, device)
    agree(package(x := torch.rand(4, 3, device=device)), model(x))
