"""ingot.ops under torch.compile with no graph break, and through ingot.export."""

import pytest
import torch
from exporting import agree, compiled, dim, plan_of
from paging import Table, arranged, dense_attention, ints, kept_tokens
from test_backend import seen  # noqa: F401
from torch._dynamo.testing import CompileCounterWithBackend

import ingot
from ingot import ops

SIZES = (6, 2, 24, 5)
PAGES = 300
BACKENDS = ["inductor", "ingot"]


@pytest.fixture(autouse=True)
def _only_seeds_are_left_to_pytorch(seen):  # noqa: F811
    ingot.op  # noqa: B018 (a checkout that is not installed offers the backend at the first use of a name)
    yield
    assert all("random_key" in str(op) for op in seen.left)
    torch.compiler.reset()


def caches(device):
    return torch.randn(2, PAGES, 5, 2, 24, device=device).unbind()


def new_tokens(table, device):
    """The last token of each sequence."""
    batch = len(table.lengths)
    return *torch.randn(2, 1, batch, 2, 24, device=device)[:, 0].unbind(), ints(range(batch + 1), device)


def append_by_hand(table, keys, values, new_k, new_v):
    for sequence, length in enumerate(table.lengths):
        place = table.place(sequence, length - 1)
        keys[place], values[place] = new_k[sequence], new_v[sequence]


@pytest.mark.parametrize("backend", BACKENDS)
def test_append_compiles_once_for_every_size(device, backend):
    forms = [(layout, joint) for layout in ("NHD", "HND") for joint in (False, True)]

    def append(new_k, new_v, new_indptr, lengths, every, indptr, indices, last):
        places = ops.get_batch_indices_positions(new_indptr, lengths, new_k.shape[0])
        for (layout, _), cache in zip(forms, every):
            ops.append_paged_kv_cache(new_k, new_v, *places, cache, indices, indptr, last, layout)

    counter = CompileCounterWithBackend(backend)
    function = torch.compile(append, fullgraph=True, dynamic=True, backend=counter)
    keys, values = caches(device)
    every, views = zip(*(arranged(keys, values, *form) for form in forms))
    for lengths in ([7, 31, 15, 1, 2, 3, 4], [9, 5, 100]):
        table = Table(lengths, 5, PAGES, device)
        new_k, new_v, new_indptr = (x.clone() for x in new_tokens(table, device))
        function(new_k, new_v, new_indptr, ints(lengths, device), every, *table.tensors)
        append_by_hand(table, keys, values, new_k, new_v)
        assert all(torch.equal(k, keys) and torch.equal(v, values) for k, v in views)
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_new_plan_needs_no_new_graph(device, backend):
    decode = ops.BatchDecodeWithPagedKVCacheWrapper(torch.empty(1, device=device))
    counter = CompileCounterWithBackend(backend)
    run = torch.compile(lambda q, cache: decode.run(q, cache, return_lse=True), fullgraph=True, backend=counter)
    keys, values = caches(device)
    # The same number of pages each time. Only the first has no sequence to split.
    for lengths in ([250, 248, 241], [1, 730, 8], [399, 5, 336]):
        table, q = Table(lengths, 5, PAGES, device), torch.randn(3, 6, 24, device=device)
        decode.plan(*table.tensors, *SIZES, q_data_type="float32")
        assert (decode._plan_info.device.type, decode._plan_info.dtype) == ("cpu", torch.int64)
        agree([x.double() for x in run(q, (keys, values))], list(dense_attention(q, keys, values, table)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_equal_seeds_give_equal_samples(device, backend):
    def draw(probs, top_k, generator, seed):
        return (
            ops.top_k_top_p_sampling_from_probs(probs, top_k, 0.6),
            ops.top_k_top_p_sampling_from_probs(probs, top_k, 0.6),
            ops.top_k_top_p_sampling_from_probs(probs, top_k, 0.6, generator=generator),
            ops.top_k_top_p_sampling_from_probs(probs, top_k, 0.6, seed=seed, offset=4),
            ops.top_k_renorm_probs(probs, top_k),
        )

    probs, top_k = torch.rand(64, 50, device=device), torch.randint(5, 30, (64,), dtype=torch.int32, device=device)
    arguments = (probs, top_k, generator := torch.Generator(device), torch.tensor([3], device=device))
    function = torch.compile(draw, fullgraph=True, backend=backend)
    runs = []
    for version in (draw, function):
        torch.manual_seed(1)
        generator.manual_seed(2)
        runs.append([version(*arguments) for _ in range(2)])
    agree(runs[1], runs[0], 0)
    first, second = runs[1]
    assert len({tuple(tokens.tolist()) for tokens in (*first[:4], *second[:3])}) == 7
    kept = kept_tokens(probs, top_k, 0.6, slack=1e-5)
    assert all(kept[range(64), tokens.cpu()].all() for tokens in first[:4])


def test_replays_of_a_compiled_cuda_graph_differ(gpu):
    function = torch.compile(lambda x: ops.sampling_from_logits(2 * x), fullgraph=True, mode="reduce-overhead")
    logits = torch.randn(64, 50, device=gpu)
    assert len({tuple(function(logits).tolist()) for _ in range(5)}) == 5


def test_a_whole_step_with_its_plan_inside_the_graph(device):
    def step(q, new_k, new_v, new_indptr, cache, indptr, indices, last):
        places = ops.get_batch_indices_positions(new_indptr, ops.get_seq_lens(indptr, last, 5), len(q))
        ops.append_paged_kv_cache(new_k, new_v, *places, cache.unbind(1), indices, indptr, last)
        decode.plan(indptr, indices, last, *SIZES, q_data_type=q.dtype)
        return decode.run(q, cache)

    decode = ops.BatchDecodeWithPagedKVCacheWrapper(torch.empty(1, device=device))
    table, q, (keys, values) = Table([600, 4], 5, PAGES, device), torch.randn(2, 6, 24, device=device), caches(device)
    new, cache = new_tokens(table, device), torch.stack([keys, values], 1)
    got = torch.compile(step, fullgraph=True, backend="aot_eager")(q, *new, cache, *table.tensors)
    append_by_hand(table, keys, values, *new[:2])
    agree(got.double(), dense_attention(q, keys, values, table)[0])
    assert torch.equal(cache, torch.stack([keys, values], 1))


def test_export_with_a_plan_made_beforehand_and_fresh_draws(device, tmp_path):
    table, (keys, values) = Table([300, 4, 60], 5, PAGES, device), caches(device)
    decode = ops.BatchDecodeWithPagedKVCacheWrapper(torch.empty(1, device=device))
    decode.plan(*table.tensors, *SIZES, q_data_type="float32")

    def model(q, probs):
        draws = [ops.min_p_sampling_from_probs(probs, 0.5, check_nan=bool(index)) for index in range(2)]
        return decode.run(q, (keys, values)), ops.top_p_renorm_probs(probs, 0.5), *draws

    q = torch.randn(3, 6, 24, device=device)
    package = compiled(model, (q, torch.rand(2, 50, device=device)), tmp_path, device, (None, {0: dim()}))
    probs = torch.rand(40, 50, device=device)
    out, cut, *draws = package(q, probs)
    agree(out.double(), dense_attention(q, keys, values, table)[0])
    assert torch.equal(cut.cpu() > 0, kept_tokens(probs, top_p=0.5))
    draws += package(q, probs)[2:]
    assert len({tuple(tokens.tolist()) for tokens in draws}) == 4
    assert all(kept_tokens(probs, min_p=0.5)[range(40), tokens.cpu()].all() for tokens in draws)
    probs[7, 3] = torch.nan
    with pytest.raises(ingot.InputError):
        package(q, probs)


def test_the_kernels_compile_for_an_h100(tmp_path):
    def model(q, new, cache, indptr, indices, last, logits):
        ops.append_paged_kv_cache(new, new, last, last, cache, indices, indptr, last)
        decode = ops.BatchDecodeWithPagedKVCacheWrapper(q)
        decode.plan(indptr, indices, last, 32, 8, 128, 16, q_data_type=q.dtype)
        return decode.run(q, cache), ops.top_k_top_p_sampling_from_logits(logits, 50, 0.9, seed=1)

    floats = [torch.zeros(shape, dtype=torch.bfloat16) for shape in ((2, 32, 128), (2, 8, 128), (4, 2, 16, 8, 128))]
    example = (*floats, *Table([20, 5], 16, 4, "cpu").tensors, torch.zeros(2, 128_256))
    ingot.export(model, example, tmp_path / "model.ingot", targets=["sm_90"], validate=False, tune=False)
    shared = {kernel["name"]: kernel["shared"] for kernel in plan_of(tmp_path / "model.ingot", "sm_90")["kernels"]}
    assert {"_append_pages", "_join_parts", "draw_tokens"} <= shared.keys()
    # Two blocks each of keys and values are in flight, and three programs still fit an SM.
    assert 4 * 16384 <= shared["_decode_pages"] <= 228 * 1024 // 3 - 1024


def test_the_ops_keep_to_their_schemas_and_fakes(device):
    table, (keys, values) = Table([300, 4], 5, PAGES, device), caches(device)
    (new_k, new_v, new_indptr), (indptr, indices, last) = new_tokens(table, device), table.tensors
    q, probs, first = torch.randn(2, 6, 24, device=device), torch.rand(2, 50, device=device), ints([0, 1], device)
    cases = {
        "append_paged_kv_cache": (new_k, new_v, first, first, keys, values, indices, indptr, last, False),
        "get_batch_indices_positions": (new_indptr, last, 2),
        "paged_decode": (q, keys, values, *table.tensors, None, False, True, -1, 0.2, None, 1.0, torch.float32),
        "sample": (probs, None, last, None, None, 0.6, *[None] * 3, 3, None, 0, *[False] * 4, ""),
        "cut_rows": (probs, last, None, None, False, False, ""),
    }
    for name, arguments in cases.items():
        torch.library.opcheck(getattr(torch.ops.ingot, name), arguments, test_utils=("test_schema", "test_faketensor"))
