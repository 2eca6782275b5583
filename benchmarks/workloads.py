"""The models that are timed, their requests, and their fp32 references."""

from __future__ import annotations

import dataclasses
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import ranker

Request = tuple[torch.Tensor, ...]
STREAM_LENGTH = 300


@dataclasses.dataclass(frozen=True)
class Workload:
    """`kernels` is the module whose Triton kernels `torch.export` needs wrapped."""

    model: Callable[[], torch.nn.Module]
    reference: Callable[[Any], torch.nn.Module]
    request: Callable[[Any], Request]
    dynamic_shapes: dict[str, Any]
    small: Any
    large: Any
    mixed: Callable[[random.Random], Any]
    kernels: Any = None

    def build(self) -> torch.nn.Module:
        torch.manual_seed(0)
        with torch.device("cuda"):
            return self.model().to(torch.bfloat16).eval().requires_grad_(False)

    def requests(self, row: str) -> list[Request]:
        torch.manual_seed(1)
        sizes = random.Random(1)
        if row == "mixed":
            return [self.request(self.mixed(sizes)) for _ in range(STREAM_LENGTH)]
        return [self.request(getattr(self, row))]


def _ranker() -> Workload:
    config = ranker.Config()
    return Workload(
        model=lambda: ranker.Ranker(config),
        reference=lambda model: ranker.reference(model, config),
        request=lambda batch: ranker.request(config, batch, torch.bfloat16, "cuda"),
        dynamic_shapes=ranker.dynamic_shapes(config),
        small=32,
        large=4096,
        mixed=lambda sizes: sizes.randint(2, 129),
        kernels=ranker,
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {"ranker": _ranker}
