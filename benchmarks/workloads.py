"""The models that are timed, their requests, and their fp32 references."""

from __future__ import annotations

import copy
import dataclasses
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import decoder
import dlrmv3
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


def _decoder() -> Workload:
    config = decoder.Config()
    return Workload(
        model=lambda: decoder.Decoder(config),
        reference=lambda model: decoder.reference(model, config),
        request=lambda tokens: (torch.randn(tokens, config.width).to("cuda", torch.bfloat16),),
        dynamic_shapes={"x": {0: Dim("tokens", min=2, max=config.max_tokens)}},
        small=32,
        large=4096,
        mixed=lambda sizes: sizes.randint(2, 256),
        kernels=decoder,
    )


class _Encoder(torch.nn.Module):
    """BERT-base, unchanged. This only picks the one tensor that is compared."""

    def __init__(self) -> None:
        import transformers  # slow to import, and only this workload needs it

        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens).last_hidden_state


def _encoder() -> Workload:
    return Workload(
        model=_Encoder,
        reference=lambda model: copy.deepcopy(model).float(),
        request=lambda size: (torch.randint(30_000, size).cuda(),),
        dynamic_shapes={"tokens": {0: Dim("batch", min=1, max=32), 1: Dim("length", min=2, max=512)}},
        small=(1, 32),
        large=(32, 512),
        mixed=lambda sizes: (1, sizes.randint(8, 256)),
    )


def _dlrmv3() -> Workload:
    config = dlrmv3.Config()
    return Workload(
        model=lambda: dlrmv3.DLRMv3(config),
        reference=dlrmv3.reference,
        request=lambda lengths: dlrmv3.request(config, lengths, "cuda"),
        dynamic_shapes=dlrmv3.dynamic_shapes(config),
        small=dlrmv3.SMALL,
        large=dlrmv3.LARGE,
        mixed=dlrmv3.mixed,
        kernels=dlrmv3.kernels,
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "ranker": _ranker,
    "decoder": _decoder,
    "encoder": _encoder,
    "dlrmv3": _dlrmv3,
}
