"""The least time that a workload could take: its bytes at the measured bandwidth, or its FLOPs at the measured rate."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import peers
import race
import torch
from workloads import WORKLOADS


def _seconds(function: Callable[[], Any]) -> float:
    def ten_times() -> None:
        for _ in range(10):
            function()

    return min(race.latencies(ten_times, [()] * 4)) / 1e7


def limits(device: str) -> dict[str, float]:
    """A copy counts what it reads and what it writes."""
    count, side = (1 << 30, 8192) if device != "cpu" else (1 << 24, 128)
    source = torch.randint(256, (count,), dtype=torch.uint8, device=device)
    copy = torch.empty_like(source)
    a, b = torch.randn(2, side, side, device=device).bfloat16()
    return {
        "bytes_per_s": 2 * count / _seconds(lambda: copy.copy_(source)),
        "flops_per_s": 2 * side**3 / _seconds(lambda: a @ b.T),
    }


def floors(name: str, measured: dict[str, float]) -> dict[str, float]:
    """Microseconds for each column."""
    workload = WORKLOADS[name]("cpu")
    model = dataclasses.replace(workload, device="meta").build()
    found: dict[str, float] = {}
    for row in peers.ROWS:
        needs = [workload.work(model, request) for request in workload.requests(row)]
        times = [max(w.bytes / measured["bytes_per_s"], w.flops / measured["flops_per_s"]) * 1e6 for w in needs]
        found |= race.columns(row, times)
    return found
