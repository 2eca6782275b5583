"""A ranking model with two marked kernels, lowered at batch 64 and run at 37 through AOT-Tensor's interface."""

from __future__ import annotations

import tempfile

import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional

from ingot.aot_tensor.api.exporting import ExportOptions, export_model
from ingot.aot_tensor.api.loading import load_model
from ingot.aot_tensor.api.lowering import lower_model
from ingot.aot_tensor.types import AnnotationHint, triton_aot

ITEMS, WIDTH = 500, 48


@triton_aot(annotations={"table": AnnotationHint("*fp32", 16), "width": AnnotationHint("i32", 16)})
@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["width"])})
@triton.jit
def mean_of_bags(table, items, offsets, out, width, BLOCK: tl.constexpr):
    bag, column = tl.program_id(0), tl.arange(0, BLOCK)
    first, end = tl.load(offsets + bag), tl.load(offsets + bag + 1)
    total = tl.zeros([BLOCK], tl.float32)
    for index in range(first, end):
        total += tl.load(table + tl.load(items + index) * width + column, column < width, 0.0)
    tl.store(out + bag * width + column, total / tl.maximum(end - first, 1), column < width)


@triton_aot(annotations={"count": "i32"})
@triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 1024)], key=["count"])
@triton.jit
def gated_sum(x, gate, out, count, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count)
    tl.store(out + at, value + scale * value * tl.sigmoid(tl.load(gate + at, at < count)), at < count)


@torch.fx.wrap
def pool(table: torch.Tensor, items: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    out = table.new_empty(len(offsets) - 1, table.shape[1])
    mean_of_bags[(len(out),)](table, items, offsets, out, table.shape[1])
    return out


@torch.fx.wrap
def gated(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    if x.shape != gate.shape:
        raise ValueError(f"expected equal shapes, got {x.shape} and {gate.shape}")
    out = torch.empty_like(x)
    gated_sum[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, gate, out, x.numel(), 0.5)
    return out


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(ITEMS, WIDTH))
        self.gate, self.head = nn.Linear(13, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, items: torch.Tensor, offsets: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        return self.head(gated(pool(self.table, items, offsets), self.gate(dense)))

    def plain(self, items: torch.Tensor, offsets: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        pooled = functional.embedding_bag(items, self.table, offsets, include_last_offset=True)
        return self.head(pooled + 0.5 * pooled * self.gate(dense).sigmoid())


def request(batch: int, device: str) -> tuple[torch.Tensor, ...]:
    offsets = functional.pad(torch.randint(1, 9, (batch,)).cumsum(0), (1, 0))
    return tuple(x.to(device) for x in (torch.randint(ITEMS, (int(offsets[-1]),)), offsets, torch.randn(batch, 13)))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Ranker().to(device).requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        lowering = lower_model(torch.fx.symbolic_trace(model), [request(64, device)], work_dir=folder)
        loaded = load_model(export_model(lowering, options=ExportOptions(validation_inputs=[request(5, device)])))
        inputs = request(37, device)
        for name, version in (("lowered", lowering.module), ("loaded", loaded)):
            matches = torch.allclose(version(*inputs), model.plain(*inputs), atol=1e-3)
            print(f"{name} for {lowering.gpu_target}, matches PyTorch at batch 37: {matches}")


if __name__ == "__main__":
    main()
