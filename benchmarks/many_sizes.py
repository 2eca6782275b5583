"""Calls a two-layer model at every length from 1 to 1,500, shuffled, twice: with graphs, and without."""

import random
import statistics
import tempfile
import time

import torch
from torch import nn

import ingot

LONGEST = 1500


def main() -> None:
    layers = [layer for _ in range(2) for layer in (nn.Linear(256, 256), nn.ReLU(), nn.LayerNorm(256))]
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
    x = torch.randn(LONGEST, 256).to("cuda", torch.bfloat16)
    requests = [x[:length] for length in random.Random(0).sample(range(1, LONGEST + 1), LONGEST) * 2]
    with tempfile.TemporaryDirectory() as folder:
        shapes = ({0: torch.export.Dim("length", min=1, max=LONGEST)},)
        ingot.export(model, (x[:32],), f"{folder}/model.ingot", shapes, tune=False)
        for graphs in (True, False):
            package = ingot.load(f"{folder}/model.ingot", graphs=graphs)
            times = []
            for request in requests:
                began = time.perf_counter()
                package(request)
                torch.cuda.synchronize()
                times.append((time.perf_counter() - began) * 1e6)
            stats = package.stats()
            held = f"{stats['graphs']} graphs, {stats['arena_bytes']:,} bytes of arena"
            print(f"graphs={graphs}: mean {statistics.mean(times[1:]):.1f} µs, {held}")


if __name__ == "__main__":
    main()
