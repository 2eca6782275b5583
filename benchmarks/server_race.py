"""Compares `ingot serve` with a Python server that batches in the same way over Inductor's padded CUDA graphs.

Each client sends one sentence of 8 to 256 tokens, and its next when that is answered. It also measures what a lone
client pays above the call itself. To rehearse without a GPU: --device cpu --tiny --requests 2000 --eager-peer
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import server_model
import torch
from safetensors.torch import save_file
from server_clients import Case, Client, encode, load, metrics, port_of, running
from torch.export import Dim

import ingot

LONE_TOKENS = 32
# Of a unit vector, against fp32 eager. fp16 gives about 0.002.
TOLERANCE = 0.02


def export(options: argparse.Namespace, path: Path) -> None:
    rows, tokens = Dim("rows", min=1, max=server_model.MOST_ROWS), Dim("tokens", min=2, max=server_model.LONGEST)
    target = "cpu" if options.device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())
    model, example = (
        server_model.served(options.device, tiny=options.tiny),
        server_model.request(24, 100, options.device),
    )
    settings = {"tune": not options.no_tune, "batching": ingot.Batching(rows, pad={tokens: 0})}
    print(ingot.export(model, example, path, ((rows, tokens), (rows, tokens)), [target], **settings), flush=True)


def encoded(name: str, request: tuple[torch.Tensor, ...]) -> bytes:
    return encode(name, {"ids": request[0].numpy(), "mask": request[1].numpy()})


def check(port: int, name: str, requests: list[Any], expected: list[np.ndarray]) -> None:
    """All at once, so that they share batches."""
    clients = [Client(port) for _ in expected]
    for client, request in zip(clients, requests):
        client.socket.sendall(encoded(name, request))
    for client, wanted in zip(clients, expected):
        with client.socket:
            status, body = client.ask(b"")
        if status != 200 or not np.linalg.norm(np.frombuffer(body[-wanted.nbytes :], np.float32) - wanted) < TOLERANCE:
            raise ValueError(f"{name} gives a wrong answer: {status} {body[:200]!r}")


def lone(port: int, request: bytes, count: int) -> float:
    client, times = Client(port), []
    with client.socket:
        for _ in range(count):
            began = time.perf_counter()
            status, _ = client.ask(request)
            times.append(time.perf_counter() - began)
            assert status == 200
    return 1e6 * statistics.median(times[count // 10 :])


def measure(
    options: argparse.Namespace, port: int, name: str, requests: list[Any], expected: list[np.ndarray]
) -> dict[str, float]:
    check(port, name, requests, expected)
    cases = [Case("sentence", encoded(name, request)) for request in requests]
    found = load(port, cases, options.clients, options.requests, options.processes, warm_up=options.requests // 5)
    if found.wrong:
        raise ValueError(f"{name} failed {len(found.wrong)} requests, such as {found.wrong[0]}")
    times = found.latencies
    figures = {
        "per_second": len(times) / found.seconds,
        "p50_ms": 1e3 * times[len(times) // 2],
        "p99_ms": 1e3 * times[len(times) * 99 // 100],
        "lone_us": lone(port, encoded(name, server_model.request(1, LONE_TOKENS)), min(options.requests, 1000)),
    }
    print(name, figures, flush=True)
    return figures


def bare_call(options: argparse.Namespace, path: Path, folder: str) -> dict[str, Any]:
    """With its inputs on the device, and until the stream has finished."""
    save_file(
        dict(zip(("ids", "mask"), server_model.request(1, LONE_TOKENS))), inputs := Path(folder, "in.safetensors")
    )
    command = [options.command, "bench", path, "--inputs", inputs, "--device", options.device, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tiny", action="store_true", help="one narrow layer")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=40_000, help="timed, for each server")
    parser.add_argument("--processes", type=int, default=max(len(os.sched_getaffinity(0)) // 4, 1), help="of clients")
    parser.add_argument("--package", type=Path, help="is exported only if it does not exist")
    parser.add_argument("--no-tune", action="store_true", help="export sooner, with default configs")
    parser.add_argument("--eager-peer", action="store_true", help="eager in the peer's graphs, in place of Inductor")
    parser.add_argument("--wait-for", type=Path, help="prepare both servers, but time nothing until this file exists")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--command", default="ingot", help="the path of the command")
    parser.add_argument("--serve-options", action="append", default=[], help="one more row, such as '--streams 3'")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    torch.set_num_threads(1)
    reference, sizes = server_model.Encoder(tiny=options.tiny), random.Random(0)
    requests = [server_model.request(1, round(2 ** sizes.uniform(3, 8))) for _ in range(512)]
    expected = [reference(*request)[0].numpy() for request in requests[:32]]

    ours, peers = {}, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # The peer compiles during the export. Nothing is timed until both are ready.
        command = [sys.executable, Path(__file__).with_name("server_peer.py"), "--device", options.device]
        command += ["--no-compile"] * options.eager_peer + ["--tiny"] * options.tiny
        peer = None if options.no_peer else stack.enter_context(running(command))
        if not (path := options.package or Path(folder, "encoder.ingot")).exists():
            export(options, path)
        peer_port = peer and port_of(peer)
        while options.wait_for and not options.wait_for.exists():
            time.sleep(0.1)
        call = bare_call(options, path, folder)
        print(call, flush=True)
        for given in ["", *options.serve_options]:
            command = [options.command, "serve", path, "--port", 0, "--device", options.device, *given.split()]
            with running(command) as server:
                found = measure(options, port := port_of(server), path.stem, requests, expected)
                print({name: value for name, value in metrics(port).items() if "_batch" in name}, flush=True)
            ours[f"ingot serve {given}".strip()] = found
        for streams in (1, 2) if peer_port else ():
            found = measure(options, peer_port, f"streams{streams}", requests, expected)
            peers[f"Python, {streams} in flight"] = found

    results, default = ours | peers, ours["ingot serve"]
    print(f"{call['product']}, PyTorch {torch.__version__}, {options.clients} clients\n")
    print("| Server | Requests a second | p50, ms | p99, ms | A lone client, µs |\n|---|--:|--:|--:|--:|")
    for name, found in results.items():
        print("| {} | {per_second:,.0f} | {p50_ms:.2f} | {p99_ms:.2f} | {lone_us:,.0f} |".format(name, **found))
    overhead = default["lone_us"] - call["median_us"]
    print(f"\nThe call takes {call['median_us']:,.0f} µs, and a lone client pays {overhead:,.0f} more.")
    if peers:
        best = max(peers.values(), key=lambda found: found["per_second"])
        rate, p99 = (default[key] / best[key] for key in ("per_second", "p99_ms"))
        print(f"Against the faster peer: {rate:.2f} times the requests, at {p99:.2f} times the p99.")
    if options.json:
        options.json.write_text(json.dumps({"call_us": call["median_us"], "card": call["product"]} | results, indent=1))


if __name__ == "__main__":
    main()
