import itertools

import exporting
import pytest
import torch
from layer_formulas import FULL, follows, near, rotated, with_gradients

import ingot
from ingot import nn

HEADS, WIDTH, LENGTHS = 3, 16, (5, 0, 1, 8)


def integers(values, device):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def offsets_of(lengths, device):
    return integers(itertools.accumulate(lengths, initial=0), device)


def by_sequence(t, freqs, layout, starts, interleaved):
    sequences = t.split(LENGTHS) if layout == "thd" else t.unbind(layout.index("b"))
    results = [rotated(x, freqs[start : start + len(x)], interleaved) for x, start in zip(sequences, starts)]
    return torch.cat(results) if layout == "thd" else torch.stack(results, layout.index("b"))


def cases():
    """Every combination unfused, and in full. Fused, each is a kernel to compile, so a covering few run by default."""
    for layout, *flags in itertools.product(("sbhd", "bshd", "thd"), *[(False, True)] * 4):
        interleaved, partial, shifted, strided = flags
        yield layout, *flags, False
        if FULL or (shifted == (interleaved != partial) and strided == (partial != (layout == "bshd"))):
            yield layout, *flags, True


@pytest.mark.parametrize(("layout", "interleaved", "partial", "shifted", "strided", "fused"), list(cases()))
def test_rope_and_its_gradient_follow_the_formula(device, layout, interleaved, partial, shifted, strided, fused):
    lead = {"sbhd": (6, 4), "bshd": (4, 6), "thd": (sum(LENGTHS),)}[layout]
    t = torch.randn(*lead, HEADS, WIDTH, device=device)
    if strided:
        t = torch.randn(HEADS, *lead, 2 * WIDTH, device=device).movedim(0, -2)[..., 1::2]
    rotary = 6 if partial else WIDTH
    freqs = torch.randn(20, 1, 1, rotary, device=device) * 30
    starts = [3, 0, 11, 7] if shifted else [0] * 4
    options = integers(starts, device) if shifted else None, interleaved, fused
    offsets = offsets_of(LENGTHS, device) if layout == "thd" else None

    def apply(x):
        return nn.apply_rotary_pos_emb(x, freqs, layout, *options, offsets)

    follows(apply, lambda _, x: by_sequence(x, freqs, layout, starts, interleaved), [t.requires_grad_()], None, 2e-6)
    assert torch.equal(apply(t)[..., rotary:], t[..., rotary:])
    assert apply(t).is_contiguous() or not fused


def test_fused_rope_is_exact_at_distant_positions_and_rounds_once(device):
    t = torch.randn(64, 1, HEADS, WIDTH, device=device)
    freqs = (torch.rand(64, 1, 1, WIDTH, device=device) - 0.5) * 2**23
    near([nn.apply_rotary_pos_emb(t, freqs, fused=True)[:, 0]], [rotated(t[:, 0].double(), freqs)], 5e-7)
    exact = rotated(t[:, 0].bfloat16().double(), freqs).bfloat16()
    fused, plain = (nn.apply_rotary_pos_emb(t.bfloat16(), freqs, fused=flag)[:, 0] for flag in (True, False))
    assert (fused != exact).float().mean() < 0.01 < (plain != exact).float().mean()


@pytest.mark.parametrize("fused", [False, True])
def test_each_context_parallel_rank_gets_its_two_chunks(device, fused):
    freqs = torch.randn(16, 1, 1, WIDTH, device=device)

    def share(x, rank):
        return torch.cat([x.chunk(4)[rank], x.chunk(4)[3 - rank]])

    t, packed = torch.randn(12, 2, HEADS, WIDTH, device=device), torch.randn(24, HEADS, WIDTH, device=device)
    whole = torch.stack([rotated(x, freqs[:12]) for x in t.unbind(1)], 1)
    for rank in range(2):
        options = {"fused": fused, "cp_size": 2, "cp_rank": rank}
        near([nn.apply_rotary_pos_emb(share(t, rank), freqs, **options)], [share(whole, rank)])
        local = torch.cat([share(x, rank) for x in packed.split([8, 16])])
        got = nn.apply_rotary_pos_emb(local, freqs, "thd", cu_seqlens=integers([0, 8, 24], device), **options)
        near([got], [torch.cat([share(rotated(x, freqs[: len(x)]), rank) for x in packed.split([8, 16])])])


@pytest.mark.parametrize("fused", [False, True])
def test_new_lengths_and_positions_need_no_new_graph(device, fused):
    torch.compiler.reset()
    t, freqs = torch.randn(14, HEADS, WIDTH, device=device, requires_grad=True), torch.randn(30, 1, 1, WIDTH).to(device)

    def apply(x, starts, offsets):
        return nn.apply_rotary_pos_emb(x, freqs, "thd", starts, fused=fused, cu_seqlens=offsets)

    compiled = torch.compile(apply, fullgraph=True, backend="aot_eager")
    for step, (starts, lengths) in enumerate([((0, 0, 0), (4, 4, 6)), ((9, 1, 2), (1, 0, 13)), ((1, 2, 3), (2, 3, 4))]):

        def alone(x, starts=starts, lengths=lengths):
            *sequences, padding = x.split([*lengths, 14 - sum(lengths)])
            results = [nn.apply_rotary_pos_emb(s[:, None], freqs[p:])[:, 0] for s, p in zip(sequences, starts)]
            return torch.cat([*results, padding])

        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            got = with_gradients(compiled, [t, integers(starts, device), offsets_of(lengths, device)])
        near(got, with_gradients(alone, [t]))


@pytest.mark.parametrize("starts", [[0, 3, 0, 2], [0, 1, -1, 2]])
def test_a_position_outside_the_table_is_an_error(starts):
    t, freqs = torch.randn(6, 4, HEADS, WIDTH), torch.randn(8, 1, 1, WIDTH)
    with pytest.raises(ingot.DeviceError, match="positions inside freqs"):
        nn.apply_rotary_pos_emb(t, freqs, start_positions=integers(starts, "cpu"), fused=True)
    with pytest.raises(IndexError):
        nn.apply_rotary_pos_emb(t, freqs, start_positions=integers(starts, "cpu"))


def test_an_angle_beyond_the_kernels_polynomials_is_an_error():
    with pytest.raises(ingot.DeviceError, match="angles below 2"):
        nn.apply_rotary_pos_emb(torch.randn(6, 4, HEADS, WIDTH), torch.full((8, 1, 1, WIDTH), -1e9), fused=True)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_table_made_for_the_other_pairing_is_an_error(interleaved, fused):
    t = torch.randn(6, 4, HEADS, WIDTH)
    right, wrong = (nn.RotaryPositionEmbedding(6, interleaved=x).cpu()(9)[2:] for x in (interleaved, not interleaved))
    got = nn.apply_rotary_pos_emb(t, right, interleaved=interleaved, fused=fused)
    near([got[:, 0]], [rotated(t[:, 0], right[:6], interleaved)])
    with pytest.raises((RuntimeError, ingot.DeviceError), match="same setting of interleaved"):
        nn.apply_rotary_pos_emb(t, wrong, interleaved=interleaved, fused=fused)


def test_a_package_checks_the_pairing_too(tmp_path):
    t = torch.randn(6, 4, HEADS, WIDTH)
    right, wrong = (nn.RotaryPositionEmbedding(WIDTH, interleaved=x).cpu()(6) for x in (False, True))
    package = exporting.compiled(lambda t, freqs: nn.apply_rotary_pos_emb(t, freqs), (t, right), tmp_path, "cpu")
    near([package(t, right)[:, 0]], [rotated(t[:, 0], right)])
    with pytest.raises(ingot.DeviceError, match="same setting of interleaved"):
        package(t, wrong)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"t": torch.zeros(4, 2, 8), "tensor_format": "thd"}, AssertionError, "needs cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 4])}, ValueError, "cu_seqlens is only"),
        ({"tensor_format": "bhsd"}, ValueError, "tensor_format"),
        ({"freqs": torch.zeros(3, 1, 1, 8)}, ValueError, "for 4 positions, got 3"),
        ({"freqs": torch.zeros(4, 1, 1, 10)}, ValueError, "even width"),
        ({"freqs": torch.zeros(4, 8)}, ValueError, "freqs of shape"),
        ({"freqs": torch.zeros(4, 1, 1, 8, dtype=torch.complex64)}, TypeError, "real angles"),
        ({"start_positions": torch.tensor([1, 2])}, ValueError, "1 start_positions"),
        ({"cp_size": 2, "cp_rank": 2}, ValueError, "cp_rank"),
        ({"t": torch.zeros(4, 1, 2, 8).double()}, TypeError, "float64"),
    ],
)
def test_rope_refuses_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        nn.apply_rotary_pos_emb(
            **{"t": torch.zeros(4, 1, 2, 8), "freqs": torch.zeros(4, 1, 1, 8)} | changes, fused=True
        )


@pytest.mark.parametrize(
    ("options", "shrink"),
    [
        ({}, 1),
        ({"seq_len_interpolation_factor": 2}, 1),
        ({"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 8}, 1 / 2),
        ({"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 4}, 4 / 12),
    ],
)
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_table_of_angles(options, shrink, interleaved):
    table = nn.RotaryPositionEmbedding(16, 0.5, rotary_base=500.0, interleaved=interleaved, **options).bfloat16()
    with torch.autocast(table.inv_freq.device.type):
        got = table(12, offset=3)
    pair = [channel // 2 if interleaved else channel % 4 for channel in range(8)]
    expected = [[(position + 3) * shrink * 500 ** (-2 * i / 8) for i in pair] for position in range(12)]
    torch.testing.assert_close(got.cpu(), torch.tensor(expected).view(12, 1, 1, 8))
    assert list(table.state_dict()) == ["inv_freq"]
