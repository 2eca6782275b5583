"""The models that are timed, their requests, their fp32 references, and the sizes that a serving system pads to."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from graphs import Padding, Request
from torch import nn
from torch.export import Dim

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import decoder
import dlrmv3
import ranker
import stock_models

STREAM_LENGTH = 300


def _in_fp32(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).float()


@dataclasses.dataclass(frozen=True)
class Workload:
    device: str
    model: Callable[[], nn.Module]
    request: Callable[[Any], Request]
    # What `request` takes, for each row. The mixed stream's is a function that draws it.
    rows: dict[str, Any]
    dynamic_shapes: dict[str, Any] | None = None
    padding: Padding | None = None
    reference: Callable[[Any], nn.Module] = _in_fp32
    # The same model without its Triton kernels, if a graph can hold that.
    twin: Callable[[], nn.Module] | None = None
    # The module whose Triton kernels `torch.export` needs wrapped.
    kernels: Any = None
    # The relative error allowed against fp32.
    tolerance: float = 0.05
    # What the peers of the mixed stream are traced under.
    serving: Callable[[], Any] = contextlib.nullcontext

    def build(self, *, twin: bool = False) -> nn.Module:
        torch.manual_seed(0)
        with torch.device(self.device):
            model = self.twin() if twin and self.twin else self.model()
        return model.eval().requires_grad_(False)

    def requests(self, row: str, seed: int = 1, count: int = STREAM_LENGTH) -> list[Request]:
        torch.manual_seed(seed)
        sizes = random.Random(seed)
        if row == "mixed":
            return [self.request(self.rows[row](sizes)) for _ in range(count)]
        return [self.request(self.rows[row])]


def _by_rows(request: Callable[[int], Request], *rows: int) -> Padding:
    """For a model whose first rows of output depend on no later row of input."""
    return Padding(
        sizes=[(count,) for count in rows],
        size_of=lambda inputs: (inputs[0].shape[0],),
        example=lambda size: request(*size),
        unpad=lambda output, size: output[: size[0]],
    )


def _ranker(device: str, **sizes: int) -> Workload:
    config = ranker.Config(**sizes)

    def request(batch: int) -> Request:
        return ranker.request(config, batch, torch.bfloat16, device)

    def with_room_for_ids(batch: int) -> Request:
        dense, ids, offsets = request(batch)
        return dense, nn.functional.pad(ids, (0, config.tables * config.most_ids * batch - len(ids))), offsets

    return Workload(
        device,
        model=lambda: ranker.Ranker(config).bfloat16(),
        request=request,
        rows={"small": 32, "mixed": lambda draw: draw.randint(2, 129), "large": 4096},
        dynamic_shapes=ranker.dynamic_shapes(config),
        # A bag that ends at offset 0 is empty.
        padding=dataclasses.replace(_by_rows(with_room_for_ids, 16, 32, 48, 64, 80, 96, 112, 136), cleared=(2,)),
        reference=lambda model: ranker.reference(model, config),
        kernels=ranker,
    )


def _decoder(device: str, **sizes: int) -> Workload:
    config = decoder.Config(**sizes)

    def request(tokens: int) -> Request:
        return (torch.randn(tokens, config.width, device=device).bfloat16(),)

    return Workload(
        device,
        model=lambda: decoder.Decoder(config).bfloat16(),
        request=request,
        rows={"small": 32, "mixed": lambda draw: draw.randint(2, 256), "large": 4096},
        dynamic_shapes={"x": {0: Dim("tokens", min=2, max=config.max_tokens)}},
        padding=_by_rows(request, *range(32, 257, 32)),
        reference=lambda model: decoder.reference(model, config),
        twin=lambda: decoder.Decoder(config, decoder.InPyTorch).bfloat16(),
        kernels=decoder,
    )


def _encoder(device: str, **sizes: int) -> Workload:
    def request(size: tuple[int, int]) -> Request:
        batch, length = size
        lengths = torch.randint(length // 2, length + 1, (batch, 1))
        lengths[0] = length
        return torch.randint(30_000, size).to(device), (torch.arange(length) < lengths).long().to(device)

    axes = {0: Dim("batch", min=1, max=32), 1: Dim("length", min=2, max=512)}
    return Workload(
        device,
        model=lambda: stock_models.Encoder(**sizes).bfloat16(),
        request=request,
        rows={"small": (1, 32), "mixed": lambda draw: (draw.randint(1, 16), draw.randint(8, 128)), "large": (32, 512)},
        dynamic_shapes={"tokens": axes, "mask": axes},
        padding=Padding(
            sizes=sorted(itertools.product((2, 4, 8, 12, 16), (32, 64, 96, 128)), key=lambda size: size[0] * size[1]),
            size_of=lambda inputs: inputs[0].shape,
            example=request,
            unpad=lambda output, size: output[: size[0], : size[1]],
            cleared=(1,),
        ),
    )


def _resnet(device: str, side: int = 224) -> Workload:
    def request(batch: int) -> Request:
        return (torch.randn(batch, side, side, 3, device=device).bfloat16().permute(0, 3, 1, 2),)

    return Workload(
        device,
        model=lambda: stock_models.resnet50().bfloat16(),
        request=request,
        rows={"small": 1, "mixed": lambda draw: draw.randint(1, 16), "large": 128},
        dynamic_shapes={"x": {0: Dim("batch", min=1, max=128)}},
        padding=_by_rows(request, *range(2, 17, 2)),
    )


def _dlrmv3(device: str, **sizes: int) -> Workload:
    config, users = dlrmv3.Config(**sizes), 8

    def fits(lengths: torch.Tensor, total: int) -> torch.Tensor:
        return (lengths.sum() <= total) & ((lengths >= 0) & (lengths <= total)).all()

    return Workload(
        device,
        model=lambda: dlrmv3.DLRMv3(config).bfloat16(),
        request=lambda lengths: dlrmv3.request(config, lengths, device),
        rows={"small": dlrmv3.SMALL, "mixed": dlrmv3.mixed, "large": dlrmv3.LARGE},
        dynamic_shapes=dlrmv3.dynamic_shapes(config),
        # Spare users are empty and spare rows are nobody's: a user who owned them would change that user's scores.
        padding=Padding(
            sizes=[(users, n, min(n // 4 + 64, 512)) for n in (128, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048)],
            size_of=lambda inputs: (inputs[0].shape[0], inputs[2].shape[0], inputs[7].shape[0]),
            example=lambda size: dlrmv3.request(config, [(size[1] // users, size[2] // users)] * users, device),
            unpad=lambda output, size: output[:, : size[2]],
            cleared=(1, 6),
        ),
        reference=dlrmv3.reference,
        kernels=dlrmv3.kernels,
        serving=lambda: mock.patch.object(dlrmv3.model, "adds_up", fits),
    )


def _llama(device: str, **sizes: int) -> Workload:
    def request(position: int) -> Request:
        return torch.randint(1000, (1, 1)).to(device), torch.tensor(position, device=device)

    return Workload(
        device,
        model=lambda: stock_models.LlamaStep(stock_models.llama(**sizes)),
        request=request,
        rows={"small": stock_models.PROMPT_LENGTH},
        reference=lambda step: stock_models.LlamaStep(_in_fp32(step.model)),
        tolerance=0.1,
    )


def _rehearsal(device: str) -> Workload:
    """A toy with no Triton kernel, which every contender can run on a CPU. It tries out the benchmark itself."""

    def request(rows: int) -> Request:
        return (torch.randn(rows, 32).to(device, torch.bfloat16),)

    return Workload(
        device,
        model=lambda: nn.Sequential(nn.Linear(32, 32), nn.Tanh()).bfloat16(),
        request=request,
        rows={"small": 4, "mixed": lambda draw: draw.randint(2, 16), "large": 32},
        dynamic_shapes={"input": {0: Dim("rows", min=2, max=32)}},
        padding=_by_rows(request, 4, 12, 16),
    )


# Each takes the device, and for the tests, smaller sizes.
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "ranker": _ranker,
    "decoder": _decoder,
    "encoder": _encoder,
    "resnet": _resnet,
    "dlrmv3": _dlrmv3,
    "llama": _llama,
    "rehearsal": _rehearsal,
}
