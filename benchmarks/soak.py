"""Many threads call one model at mixed sizes while its weights are swapped. Checks each result, and the memory.

All values are small integers, so a result must equal eager's exactly, for one set of weights that was live during the
call. A mixture of two sets equals none.
"""

import argparse
import contextlib
import dataclasses
import json
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from safetensors.torch import save_file
from torch import Tensor, nn

import ingot

VERSIONS = 7
# Allocators and graph caches fill in the first part of a run, and wander by about this much afterwards.
WARM_SHARE = 0.3
SLACK_BYTES = 32 << 20


@triton.jit
def gate_kernel(x, gate, out, count, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) * tl.load(gate + at % WIDTH), at < count)


class Net(nn.Module):
    """A table, two products, a kernel of its own, and a weight that is folded."""

    def __init__(self, width: int, seed: int) -> None:
        super().__init__()
        self.table = nn.Embedding(100, width)
        self.up = nn.Linear(width, width)
        self.gate = nn.Parameter(torch.empty(width))
        self.down = nn.Linear(width, 8)
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.requires_grad_(False).parameters():
            parameter.copy_(torch.randint(-2, 3, parameter.shape, generator=generator))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.up(self.table(ids)).relu()
        gated = torch.empty_like(x)
        gate_kernel[(triton.cdiv(x.numel(), 256),)](x, self.gate * 2 + 1, gated, x.numel(), x.shape[1], 256)
        return self.down(gated)

    def plain(self, ids: Tensor) -> Tensor:
        return self.down(self.up(self.table(ids)).relu() * (self.gate * 2 + 1))


@dataclasses.dataclass
class Soak:
    model: ingot.Model
    device: str
    ids: Tensor
    expected: list[Tensor]
    # Updates are numbered, and update n sets version n % VERSIONS.
    begun: int = 0
    finished: int = 0
    stopped: threading.Event = dataclasses.field(default_factory=threading.Event)

    def call(self, seed: int, calls: int) -> int:
        """Gives the number of wrong results."""
        choose, wrong = random.Random(seed), 0
        on_gpu = self.device != "cpu"
        with torch.cuda.stream(torch.cuda.Stream(self.device)) if on_gpu else contextlib.nullcontext():
            for _ in range(calls):
                # As many calls of each magnitude, and a few sizes that keep coming back.
                size = choose.choice((1, 8, 64)) if choose.random() < 0.3 else int(len(self.ids) ** choose.random())
                start = choose.randrange(len(self.ids) - size + 1)
                first = self.finished
                result = self.model(self.ids[start : start + size])
                live = range(first, self.begun + 1)[:VERSIONS]
                result = result.cpu()
                wrong += not any(torch.equal(result, self.expected[n % VERSIONS][start : start + size]) for n in live)
        return wrong

    def swap(self, sources: list[Any]) -> None:
        while self.finished == 0 or not self.stopped.wait(0.005):
            self.begun += 1
            self.model.update_weights(sources[self.begun % VERSIONS])
            self.finished += 1

    def memory(self) -> dict[str, int]:
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        stats = self.model.stats()
        found = {"host": int(status["VmRSS"].split()[0]) << 10}
        found["model"] = stats["weight_bytes"] + stats["arena_bytes"] + stats["graph_bytes"]
        if self.device != "cpu":
            free, total = torch.cuda.mem_get_info(self.device)
            found["gpu"] = total - free
        return found


def source_of(net: Net, version: int, device: str, folder: Path) -> Any:
    """In turn: tensors on the device, two shards, and tensors on the host."""
    weights = net.state_dict()
    if version % 3 != 1:
        return {name: tensor.to(device if version % 3 == 0 else "cpu") for name, tensor in weights.items()}
    shards = [folder / f"{version}-{part}.safetensors" for part in range(2)]
    for part, shard in enumerate(shards):
        save_file(dict(list(weights.items())[part::2]), shard)
    return shards


def run(device: str, calls: int, threads: int, width: int, rows: int, max_memory: int | None) -> dict[str, Any]:
    nets = [Net(width, version) for version in range(VERSIONS)]
    ids = torch.randint(100, (rows,), generator=torch.Generator().manual_seed(0))
    target = "cpu" if device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(threads + 1) as pool:
        path, shapes = Path(name) / "soak.ingot", ({0: torch.export.Dim("rows", min=1, max=rows)},)
        ingot.export(nets[0], (ids[:5],), path, shapes, [target], tune=False, validate=False)
        model = ingot.load(path, device, max_memory=max_memory)
        soak = Soak(model, device, ids.to(device), [net.plain(ids) for net in nets])
        sources = [source_of(net, version, device, Path(name)) for version, net in enumerate(nets)]
        if device != "cpu":
            torch.cuda.synchronize(device)

        began = time.perf_counter()
        swapper = pool.submit(soak.swap, sources)
        while soak.finished == 0 and not swapper.done():
            time.sleep(0.001)
        callers = [pool.submit(soak.call, seed, len(range(seed, calls, threads))) for seed in range(threads)]
        samples = []
        while not all(caller.done() for caller in callers):
            time.sleep(0.05)
            samples.append((model.stats()["calls"], soak.memory()))
        soak.stopped.set()
        swapper.result()
        wrong = sum(caller.result() for caller in callers)
        seconds = time.perf_counter() - began
        samples.append((calls, soak.memory()))
    warm = [memory for done, memory in samples if done >= WARM_SHARE * calls]
    growth = {kind: max(memory[kind] for memory in warm) - start for kind, start in warm[0].items()}
    passed = wrong == 0 and soak.finished > 1 and max(growth.values()) <= SLACK_BYTES
    report = {"passed": passed, "device": model.device, "threads": threads, "wrong": wrong, "swaps": soak.finished}
    return report | {"seconds": round(seconds, 1), "warm_bytes": warm[0], "growth_bytes": growth, **model.stats()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--max-memory", type=int, help="the model's budget in bytes")
    options = parser.parse_args()
    width, rows = (16, 256) if options.device == "cpu" else (128, 2048)
    report = run(options.device, options.calls, options.threads, width, rows, options.max_memory)
    print(json.dumps(report, indent=1))
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
