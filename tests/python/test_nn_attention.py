import itertools

import layer_formulas as formulas
import pytest
import torch
from layer_formulas import attended, first_norm, follows, near, randomized, with_gradients, within
from torch.nn import functional

from ingot import nn

HEADS, GROUPS, WIDTH, HIDDEN = 6, 2, 8, 48
CAUSAL = (-1, 0)


def qkv(device, queries, keys, value_width=WIDTH):
    shapes = (*queries, HEADS, WIDTH), (*keys, GROUPS, WIDTH), (*keys, GROUPS, value_width)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def offsets_of(lengths, device):
    return torch.tensor(list(itertools.accumulate(lengths, initial=0)), dtype=torch.int32, device=device)


@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
@pytest.mark.parametrize("keys", [5, 3, 8])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"window": CAUSAL}),
        ({"attn_mask_type": "no_mask", "softmax_scale": 0.2}, {"scale": 0.2}),
        ({"attn_mask_type": "causal_bottom_right"}, {"window": CAUSAL, "bottom_right": True}),
        ({"window_size": (1, 0)}, {"window": (1, 0)}),
        ({"attn_mask_type": "no_mask", "window_size": (2, 1)}, {"window": (2, 1), "bottom_right": True}),
    ],
)
def test_masks_and_windows(device, layout, keys, options, expected):
    axis = layout.index("b")
    inputs = qkv(device, *([(2, n) if axis == 0 else (n, 2) for n in (5, keys)]), value_width=16)
    follows(
        nn.DotProductAttention(HEADS, (WIDTH, 16), GROUPS, qkv_format=layout, **options),
        lambda _, *all: torch.stack([attended(*one, **expected) for one in zip(*[x.unbind(axis) for x in all])], axis),
        inputs,
    )


def test_biases_and_arbitrary_masks(device):
    layer = nn.DotProductAttention(HEADS, WIDTH, GROUPS, qkv_format="bshd", attn_mask_type="arbitrary")
    hidden = torch.rand(1, HEADS, 5, 7, device=device) < 0.4
    hidden[:, :, 2] = True
    inputs = [*qkv(device, (1, 5), (1, 7)), torch.randn(1, HEADS, 5, 7, device=device, requires_grad=True)]
    for kind, factor in (("post_scale_bias", 1), ("pre_scale_bias", WIDTH**-0.5)):
        options = {"core_attention_bias_type": kind, "checkpoint_core_attention": True}
        follows(
            lambda q, k, v, bias, o=options: layer(q, k, v, hidden, core_attention_bias=bias, **o),
            lambda _, q, k, v, bias, f=factor: attended(q[0], k[0], v[0], bias=bias[0] * f, hidden=hidden[0])[None],
            inputs,
        )
    usual = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3], device=device)
    for given, slopes in ((None, usual), (usual.flip(0), usual.flip(0))):
        options = {"attn_mask_type": "no_mask", "core_attention_bias_type": "alibi", "alibi_slopes": given}
        follows(
            lambda *all, o=options: layer(*all, **o),
            lambda _, q, k, v, s=slopes: attended(q[0], k[0], v[0], bottom_right=True, slopes=s)[None],
            inputs[:3],
        )


PADDINGS = {
    "padding": {},
    "padding_causal": {"window": CAUSAL},
    "padding_causal_bottom_right": {"window": CAUSAL, "bottom_right": True},
}


@pytest.mark.parametrize("mask_type", PADDINGS)
@pytest.mark.parametrize("form", ["masks", "offsets", "same offsets"])
def test_padded_batches(device, mask_type, form):
    lengths = [(2, 5, 3), (2, 5, 3) if form == "same offsets" else (4, 1, 5)]
    real = [torch.arange(5, device=device) < torch.tensor(n, device=device)[:, None] for n in lengths]
    if form == "masks":
        real = [rows[:, [3, 0, 4, 1, 2]] for rows in real]
        options = {"attention_mask": tuple(~rows[:, None, None] for rows in real)}
    else:
        offsets = {n: offsets_of(n, device) for n in lengths}
        options = {"cu_seqlens_q": offsets[lengths[0]], "cu_seqlens_kv": offsets[lengths[1]]}

    def formula(_, q, k, v):
        out = q.new_zeros(3, 5, HEADS * WIDTH)
        for b, (queries, keys) in enumerate(zip(*real)):
            out[b, queries] = attended(q[b, queries], k[b, keys], v[b, keys], **PADDINGS[mask_type])
        return out

    layer = nn.DotProductAttention(HEADS, WIDTH, GROUPS, qkv_format="bshd", attn_mask_type=mask_type)
    follows(lambda *all: layer(*all, **options), formula, qkv(device, (3, 5), (3, 5)))


@pytest.mark.parametrize("mask_type", PADDINGS)
@pytest.mark.parametrize("longest", [None, 6])
@pytest.mark.parametrize("form", ["self", "cross", "gaps"])
def test_packed_sequences(device, mask_type, longest, form):
    lengths = [(2, 0, 5, 3), (4, 2, 1, 3) if form == "cross" else (2, 0, 5, 3)]
    offsets = {n: offsets_of(n, device) for n in lengths}
    options = {"cu_seqlens_q": offsets[lengths[0]], "cu_seqlens_kv": offsets[lengths[1]]}
    starts = [offsets[n] for n in lengths]
    if form == "gaps":
        starts = [offsets_of((3, 1, 5, 4), device)] * 2
        options |= {"cu_seqlens_q_padded": starts[0], "cu_seqlens_kv_padded": starts[1]}

    def formula(_, q, k, v):
        out = q.new_zeros(13, HEADS * WIDTH)
        for a, m, b, n in zip(starts[0].tolist(), lengths[0], starts[1].tolist(), lengths[1]):
            out[a : a + m] = attended(q[a : a + m], k[b : b + n], v[b : b + n], **PADDINGS[mask_type])
        return out

    layer = nn.DotProductAttention(HEADS, WIDTH, GROUPS, qkv_format="thd", attn_mask_type=mask_type)
    options |= {"max_seqlen_q": longest, "max_seqlen_kv": longest}
    follows(lambda *all: layer(*all, **options), formula, qkv(device, (13,), (13,)))


@pytest.mark.parametrize("dim", [-3, -2])
def test_packed_and_separate_qkv_agree_in_one_graph(device, dim):
    torch.compiler.reset()
    layer = nn.DotProductAttention(HEADS, WIDTH)

    def forms(x):
        q, k, v = x.unbind(dim)
        return (
            layer(qkv_layer=x, qkv_interleave_dim=dim),
            layer(q, kv_layer=x.narrow(dim, 1, 2), qkv_interleave_dim=dim),
            layer(q, k, v),
            layer(q.contiguous(), k.contiguous(), v.contiguous()),
        )

    def formula(_, x):
        return [attended(*[part[:, 0] for part in x.unbind(dim)], window=CAUSAL)[:, None]] * 4

    x = torch.stack([torch.randn(5, 1, HEADS, WIDTH, device=device) for _ in range(3)], dim).requires_grad_()
    follows(torch.compile(forms, fullgraph=True, backend="aot_eager"), formula, [x])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"attention_mask": torch.ones(1, 1, 1, 4).bool()}, ValueError, "attention_mask has no use"),
        ({"cu_seqlens_q": torch.tensor([0, 4])}, ValueError, "cu_seqlens_q has no use"),
        ({"attn_mask_type": "padding"}, ValueError, "needs attention_mask"),
        ({"attn_mask_type": "arbitrary", "attention_mask": torch.ones(4, 4)}, TypeError, "of bool"),
        ({"window_size": (2, 2)}, ValueError, "window_size"),
        ({"window_size": 2}, TypeError, "window_size to be a pair"),
        ({"core_attention_bias": torch.ones(1)}, ValueError, "no use for core_attention_bias"),
        ({"alibi_slopes": torch.ones(HEADS)}, ValueError, "no use for alibi_slopes"),
        ({"qkv_layer": torch.ones(1)}, ValueError, "qkv_layer alone"),
        ({"qkv_format": "thd"}, ValueError, "expected thd tensors"),
    ],
)
def test_attention_refuses_what_would_have_no_effect(options, error, words):
    with pytest.raises(error, match=words):
        nn.DotProductAttention(HEADS, WIDTH, GROUPS)(*qkv("cpu", (4, 1), (4, 1)), **options)


def test_a_sequence_longer_than_promised_is_an_error():
    offsets = offsets_of((2, 5), "cpu")
    layer = nn.DotProductAttention(HEADS, WIDTH, GROUPS, qkv_format="thd", attn_mask_type="padding")
    with pytest.raises(IndexError, match=r"expected max_seqlen_\w+ of at least \d, the longest .*, got \d"):
        layer(*qkv("cpu", (7,), (7,)), cu_seqlens_q=offsets, cu_seqlens_kv=offsets, max_seqlen_q=5, max_seqlen_kv=4)


def projected(p, x, names, options):
    """The heads of each of `names`. Fused and interleaved, the rows of the weight go group by group."""
    counts = [HEADS if name == "query" else options.get("num_gqa_groups", HEADS) for name in names]
    if not options.get("fuse_qkv_params"):
        return [functional.linear(x, p[f"{n}_weight"], p.get(f"{n}_bias")).view(len(x), -1, WIDTH) for n in names]
    heads = functional.linear(x, p["weight"], p.get("bias")).view(len(x), -1, WIDTH)
    groups = counts[-1] if options.get("qkv_weight_interleaved", True) else 1
    owner = torch.tensor([i for _ in range(groups) for i, n in enumerate(counts) for _ in range(n // groups)])
    return [heads[:, owner == i] for i in range(len(names))]


def transformer(p, x, memory, angles, options):
    """One sequence, as [tokens, hidden]."""
    centered = {"zero_centered": options.get("zero_centered_gamma", False)}
    post_norm = options.get("apply_residual_connection_post_layernorm")

    def head_norm(p, name, x):
        if options.get("qk_norm_type") == "L2Normalization":
            return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        return formulas.norm(x, **within(p, name), eps=1e-6) if within(p, name) else x

    def attention(p, q, k, v, window):
        steps = [
            lambda name, x: formulas.rotated(x, angles[: len(x)], options.get("rotary_pos_interleaved", False)),
            lambda name, x: head_norm(p, name, x),
        ]
        for step in reversed(steps) if options.get("qk_norm_before_rope") else steps:
            q, k = step("q_norm", q), step("k_norm", k)
        return functional.linear(attended(q, k, v, window), **within(p, "proj"))

    own, block = within(p, "self_attention"), within(p, "layernorm_mlp")
    first = within(own, "qkv" if options.get("output_layernorm") else "layernorm_qkv")
    normed = x if options.get("output_layernorm") else first_norm(first, x, **centered)
    branch = attention(own, *projected(first, normed, ("query", "key", "value"), options), CAUSAL)
    activation = formulas.ACTIVATIONS[options.get("activation", "gelu")]
    if options.get("parallel_attention_mlp"):
        return x + branch + formulas.mlp(block, first_norm(block, x), activation)
    x = (normed if post_norm else x) + branch
    if cross := within(p, "inter_attention"):
        normed = first_norm(within(cross, "layernorm_query"), x)
        q = projected(within(cross, "layernorm_query"), normed, ("query",), options)
        kv = projected(within(cross, "key_value"), memory, ("key", "value"), options)
        x = (normed if post_norm else x) + attention(cross, *q, *kv, (-1, -1))
    normed = first_norm(block, x, **centered)
    x = (normed if post_norm else x) + formulas.mlp(block, normed, activation)
    return formulas.norm(x, **within(p, "layernorm")) if options.get("output_layernorm") else x


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_gqa_groups": GROUPS, "normalization": "RMSNorm", "activation": "swiglu", "bias": False},
        {"num_gqa_groups": GROUPS, "fuse_qkv_params": True, "attn_input_format": "bshd"},
        {"num_gqa_groups": GROUPS, "fuse_qkv_params": True, "qkv_weight_interleaved": False},
        {"attn_input_format": "thd", "self_attn_mask_type": "padding_causal", "rotary_pos_interleaved": True},
        {"layer_type": "decoder"},
        {"layer_type": "decoder", "fuse_qkv_params": True, "apply_residual_connection_post_layernorm": True},
        {"output_layernorm": True, "qk_norm_type": "L2Normalization"},
        {"parallel_attention_mlp": True},
        {"qk_norm_type": "RMSNorm"},
        {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True, "zero_centered_gamma": True},
    ],
    ids=lambda options: "-".join(options) or "default",
)
def test_transformer_layer(device, options):
    layer = nn.TransformerLayer(HIDDEN, 80, HEADS, hidden_dropout=0, attention_dropout=0, device=device, **options)
    angles = torch.randn(40, 1, 1, WIDTH, device=device)
    layout, decoder = options.get("attn_input_format", "sbhd"), "layer_type" in options
    inputs = [torch.randn(2, n, HIDDEN, device=device, requires_grad=True) for n in (35, 9)[: 1 + decoder]]

    def run(x, memory=None):
        if layout == "thd":
            return layer(x.flatten(0, 1), rotary_pos_emb=angles, cu_seqlens_q=offsets_of((35, 35), device)).view_as(x)
        x, memory = (t if t is None else t.movedim(0, layout.index("b")) for t in (x, memory))
        return layer(x, encoder_output=memory, rotary_pos_emb=(angles, angles)).movedim(layout.index("b"), 0)

    def formula(p, x, memory=(None, None)):
        return torch.stack([transformer(p, one, other, angles, options) for one, other in zip(x, memory)])

    follows(run, formula, inputs, randomized(layer))


def test_a_transformer_layer_trains_angles_that_need_a_gradient(device):
    layer = nn.TransformerLayer(HIDDEN, 80, HEADS, hidden_dropout=0, attention_dropout=0, device=device)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((9, HIDDEN), (9, 1, 1, WIDTH))]
    follows(
        lambda x, angles: layer(x, rotary_pos_emb=angles),
        lambda p, x, angles: transformer(p, x, None, angles, {}),
        inputs,
        randomized(layer),
    )


def test_the_names_in_a_transformer_layers_checkpoint():
    norm = ["layer_norm_weight", "layer_norm_bias"]
    parts = [f"{part}_{kind}" for kind in ("weight", "bias") for part in ("query", "key", "value")]
    expected = {
        "self_attention.layernorm_qkv": [*norm, *parts],
        "self_attention.proj": ["weight", "bias"],
        "layernorm_mlp": [*norm, "fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias"],
    }
    names = [f"{module}.{name}" for module, own in expected.items() for name in (*own, "_extra_state")]
    assert list(nn.TransformerLayer(HIDDEN, 80, HEADS).state_dict()) == names


@pytest.mark.parametrize("name", ["hidden_dropout", "attention_dropout", "drop_path_rate"])
def test_each_dropout_acts_only_in_training(device, name):
    options = {"hidden_dropout": 0, "attention_dropout": 0, "device": device}
    plain = randomized(nn.TransformerLayer(HIDDEN, 80, HEADS, **options))
    layer = nn.TransformerLayer(HIDDEN, 80, HEADS, **options | {name: 0.5})
    layer.load_state_dict(plain.state_dict())
    x = torch.randn(3, 64, HIDDEN, device=device, requires_grad=True)
    untouched = layer(x) == x
    assert not torch.equal(layer(x), layer(x))
    assert untouched.float().mean().item() == pytest.approx(0 if name == "attention_dropout" else 0.25, abs=0.15)
    assert untouched.all(2).all(0).any() == (name == "drop_path_rate")
    near(with_gradients(layer.eval(), [x]), with_gradients(plain, [x]))
