"""The models that are timed, their requests, their fp32 references, and the work that each request needs."""

from __future__ import annotations

import copy
import dataclasses
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import decoder
import dlrmv3
import ranker

Request = tuple[torch.Tensor, ...]
STREAM_LENGTH = 300


@dataclasses.dataclass(frozen=True)
class Work:
    """The bytes of weights that a request must read, and the FLOPs of its products and unmasked attention."""

    bytes: int
    flops: int

    def __add__(self, other: Work) -> Work:
        return Work(self.bytes + other.bytes, self.flops + other.flops)


def _linear(rows: int, *modules: nn.Module) -> Work:
    layers = [layer for module in modules for layer in module.modules() if isinstance(layer, nn.Linear)]
    return Work(sum(layer.weight.nbytes for layer in layers), sum(2 * rows * layer.weight.numel() for layer in layers))


@dataclasses.dataclass(frozen=True)
class Workload:
    """`kernels` is the module whose Triton kernels `torch.export` needs wrapped."""

    device: str
    model: Callable[[], nn.Module]
    reference: Callable[[Any], nn.Module]
    request: Callable[[Any], Request]
    work: Callable[[Any, Request], Work]
    dynamic_shapes: dict[str, Any]
    small: Any
    large: Any
    mixed: Callable[[random.Random], Any]
    kernels: Any = None

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        with torch.device(self.device):
            return self.model().to(torch.bfloat16).eval().requires_grad_(False)

    def requests(self, row: str, seed: int = 1, count: int = STREAM_LENGTH) -> list[Request]:
        torch.manual_seed(seed)
        sizes = random.Random(seed)
        if row == "mixed":
            return [self.request(self.mixed(sizes)) for _ in range(count)]
        return [self.request(getattr(self, row))]


def _ranker(device: str) -> Workload:
    config = ranker.Config()

    def work(model: Any, request: Request) -> Work:
        batch, ids = len(request[0]), len(request[1])
        return _linear(batch, model) + Work(2 * ids * config.width, 2 * batch * model.pairs.shape[1] * config.width)

    return Workload(
        device,
        model=lambda: ranker.Ranker(config),
        reference=lambda model: ranker.reference(model, config),
        request=lambda batch: ranker.request(config, batch, torch.bfloat16, device),
        work=work,
        dynamic_shapes=ranker.dynamic_shapes(config),
        small=32,
        large=4096,
        mixed=lambda sizes: sizes.randint(2, 129),
        kernels=ranker,
    )


def _decoder(device: str) -> Workload:
    config = decoder.Config()

    def work(model: Any, request: Request) -> Work:
        tokens = len(request[0])
        return _linear(tokens, model) + Work(0, config.layers * 2 * config.width * tokens * (tokens + 1))

    return Workload(
        device,
        model=lambda: decoder.Decoder(config),
        reference=lambda model: decoder.reference(model, config),
        request=lambda tokens: (torch.randn(tokens, config.width).to(device, torch.bfloat16),),
        work=work,
        dynamic_shapes={"x": {0: Dim("tokens", min=2, max=config.max_tokens)}},
        small=32,
        large=4096,
        mixed=lambda sizes: sizes.randint(2, 256),
        kernels=decoder,
    )


class _Encoder(nn.Module):
    """BERT, unchanged. This only picks the one tensor that is compared."""

    def __init__(self, **sizes: int) -> None:
        import transformers  # slow to import, and only this workload needs it

        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens).last_hidden_state


def _encoder(device: str) -> Workload:
    def work(model: Any, request: Request) -> Work:
        (batch, length), config = request[0].shape, model.bert.config
        attention = config.num_hidden_layers * 4 * config.hidden_size * batch * length * length
        return _linear(batch * length, model) + Work(2 * batch * length * config.hidden_size, attention)

    return Workload(
        device,
        model=_Encoder,
        reference=lambda model: copy.deepcopy(model).float(),
        request=lambda size: (torch.randint(30_000, size).to(device),),
        work=work,
        dynamic_shapes={"tokens": {0: Dim("batch", min=1, max=32), 1: Dim("length", min=2, max=512)}},
        small=(1, 32),
        large=(32, 512),
        mixed=lambda sizes: (1, sizes.randint(8, 256)),
    )


def _dlrmv3(device: str) -> Workload:
    config = dlrmv3.Config()

    def work(model: Any, request: Request) -> Work:
        users = [(1 + events, offers) for events, offers in zip(request[1].tolist(), request[6].tolist())]
        pairs = sum(prefix * (prefix + 1) // 2 + offers * (prefix + 1) for prefix, offers in users)
        rows, dense = sum(map(sum, users)), model.dense
        each_row = _linear(rows, dense.layers, dense.item_mlp, dense.category_mlp, dense.action_mlp)
        towers = _linear(len(request[7]), dense.user_tower, dense.item_tower, dense.head)
        return each_row + towers + Work(2 * rows * config.width, config.layers * 4 * config.width * pairs)

    return Workload(
        device,
        model=lambda: dlrmv3.DLRMv3(config),
        reference=dlrmv3.reference,
        request=lambda lengths: dlrmv3.request(config, lengths, device),
        work=work,
        dynamic_shapes=dlrmv3.dynamic_shapes(config),
        small=dlrmv3.SMALL,
        large=dlrmv3.LARGE,
        mixed=dlrmv3.mixed,
        kernels=dlrmv3.kernels,
    )


def _rehearsal(device: str) -> Workload:
    """A toy with no Triton kernel, which every contender can run on a CPU. It tries out the benchmark itself."""
    return Workload(
        device,
        model=lambda: nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.LayerNorm(32)),
        reference=lambda model: copy.deepcopy(model).float(),
        request=lambda rows: (torch.randn(rows, 32).to(device, torch.bfloat16),),
        work=lambda model, request: _linear(len(request[0]), model),
        dynamic_shapes={"input": {0: Dim("rows", min=2, max=32)}},
        small=4,
        large=32,
        mixed=lambda sizes: sizes.randint(2, 16),
    )


WORKLOADS: dict[str, Callable[[str], Workload]] = {
    "ranker": _ranker,
    "decoder": _decoder,
    "encoder": _encoder,
    "dlrmv3": _dlrmv3,
    "rehearsal": _rehearsal,
}
