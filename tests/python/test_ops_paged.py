"""The paged cache and decode attention of ingot.ops, run eagerly."""

import pytest
import torch
from exporting import agree
from paging import Table, arranged, dense_attention, ints

import ingot
from ingot import ops

FORMS = [(layout, joint) for layout in ("NHD", "HND") for joint in (False, True)]


def wrapper(device, *args, **options):
    return ops.BatchDecodeWithPagedKVCacheWrapper(torch.empty(16, dtype=torch.uint8, device=device), *args, **options)


def problem(device, lengths, dtype=torch.float32, page_size=5, heads=6, kv_heads=2, width=24):
    table = Table(lengths, page_size, sum(lengths) // page_size + len(lengths) + 3, device)
    keys, values = torch.randn(2, table.pages, page_size, kv_heads, width, device=device).to(dtype)
    q = torch.randn(len(lengths), heads, width, device=device).to(dtype)
    return table, q, keys, values, (heads, kv_heads, width, page_size)


@pytest.mark.parametrize(("layout", "joint"), FORMS)
def test_append_writes_its_slots_and_no_others(device, layout, joint):
    table, _, keys, values, _ = problem(device, [23, 4, 0, 61], torch.bfloat16)
    cache, views = arranged(keys, values, layout, joint)
    counts = [7, 4, 0, 50]
    # Slices of one projection, as a model has them.
    new_k, new_v = torch.randn(61, 4, 24, device=device).bfloat16().chunk(2, 1)
    lengths = ops.get_seq_lens(table.indptr, table.last, 5)
    assert lengths.tolist() == table.lengths
    sequences, positions = ops.get_batch_indices_positions(ints([0, 7, 11, 11, 61], device), lengths, 61)
    places = [(b, p) for b, count in enumerate(counts) for p in range(table.lengths[b] - count, table.lengths[b])]
    assert list(zip(sequences.tolist(), positions.tolist())) == places
    assert sequences.dtype == positions.dtype == torch.int32
    ops.append_paged_kv_cache(
        new_k, new_v, sequences, positions, cache, table.indices, table.indptr, table.last, layout
    )
    for token, place in enumerate(places):
        keys[table.place(*place)], values[table.place(*place)] = new_k[token], new_v[token]
    assert torch.equal(views[0], keys) and torch.equal(views[1], values)


def test_a_cache_with_no_page_axis_has_pages_of_one(device):
    table, q, keys, values, sizes = problem(device, [9, 3], page_size=1)
    indptr, indices, last = (tensor.long() for tensor in table.tensors)
    cache = torch.stack([keys[:, 0], values[:, 0]], 1)
    new = torch.randn(2, 2, 2, 24, device=device)
    given = (torch.empty(2, dtype=torch.int32, device=device), torch.empty(2, dtype=torch.int32, device=device))
    ops.get_batch_indices_positions(ints([0, 1, 2], device), torch.tensor([9, 3]), 2, *given)
    ops.append_paged_kv_cache(*new, *given, cache, indices, indptr, last)
    for token, place in enumerate([(0, 8), (1, 2)]):
        keys[table.place(*place)], values[table.place(*place)] = new[:, token]
    decode = wrapper(device)
    decode.plan(indptr, indices, last, *sizes, q_data_type="float32")
    agree(decode.run(q, cache).double(), dense_attention(q, keys, values, table)[0])


@pytest.mark.parametrize(
    ("lengths", "layout", "joint"),
    [
        *(([7, 0, 40, 5], *form) for form in FORMS),
        ([1], "NHD", False),
        ([3, 2100, 0, 257, 700], "HND", True),
        # More parts than the join takes at once, and more sequences than the search for a place's owner does.
        ([2, 9] * 70 + [34_000], "NHD", False),
    ],
)
def test_decode_matches_dense_attention(device, lengths, layout, joint):
    table, q, keys, values, sizes = problem(device, lengths)
    cache, views = arranged(keys, values, layout, joint)
    slots = torch.arange(table.pages * 5).view(-1, 5)
    unused = ~torch.isin(slots, torch.cat([table.gather(slots, sequence) for sequence in range(len(lengths))]))
    for view in views:
        view[unused] = torch.nan
    decode = wrapper(device, layout)
    for window, split in ((-1, True), (-1, False), (0, True), (600, True))[: 4 if joint else 1]:
        decode.plan(*table.tensors, *sizes, window_left=window, q_data_type=torch.float32, disable_split_kv=not split)
        out, lse = decode.run(q, cache, return_lse=True)
        agree((out.double(), lse.double()), dense_attention(q, keys, values, table, window))
        assert lse.dtype == torch.float32


@pytest.mark.parametrize("cap", [2.0, 3000.0])
def test_soft_cap_scales_and_given_results(device, cap):
    table, q, keys, values, sizes = problem(device, [300, 31])
    decode = wrapper(device)
    decode.plan(*table.tensors, *sizes, "NONE", 280, cap, "float32", sm_scale=0.3)
    out, lse = torch.empty(6, 2, 24, device=device).transpose(0, 1), torch.empty(2, 6, device=device)
    got = decode.run(q, (keys, values), q_scale=0.5, k_scale=3.0, v_scale=-2.0, out=out, lse=lse, return_lse=True)
    expected, sums = dense_attention(q, keys, values, table, 280, cap, 0.45)
    assert got[0] is out and got[1] is lse
    agree((out.double(), lse.double()), (-2 * expected, sums), 2e-5)


@pytest.mark.parametrize(
    ("dtype", "cached", "shape"),
    [(torch.bfloat16, torch.bfloat16, (16, 40, 1, 64)), (torch.float16, torch.float8_e4m3fn, (16, 2, 2, 128))],
    ids=["a wide group", "an fp8 cache"],
)
def test_narrow_types(device, dtype, cached, shape):
    if device == "cuda" and cached.itemsize == 1 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no e4m3")
    table, q, keys, values, sizes = problem(device, [530, 16], dtype, *shape)
    keys, values = keys.to(cached), values.to(cached)
    decode = wrapper(device)
    decode.plan(*table.tensors, *sizes, q_data_type=dtype, kv_data_type=cached)
    out = decode.run(q, (keys, values))
    assert out.dtype == dtype
    agree(out.double(), dense_attention(q, keys, values, table)[0], 0.01)


def test_graph_mode_keeps_the_tables_in_the_callers_buffers(device):
    buffers = [torch.zeros(size, dtype=torch.int32, device=device) for size in (3, 200, 2)]
    decode = wrapper(device, "NHD", True, False, *buffers)
    _, q, keys, values, sizes = problem(device, [900, 90])
    graph = None
    for lengths in ([3, 8], [900, 90], [1, 600]):
        table = Table(lengths, 5, len(keys), "cpu")
        decode.plan(*table.tensors, *sizes, q_data_type="float32")
        assert buffers[1][: len(table.order)].tolist() == table.order
        if graph is None:
            out = decode.run(q, (keys, values))
        if device == "cuda" and graph is None:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = decode.run(q, (keys, values))
        if graph is not None:
            graph.replay()
        agree(out.double(), dense_attention(q, keys, values, table)[0])
    with pytest.raises(ValueError, match="batch size of the graph's buffers, 2, got 3"):
        decode.plan(*Table([1, 1, 1], 5, 9, device).tensors, *sizes)
    with pytest.raises(ValueError, match="at most the 200 indices of the buffer, got 201"):
        decode.plan(*Table([1000, 1], 5, 300, device).tensors, *sizes)
    with pytest.raises(ValueError, match="paged_kv_indptr_buffer"):
        wrapper(device, use_cuda_graph=True)


def test_a_pinned_table_may_be_overwritten_once_plan_returns(gpu):
    table, q, keys, values, sizes = problem(gpu, [7, 12])
    pinned, decode = [x.cpu().pin_memory() for x in table.tensors], wrapper(gpu)
    torch.cuda._sleep(200_000_000)
    decode.plan(*pinned, *sizes, q_data_type="float32")
    pinned[2].fill_(1)
    agree(decode.run(q, (keys, values)).double(), dense_attention(q, keys, values, table)[0], 5e-3)


def test_bad_arguments_are_named(device):
    table, q, keys, values, sizes = problem(device, [7, 12])
    indptr, indices, last = table.tensors
    decode = wrapper(device)
    with pytest.raises(RuntimeError, match=r"plan\(\) to have been called"):
        decode.run(q, (keys, values))
    decode.plan(*table.tensors, *sizes, q_data_type="float32")
    for name, value in {"pos_encoding_mode": "ALIBI", "rope_theta": 1e4, "seq_lens": last, "q_data_type": "i8"}.items():
        with pytest.raises(NotImplementedError, match=f"{name} is not supported"):
            decode.plan(*table.tensors, *sizes, **{name: value})
    for name, value in {"sinks": q[0, :, 0], "enable_pdl": True, "q_len_per_req": 2}.items():
        with pytest.raises(NotImplementedError, match=f"{name} is not supported"):
            decode.run(q, (keys, values), **{name: value})
    with pytest.raises(NotImplementedError, match="backend is not supported: expected 'auto', got 'fa3'"):
        wrapper(device, backend="fa3")
    new, at = keys[0, :2], (ints([0, 1], device), ints([0, 0], device))
    cases = {
        "kv_layout": lambda: wrapper(device, "DHN"),
        "multiple of num_kv_heads, got 5 and 2": lambda: decode.plan(*table.tensors, 5, 2, 24, 5),
        "window_left to be at least -1": lambda: decode.plan(*table.tensors, *sizes, window_left=-2),
        "indptr to rise": lambda: decode.plan(indptr.flip(0), indices, last, *sizes),
        "at most the 4 indices": lambda: decode.plan(indptr, indices[:4], last, *sizes),
        r"last_page_len\[0\] from 0 to 5, got 7": lambda: decode.plan(indptr, indices, last + 5, *sizes),
        "not negative": lambda: decode.plan(indptr, -indices, last, *sizes),
        r"indptr of shape \[2\], got \[3\]": lambda: decode.plan(indptr, indices, last[:1], *sizes),
        r"q of shape \[2, 6, 24\], got \[1, 6, 24\]": lambda: decode.run(q[:1], (keys, values)),
        "q_data_type, to be torch.float32, got torch.float16": lambda: decode.run(q.half(), (keys, values)),
        "but the cache has 2 pages": lambda: decode.run(q, (keys[:2], values[:2])),
        r"\[pages, 5, 2, 24\], got \[8, 4, 2, 24\]": lambda: decode.run(q, (keys[:, :4], values[:, :4])),
        "keys and values on axis 1": lambda: decode.run(q, keys),
        "the plan's -1, got 3": lambda: decode.run(q, (keys, values), window_left=3),
        "append_value to be torch.float32": lambda: ops.append_paged_kv_cache(
            new, new.half(), *at, (keys, values), indices, indptr, last
        ),
        r"positions of shape \[2\], got \[1\]": lambda: ops.append_paged_kv_cache(
            new, new, at[0], at[1][:1], (keys, values), indices, indptr, last
        ),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
    # None of the refused plans has replaced the good one.
    agree(decode.run(q, (keys, values)).double(), dense_attention(q, keys, values, table)[0])


def test_the_kernels_refuse_indices_that_are_out_of_range():
    table, q, keys, values, sizes = problem("cpu", [7, 12], torch.bfloat16)
    indptr, indices, last = table.tensors
    before, new = keys.clone(), torch.ones(1, 2, 24).bfloat16()
    for sequence, position, pages in ((2, 0, indices), (0, 10, indices), (1, -1, indices), (0, 0, indices + 8)):
        at = (ints([sequence], "cpu"), ints([position], "cpu"))
        with pytest.raises(ingot.DeviceError, match="a position or a page is out of range"):
            ops.append_paged_kv_cache(new, new, *at, (keys, values), pages, indptr, last)
    assert torch.equal(keys, before)
    with pytest.raises(ingot.DeviceError, match="does not cover nnz tokens"):
        ops.get_batch_indices_positions(ints([0, 1, 2], "cpu"), last, 3)
    decode = wrapper("cpu")
    decode.plan(*table.tensors, *sizes, q_data_type="float32")
    for tensor, message in (
        (indices, "a page index is outside"),
        (last, "last_page_len is out"),
        (indptr, "indptr or"),
    ):
        tensor[0] += 8
        with pytest.raises(ingot.DeviceError, match=message):
            decode.run(q.float(), (keys.float(), values.float()))
        tensor[0] -= 8


def test_an_empty_batch(device):
    table, q, keys, values, sizes = problem(device, [])
    none = ints([], device)
    ops.append_paged_kv_cache(keys[0, :0], keys[0, :0], none, none, (keys, values), none, table.indptr, none)
    decode = wrapper(device)
    decode.plan(*table.tensors, *sizes, q_data_type="float32")
    assert decode.run(q, (keys, values)).shape == (0, 6, 24)
