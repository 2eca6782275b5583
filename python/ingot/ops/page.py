"""Writes new keys and values into a paged cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import cdiv
from ingot._compiler.triton.anywhere import launch
from ingot._compiler.triton.checks import ensure
from ingot._custom.op import op
from ingot.ops import _arguments as check
from ingot.ops._arguments import PagedCache

__all__ = ["append_paged_kv_cache", "get_batch_indices_positions", "get_seq_lens"]

_APPEND = "append_paged_kv_cache"
_LOCATE = "get_batch_indices_positions"
# Of keys, and as many of values: each of a program's 128 threads then has eight 16-byte loads in flight.
_BYTES_PER_PROGRAM = 8192
_TOKENS_PER_PROGRAM = 128


@triton.jit(do_not_specialize=["rows", "batch", "entries", "pages"])
def _append_pages(
    new_k: Ptr, new_v: Ptr, k: Ptr, v: Ptr, sequences: Ptr, positions: Ptr, indices: Ptr, indptr: Ptr,
    a0: Int, a1: Int, a2: Int, b0: Int, b1: Int, b2: Int,
    k0: Int, k1: Int, k2: Int, k3: Int, v0: Int, v1: Int, v2: Int, v3: Int,
    rows: Int, batch: Int, entries: Int, pages: Int,
    HEADS: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token."""
    row = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)
    live = row < rows
    token, head = (row // HEADS).to(tl.int64), (row % HEADS).to(tl.int64)
    d, wanted = tl.arange(0, BLOCK_D).to(tl.int64)[None, :], (tl.arange(0, BLOCK_D) < D)[None, :]
    # These go first, so that they are under way during the three look-ups that depend on each other.
    keys = tl.load(new_k + (token * a0 + head * a1)[:, None] + d * a2, live[:, None] & wanted)
    values = tl.load(new_v + (token * b0 + head * b1)[:, None] + d * b2, live[:, None] & wanted)

    sequence, position = tl.load(sequences + token, live, 0), tl.load(positions + token, live, 0)
    found = live & (sequence >= 0) & (sequence < batch) & (position >= 0)
    entry = tl.load(indptr + sequence, found, 0) + position // PAGE
    found &= (entry >= 0) & (entry < tl.load(indptr + sequence + 1, found, 0)) & (entry < entries)
    page = tl.load(indices + entry, found, 0).to(tl.int64)
    found &= (page >= 0) & (page < pages)
    slot = (position % PAGE).to(tl.int64)
    tl.store(k + (page * k0 + slot * k1 + head * k2)[:, None] + d * k3, keys, found[:, None] & wanted)
    tl.store(v + (page * v0 + slot * v1 + head * v2)[:, None] + d * v3, values, found[:, None] & wanted)
    ensure(found == live, "append_paged_kv_cache: a batch index, a position or a page is out of range")


@triton.jit(do_not_specialize=["tokens", "batch"])
def _locate_tokens(
    indptr: Ptr, lengths: Ptr, sequences: Ptr, positions: Ptr, tokens: Int, batch: Int, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = token < tokens
    sequence = tl.zeros([BLOCK], tl.int32)
    left = batch
    while left > 1:
        half = (left // 2).to(tl.int32)
        sequence += tl.where(tl.load(indptr + sequence + half) <= token, half, 0)
        left -= half
    inside = live & (sequence < batch)
    begin, end = tl.load(indptr + sequence, inside, 0), tl.load(indptr + sequence + 1, inside, 0)
    tl.store(sequences + token, sequence, live)
    tl.store(positions + token, tl.load(lengths + sequence, inside, 0) - (end - token), live)
    covered = (begin <= token) & (token < end)
    ensure(covered == live, "get_batch_indices_positions: append_indptr does not cover nnz tokens")


@op("ingot::append_paged_kv_cache", mutates=("cache", "values"))
def _append(
    new_k: Tensor, new_v: Tensor, sequences: Tensor, positions: Tensor, cache: Tensor, values: Tensor | None,
    indices: Tensor, indptr: Tensor, last_page_len: Tensor, by_head: bool,
) -> None:  # fmt: skip
    k, v = check.cache_views(_APPEND, cache, values, by_head)
    pages, page_size, heads, width = k.shape
    device = k.device
    check.expect_shape(_APPEND, "append_key", new_k, ["nnz", heads, width])
    check.expect_shape(_APPEND, "append_value", new_v, new_k.shape)
    check.expect_dtype(_APPEND, "append_key", new_k, k.dtype)
    check.expect_dtype(_APPEND, "append_value", new_v, k.dtype)
    check.expect_device(_APPEND, device, append_key=new_k, append_value=new_v)
    check.expect_shape(_APPEND, "kv_last_page_len", last_page_len, ["batch"])
    tokens, batch = new_k.shape[0], last_page_len.shape[0]
    sequences = check.index_vector(_APPEND, "batch_indices", sequences, tokens, device)
    positions = check.index_vector(_APPEND, "positions", positions, tokens, device)
    indices = check.index_vector(_APPEND, "kv_indices", indices, "pages", device)
    indptr = check.index_vector(_APPEND, "kv_indptr", indptr, batch + 1, device)
    if page_size == 0:
        raise ValueError(f"{_APPEND}: expected pages with at least one slot, got a cache of shape {list(cache.shape)}")
    block_d = check.block_over(width)
    block_r = min(max(_BYTES_PER_PROGRAM // (block_d * k.element_size()), 1), 256)
    launch(
        _append_pages, (cdiv(tokens * heads, block_r),), new_k, new_v, k, v, sequences, positions, indices, indptr,
        *new_k.stride(), *new_v.stride(), *k.stride(), *v.stride(), tokens * heads, batch, indices.shape[0], pages,
        HEADS=check.fixed(heads), PAGE=check.fixed(page_size), D=check.fixed(width), BLOCK_R=block_r, BLOCK_D=block_d,
        **check.ASSERTING,
    )  # fmt: skip


@op("ingot::get_batch_indices_positions")
def _locate(indptr: Tensor, lengths: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    device = indptr.device
    lengths = check.index_vector(_LOCATE, "seq_lens", lengths.to(device), "batch", device)
    batch = lengths.shape[0]
    indptr = check.index_vector(_LOCATE, "append_indptr", indptr, batch + 1, device)
    if tokens < 0:
        raise ValueError(f"{_LOCATE}: expected nnz to be at least 0, got {tokens}")
    sequences, positions = _located(indptr, lengths, tokens)
    launch(
        _locate_tokens, (cdiv(tokens, _TOKENS_PER_PROGRAM),), indptr, lengths, sequences, positions, tokens, batch,
        BLOCK=_TOKENS_PER_PROGRAM, **check.ASSERTING,
    )  # fmt: skip
    return sequences, positions


def _located(indptr: Tensor, lengths: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    return indptr.new_empty(tokens, dtype=torch.int32), indptr.new_empty(tokens, dtype=torch.int32)


_append.register_fake(lambda *args, **kwargs: None)
_locate.register_fake(_located)


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
    backend: str = "auto",
) -> None:
    """Writes token i of [nnz, heads, head_dim] at `positions[i]` of sequence `batch_indices[i]`, in place.

    The page table must already have room for the new tokens.
    """
    check.refuse(_APPEND, backend=(backend, "auto"))
    cache, values = check.cache_tensors(_APPEND, paged_kv_cache)
    by_head = check.heads_first(_APPEND, kv_layout)
    _append(
        append_key, append_value, batch_indices, positions, cache, values, kv_indices, kv_indptr, kv_last_page_len,
        by_head,
    )  # fmt: skip


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """The number of tokens in each sequence of a page table."""
    check.expect_shape("get_seq_lens", "kv_last_page_len", kv_last_page_len, ["batch"])
    check.expect_shape("get_seq_lens", "kv_indptr", kv_indptr, [kv_last_page_len.shape[0] + 1])
    return (kv_indptr[1:] - kv_indptr[:-1] - 1).clamp(min=0) * page_size + kv_last_page_len


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The sequence and the position of each of `nnz` new tokens, which are the last ones that `seq_lens` counts.

    `batch_indices` and `positions`, where given, receive the results.
    """
    sequences, places = _locate(append_indptr, seq_lens, nnz)
    return _into("batch_indices", batch_indices, sequences), _into("positions", positions, places)


def _into(name: str, out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    check.expect_shape(_LOCATE, name, out, result.shape)
    check.expect_dtype(_LOCATE, name, out, torch.int32)
    return out.copy_(result)
