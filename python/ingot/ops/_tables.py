"""A page table on its way into a decode plan: its checks, and the buffers that a CUDA graph reads it from."""

import numpy as np
import torch
from torch import Tensor

from ingot.ops import _arguments as check

# indptr, indices and last_page_len.
Tables = tuple[Tensor, Tensor, Tensor]

_NAMES = ("indptr", "indices", "last_page_len")
_BUFFERS = ("paged_kv_indptr_buffer", "paged_kv_indices_buffer", "paged_kv_last_page_len_buffer")


def check_shapes(where: str, tables: Tables, names: tuple[str, str, str] = _NAMES) -> None:
    check.expect_shape(where, names[2], tables[2], ["batch"])
    check.expect_shape(where, names[1], tables[1], ["pages"])
    check.expect_shape(where, names[0], tables[0], [tables[2].shape[0] + 1])
    for name, table in zip(names, tables):
        check.expect_dtype(where, name, table, torch.int32, torch.int64)


def graph_buffers(where: str, buffers: tuple[Tensor | None, ...], wanted: bool, device: torch.device) -> Tables | None:
    indptr, indices, last = buffers
    if not wanted:
        return None
    if indptr is None or indices is None or last is None:
        missing = next(name for name, buffer in zip(_BUFFERS, buffers) if buffer is None)
        raise ValueError(f"{where}: expected {missing} to be a tensor when use_cuda_graph is set, got None")
    check_shapes(where, (indptr, indices, last), _BUFFERS)
    check.expect_device(where, device, **dict(zip(_BUFFERS, buffers)))
    return indptr, indices, last


def summary(where: str, tables: Tables, page_size: int, window: int) -> Tensor:
    """Checks the values. Gives the pages that the cache must have, and the most keys that a query sees."""
    indptr, indices, last = (table.cpu().numpy().astype(np.int64) for table in tables)
    owned = np.diff(indptr)
    if indptr[0] < 0 or (owned < 0).any() or indptr[-1] > len(indices):
        raise ValueError(f"{where}: expected indptr to rise from 0 to at most the {len(indices)} indices, got {indptr}")
    if (wrong := np.flatnonzero((last < 0) | (last > page_size))).size:
        raise ValueError(f"{where}: expected last_page_len[{wrong[0]}] from 0 to {page_size}, got {last[wrong[0]]}")
    used = indices[indptr[0] : indptr[-1]]
    if used.min(initial=0) < 0:
        raise ValueError(f"{where}: expected indices that are not negative, got {used.min()}")
    longest = int(((owned - 1) * page_size + last).max(initial=0))
    seen = longest if window < 0 else min(longest, window + 1)
    return torch.tensor([int(used.max(initial=-1)) + 1, seen], dtype=torch.int64, device="cpu")


def _unpinned(table: Tensor) -> Tensor:
    """The GPU reads pinned memory only when its turn comes, and by then the caller may have written the next table."""
    return table.clone() if not check.is_traced() and table.is_pinned() else table


def moved(tables: Tables, device: torch.device, non_blocking: bool) -> Tables:
    # A copy to the host that did not block could be read before it has arrived.
    early = non_blocking and device.type != "cpu"
    indptr, indices, last = (_unpinned(table).to(device, non_blocking=early) for table in tables)
    return indptr, indices, last


def copy(where: str, buffers: Tables, tables: Tables, non_blocking: bool) -> None:
    batch, entries = tables[2].shape[0], tables[1].shape[0]
    if batch != buffers[2].shape[0]:
        raise ValueError(f"{where}: expected the batch size of the graph's buffers, {buffers[2].shape[0]}, got {batch}")
    if entries > buffers[1].shape[0]:
        raise ValueError(f"{where}: expected at most the {buffers[1].shape[0]} indices of the buffer, got {entries}")
    for buffer, table in zip((buffers[0], buffers[1][:entries], buffers[2]), tables):
        buffer.copy_(_unpinned(table), non_blocking=non_blocking and not buffer.is_cpu)
