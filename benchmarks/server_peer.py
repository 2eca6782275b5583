"""The Python server that server_race.py compares with: aiohttp, on uvloop if that is installed, Ingot's rules for
batching, and Inductor in CUDA graphs of a few padded sizes.

It serves the model as "streams1" and "streams2", with that many batches in flight.
"""

from __future__ import annotations

import argparse
import asyncio
import concurrent.futures
import contextlib
import gc
import importlib.util
import itertools
import json
import math
import socket
import time
from typing import Any

import numpy as np
import server_model
import torch
from aiohttp import web
from graphs import Function, Padded, Padding, Request

# A size of 1 would need a compilation of its own.
ROWS = (2, 4, 8, 16, 24, 32, 48, server_model.MOST_ROWS)
TOKENS = (32, 64, 128, server_model.LONGEST)
DELAY = 250e-6
HEADER = "Inference-Header-Content-Length"


def prepared(function: Function, inputs: Request) -> Function:
    """For all sizes to share one compilation."""
    for tensor in inputs:
        torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
    return function


class Lane:
    """A stream with graphs of its own, and the pinned memory that a batch is gathered in."""

    def __init__(self, function: Function, device: str) -> None:
        padding = Padding(
            sorted(itertools.product(ROWS, TOKENS), key=math.prod),
            size_of=lambda request: request[0].shape,
            example=lambda size: tuple(map(torch.zeros_like, server_model.request(*size, device))),
            unpad=lambda output, size: output[: size[0]],
            cleared=(1,),
        )
        self._device, self._stream = device, None if device == "cpu" else torch.cuda.Stream()
        with self._on_stream():
            self._padded = Padded(padding, lambda _, inputs: prepared(function, inputs))
        self._staged = torch.zeros(2 * ROWS[-1] * TOKENS[-1], dtype=torch.int64, pin_memory=device != "cpu")

    def _on_stream(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def run(self, requests: list[list[np.ndarray]]) -> np.ndarray:
        rows, tokens = sum(len(ids) for ids, _ in requests), max(ids.shape[1] for ids, _ in requests)
        staged = self._staged[: 2 * rows * tokens].view(2, rows, tokens)
        gathered, row = staged.numpy(), 0
        gathered.fill(0)
        for ids, mask in requests:
            gathered[:, row : row + len(ids), : ids.shape[1]] = ids, mask
            row += len(ids)
        with self._on_stream():
            return self._padded(*staged.to(self._device, non_blocking=True)).cpu().numpy()


class Batcher:
    """A batch starts at once if none runs. Beside a running one, it starts when it is full or has waited DELAY."""

    def __init__(self, lanes: list[Lane]) -> None:
        self._free, self._count = list(lanes), len(lanes)
        self._threads = concurrent.futures.ThreadPoolExecutor(len(lanes))
        self._queue: list[tuple[list[np.ndarray], asyncio.Future[np.ndarray], float]] = []
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, arrays: list[np.ndarray]) -> asyncio.Future[np.ndarray]:
        self._queue.append((arrays, future := asyncio.get_running_loop().create_future(), time.monotonic()))
        self._dispatch()
        return future

    def _dispatch(self) -> None:
        loop = asyncio.get_running_loop()
        while self._queue and self._free:
            left = self._queue[0][2] + DELAY - time.monotonic()
            if len(self._free) < self._count and len(self._queue) < ROWS[-1] and left > 0:
                self._timer = self._timer or loop.call_later(left, self._wake)
                return
            taken, self._queue, lane = self._queue[: ROWS[-1]], self._queue[ROWS[-1] :], self._free.pop()
            running = loop.run_in_executor(self._threads, lane.run, [arrays for arrays, _, _ in taken])
            running.add_done_callback(lambda done, lane=lane, taken=taken: self._finish(lane, taken, done.result()))

    def _wake(self) -> None:
        self._timer = None
        self._dispatch()

    def _finish(self, lane: Lane, taken: list[Any], result: np.ndarray) -> None:
        self._free.append(lane)
        self._dispatch()
        for row, (_, future, _) in enumerate(taken):
            future.set_result(result[row : row + 1])


async def infer(batchers: dict[str, Batcher], request: web.Request) -> web.Response:
    """For requests of one row, in binary. It checks nothing."""
    body, start, arrays = await request.read(), int(request.headers[HEADER]), []
    for given in json.loads(body[:start])["inputs"]:
        arrays.append(np.frombuffer(body, np.int64, math.prod(given["shape"]), start).reshape(given["shape"]))
        start += arrays[-1].nbytes
    result = await batchers[name := request.match_info["name"]].submit(arrays)
    output = {"name": "output0", "datatype": "FP32", "shape": result.shape}
    text = json.dumps({"model_name": name, "outputs": [output | {"parameters": {"binary_data_size": result.nbytes}}]})
    return web.Response(body=text.encode() + result.tobytes(), headers={HEADER: str(len(text))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--no-compile", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    function = server_model.served(options.device, tiny=options.tiny)
    if not options.no_compile:
        # Inductor fits its kernels to the first sizes that it sees.
        function, typical = torch.compile(function, fullgraph=True), server_model.request(24, 128, options.device)
        prepared(function, typical)(*typical)
    if options.device != "cpu":
        torch.cuda.synchronize()
    lanes = [Lane(function, options.device) for _ in range(2)]
    batchers = {"streams1": Batcher(lanes[:1]), "streams2": Batcher(lanes)}

    async def handle(request: web.Request) -> web.Response:
        return await infer(batchers, request)

    application = web.Application()
    application.router.add_post("/v2/models/{name}/infer", handle)
    # A full collection of all that PyTorch has imported would be the p99.
    gc.collect()
    gc.freeze()
    if options.device != "cpu":
        torch.cuda.synchronize()
    loop = importlib.import_module("uvloop" if importlib.util.find_spec("uvloop") else "asyncio").new_event_loop()
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"{type(loop).__module__} is listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(application, sock=listener, print=None, access_log=None, loop=loop)


if __name__ == "__main__":
    main()
