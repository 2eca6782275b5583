"""Times ingot.ops: cache append and paged decode against a plain copy's bandwidth, and sampling against sorting."""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable

import torch
import triton
from rows import Rows, copies, parse

from ingot import ops

TARGET = 0.8
PAGE = 16
REPEATS = 10
# Against fp32. Rounding the weights and the result to bf16 gives about 0.003.
TOLERANCE = 0.01


def seconds(run: Callable[[], object], device: str) -> float:
    """On a GPU, the median for a call inside a CUDA graph, so that the host's time is no part of it."""
    run()
    if device == "cpu":
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(REPEATS):
            run()
    times = []
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / REPEATS)
    return statistics.median(times)


def page_table(lengths: list[int], device: str) -> tuple[torch.Tensor, ...]:
    counts = [triton.cdiv(length, PAGE) for length in lengths]
    last = [(length - 1) % PAGE + 1 for length in lengths]
    tables = (torch.tensor([0, *itertools.accumulate(counts)]), torch.randperm(sum(counts)), torch.tensor(last))
    return tuple(table.to(device, torch.int32) for table in tables)


def new_cache(pages: int, kv_heads: int, width: int, layout: str, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A cache, and a view of it as [page, 2, slot, head, channel]."""
    shape = (PAGE, kv_heads) if layout == "NHD" else (kv_heads, PAGE)
    cache = torch.randn(pages, 2, *shape, width, dtype=torch.bfloat16, device=device)
    return cache, cache if layout == "NHD" else cache.transpose(2, 3)


def append(device: str, lengths: list[int], each: int, layout: str) -> tuple[float, int]:
    indptr, indices, last = page_table(lengths, device)
    cache, view = new_cache(len(indices), 8, 128, layout, device)
    new = torch.randn(2, len(lengths) * each, 8, 128, dtype=torch.bfloat16, device=device)
    starts = torch.arange(len(lengths) + 1, dtype=torch.int32, device=device) * each
    sequences, positions = ops.get_batch_indices_positions(starts, ops.get_seq_lens(indptr, last, PAGE), new.shape[1])
    arguments = (new[0], new[1], sequences, positions, cache, indices, indptr, last, layout)
    taken = seconds(lambda: ops.append_paged_kv_cache(*arguments), device)
    written = view[indices[indptr[sequences] + positions // PAGE], :, positions % PAGE]
    if not torch.equal(written.transpose(0, 1), new):
        raise ValueError("wrong results")
    return taken, 2 * new.nbytes


def decode(device: str, lengths: list[int], heads: int, kv_heads: int, width: int, layout: str) -> tuple[float, int]:
    indptr, indices, last = page_table(lengths, device)
    cache, view = new_cache(len(indices), kv_heads, width, layout, device)
    q = torch.randn(len(lengths), heads, width, dtype=torch.bfloat16, device=device)
    wrapper = ops.BatchDecodeWithPagedKVCacheWrapper(q, layout)
    wrapper.plan(indptr, indices, last, heads, kv_heads, width, PAGE, q_data_type=q.dtype)
    out = wrapper.run(q, cache)
    for row in {0, len(lengths) // 2, len(lengths) - 1}:
        pages = view[indices[indptr[row] : indptr[row + 1]]].float()
        k, v = (part.flatten(0, 1)[: lengths[row]] for part in pages.unbind(1))
        scores = torch.einsum("hgd,nhd->hgn", q[row].float().view(kv_heads, -1, width), k) / width**0.5
        expected = torch.einsum("hgn,nhd->hgd", scores.softmax(2), v).flatten(0, 1)
        if not (error := float((out[row] - expected).norm() / expected.norm())) <= TOLERANCE:
            raise ValueError(f"wrong results: relative error {error}")
    return seconds(lambda: wrapper.run(q, cache), device), sum(lengths) * kv_heads * width * 4 + 2 * q.nbytes


def sampling(device: str, batch: int, vocabulary: int, top_k: int, spread: float) -> str:
    logits = torch.randn(batch, vocabulary, device=device) * spread

    def by_sorting() -> tuple[torch.Tensor, ...]:
        values, order = logits.topk(top_k) if top_k else logits.sort(descending=True)
        probs = values.softmax(1)
        ahead = probs.cumsum(1) - probs
        waits = torch.empty_like(probs).exponential_()
        return order.gather(1, (probs * (ahead < 0.9) / waits).argmax(1, True)), order, ahead

    def ours() -> torch.Tensor:
        return ops.top_k_top_p_sampling_from_logits(logits, top_k, 0.9)

    _, order, ahead = by_sorting()
    if not ((order == ours()[:, None]) & (ahead < 0.9001)).any(1).all():
        raise ValueError("a sample is outside the set")
    return f"{seconds(ours, device) * 1e6:,.1f} | {seconds(by_sorting, device) * 1e6:,.1f}"


def bandwidth_rows(device: str) -> list[tuple[str, bool, Callable[[], tuple[float, int]]]]:
    """Each row's name, whether it is large enough for the target to apply, and its measurement."""
    cut = 1 if device == "cuda" else 32
    ragged = [131072 // cut, *torch.randint(1, 4096 // cut, (63 // cut,)).tolist()]
    rows = [
        (f"append {batch // cut} x {each // cut or 1}, {layout}", each > 1, append,
         ([2048 // cut] * (batch // cut), each // cut or 1, layout))
        for batch, each, layout in ((64, 2048, "NHD"), (64, 2048, "HND"), (256, 1, "NHD"))
    ]  # fmt: skip
    for batch, length, *sizes, layout in (
        (64, 4096, 32, 8, 128, "NHD"), (64, 4096, 32, 8, 128, "HND"), (256, 1024, 32, 8, 128, "NHD"),
        (100, 3000, 32, 8, 128, "NHD"), (1, 131072, 32, 8, 128, "NHD"), (16, 4096, 32, 32, 128, "NHD"),
        (64, 8192, 64, 8, 64, "NHD"), (8, 2048, 32, 8, 128, "NHD"), (1, 1024, 32, 8, 128, "NHD"),
    ):  # fmt: skip
        lengths = [length // cut] * (batch // cut or 1)
        name = f"decode {len(lengths)} x {lengths[0]}, heads {'/'.join(map(str, sizes))}, {layout}"
        rows.append((name, batch * length >= 65536, decode, (lengths, *sizes, layout)))
    rows.append((f"decode 1 x {ragged[0]} and {len(ragged) - 1} short", True, decode, (ragged, 32, 8, 128, "NHD")))
    return [(name, large, functools.partial(run, device, *arguments)) for name, large, run, arguments in rows]


def main() -> None:
    device, table = parse(argparse.ArgumentParser(description=__doc__)).device, Rows()
    source = torch.randn(1 << (27 if device == "cuda" else 20), device=device)
    rates = [2 * source.nbytes / seconds(copy, device) for copy in copies(source) * 2]
    rate = max(rates)
    print(f"A copy moves {rate / 1e9:,.0f} GB/s, the best of {', '.join(f'{each / 1e9:,.0f}' for each in rates)}\n")

    def share(large: bool, measure: Callable[[], tuple[float, int]]) -> str:
        taken, moved = measure()
        verdict = ("met" if moved / taken >= TARGET * rate else "MISSED") if large and device == "cuda" else ""
        return f"{taken * 1e6:,.1f} | {moved / taken / 1e9:,.0f} | {moved / taken / rate:.0%} | {verdict}"

    print(f"| bf16, pages of {PAGE} | µs | GB/s | Of a copy | Target of {TARGET:.0%} |\n|---|--:|--:|--:|---|")
    for name, large, measure in bandwidth_rows(device):
        table.report(name, functools.partial(share, large, measure))
    vocabulary = 128_256 if device == "cuda" else 5000
    print(f"\n| Top-p 0.9 of {vocabulary:,} logits | µs | PyTorch, µs |\n|---|--:|--:|")
    for batch, (top_k, spread) in itertools.product((1, 64), ((50, 3.0), (0, 3.0), (1000, 1.0))):
        measure = functools.partial(sampling, device, batch, vocabulary, top_k, spread)
        table.report(f"batch {batch}, top-k {top_k or 'off'}, deviation {spread:g}", measure)
    sys.exit(1 if table.failures else 0)


if __name__ == "__main__":
    main()
