"""Sends `ingot serve` a million requests, with reloads, dropped connections and bad inputs among them.

The model adds small integers, so each answer must equal eager's in every bit, for one of the two sets of weights. It
fails on any other answer, and if memory grows once the server is warm. A round's memory is the median of samples taken
under load.
"""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from server_clients import Case, encode, load, metrics, port_of, running
from torch.export import Dim

import ingot

WORDS, WIDTH, LONGEST = 1000, 8, 48
ROUNDS = 10
MOST_GROWTH = 8 << 20


class Model(torch.nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        draws = torch.Generator().manual_seed(seed)
        self.register_buffer("table", torch.randint(1, 16, (WORDS, WIDTH), generator=draws).float())
        self.register_buffer("mix", torch.randint(1, 4, (WIDTH, WIDTH), generator=draws).float())

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        sums = (torch.nn.functional.embedding(ids, self.table) * mask[..., None]).sum(1)
        return (sums @ self.mix).flip(1).cumsum(1)


def cases(models: list[Model]) -> list[Case]:
    found, sizes = [], random.Random(0)
    for index in range(4000):
        ids = torch.randint(WORDS, (sizes.randint(1, 3), sizes.randint(1, LONGEST)))
        arrays = {"ids": ids.numpy(), "mask": (mask := torch.randint(2, ids.shape)).numpy()}
        request = encode("model", arrays)
        if index % 100 == 0:
            arrays["ids"][-1, -1] = WORDS + index
            found.append(Case("a bad id", encode("model", arrays), 400, (f'got {WORDS + index}"}}'.encode(),)))
        elif index % 200 == 1:
            found.append(Case("bad JSON", request.replace(b'"shape":', b'"shape";'), 400))
        elif index % 200 == 2:
            found.append(
                Case("dropped", request, dropped_at=sizes.choice([len(request), sizes.randrange(len(request))]))
            )
        else:
            found.append(Case("good", request, 200, tuple(model(ids, mask).numpy().tobytes() for model in models)))
    return found


def reload(pid: int, models: list[Model], weights: Path, turn: int) -> None:
    """Every fifth file is cut short."""
    save_file(models[turn % 2].state_dict(), draft := weights.with_suffix(".new"))
    os.truncate(draft, draft.stat().st_size - 100 * (turn % 5 == 0))
    draft.replace(weights)
    os.kill(pid, signal.SIGHUP)


def memory(port: int, device: str) -> tuple[float, int]:
    """The server's resident set, and what all processes hold of the GPU."""
    free, total = (0, 0) if device == "cpu" else torch.cuda.mem_get_info()
    return metrics(port)["process_resident_memory_bytes"], total - free


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--processes", type=int, default=max(len(os.sched_getaffinity(0)) // 4, 1), help="of clients")
    parser.add_argument("--reload-period", type=float, default=0.25, help="in seconds")
    parser.add_argument("--command", default="ingot", help="the path of the command")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    models, device = [Model(0), Model(1)], options.device
    every, kinds, wrong, held = cases(models), collections.Counter(), [], []
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        path, weights = Path(folder, "model.ingot"), Path(folder, "live.safetensors")
        rows, tokens = Dim("rows", min=1, max=64), Dim("tokens", min=1, max=LONGEST)
        target = "cpu" if device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())
        example = torch.randint(WORDS, (4, 9), device=device), torch.randint(2, (4, 9), device=device)
        batching = ingot.Batching(rows, pad={tokens: 0})
        ingot.export(Model(0).to(device), example, path, [(rows, tokens)] * 2, [target], tune=False, batching=batching)
        save_file(models[0].state_dict(), weights)
        command = [options.command, "serve", path, "--port", 0, "--device", device, "--weights", weights]
        with running(command, stderr=log) as server, concurrent.futures.ThreadPoolExecutor(1) as thread:
            port, began, turns = port_of(server), time.perf_counter(), itertools.count(1)
            for number in range(ROUNDS):
                share, samples = options.requests // ROUNDS, []
                loading = thread.submit(load, port, every, options.clients, share, options.processes, seed=number)
                while not (samples and loading.done()):
                    concurrent.futures.wait([loading], options.reload_period)
                    samples.append(memory(port, device))
                    reload(server.pid, models, weights, next(turns))
                found = loading.result()
                kinds, wrong = kinds + found.kinds, wrong + found.wrong
                held.append([statistics.median(column) for column in zip(*samples)])
                usage = "resident {:.1f} MiB, GPU {:.0f} MiB".format(*(size / 2**20 for size in held[-1]))
                print(f"{kinds.total():>9,} requests, {len(wrong)} wrong {found.wrong[:1]}: {usage}", flush=True)
            seconds, last = time.perf_counter() - began, metrics(port)
            server.terminate()
            status = server.wait()
    growth = [max(column[ROUNDS // 2 :]) - max(column[: ROUNDS // 2]) for column in zip(*held)]
    print(f"{dict(kinds)} in {seconds:.0f} s; {len(wrong)} wrong {wrong[:3]}; exit status {status}")
    print(f"{last['ingot_reloads_total']:.0f} reloads, and {last['ingot_reload_failures_total']:.0f} of damaged files")
    print(
        f"growth from the first half to the second: resident {growth[0] / 1024:.0f} KiB, GPU {growth[1] / 1024:.0f} KiB"
    )
    sys.exit(bool(wrong or status or max(growth) > MOST_GROWTH or last["ingot_buffered_bytes"] > 4096))


if __name__ == "__main__":
    main()
