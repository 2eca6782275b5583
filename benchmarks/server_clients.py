"""Closed-loop clients of a server on the loopback interface, in processes that import no PyTorch.

Requests are encoded ahead of time, and a response is only split from its header, so that the clients cost little.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import pickle
import random
import re
import selectors
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_LENGTH = re.compile(rb"\ncontent-length: (\d+)", re.IGNORECASE)
_PATIENCE = 30


@dataclasses.dataclass
class Case:
    """A request. The answer has this status, and its body ends with one of `endings`, if there are any."""

    kind: str
    request: bytes
    status: int = 200
    endings: tuple[bytes, ...] = ()
    # The client sends this much of the request, and hangs up.
    dropped_at: int | None = None


@dataclasses.dataclass
class Outcome:
    """`latencies` are the seconds of the requests after the warm-up, which `seconds` were spent on."""

    latencies: list[float] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    kinds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    wrong: list[str] = dataclasses.field(default_factory=list)


def encode(model: str, arrays: Mapping[str, Any]) -> bytes:
    """An inference request with binary tensors, from NumPy's arrays of integers."""
    inputs = [
        {"name": name, "datatype": x.dtype.name.upper(), "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
        for name, x in arrays.items()
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([text, *(x.tobytes() for x in arrays.values())])
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Inference-Header-Content-Length: {len(text)}\r\n\r\n".encode() + body


class Client:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), _PATIENCE)
        # Python's own timeout would cost a poll for each read.
        self.socket.settimeout(None)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _PATIENCE, 0))
        self._received = b""

    def receive(self) -> tuple[int, bytes] | None:
        """Reads once. Gives the status and the body if they are then whole."""
        if not (more := self.socket.recv(1 << 16)):
            raise ConnectionError("the server closed a connection that had a request under way")
        head, found, body = (received := self._received + more).partition(b"\r\n\r\n")
        length = _LENGTH.search(head) if found else None
        whole = length is not None and len(body) == int(length[1])
        self._received = b"" if whole else received
        return (int(head[9:12]), body) if whole else None

    def ask(self, request: bytes) -> tuple[int, bytes]:
        self.socket.sendall(request)
        while not (answer := self.receive()):
            pass
        return answer


def _work(port: int, cases: list[Case], clients: int, count: int, warm_up: int, seed: int) -> Outcome:
    outcome, choices, selector = Outcome(), random.Random(seed), selectors.DefaultSelector()
    sent: dict[Client, tuple[Case, float]] = {}
    left, began = count + warm_up, time.perf_counter()

    def send(client: Client) -> None:
        nonlocal left
        while left > 0:
            left -= 1
            case = choices.choice(cases)
            outcome.kinds[case.kind] += 1
            if case.dropped_at is None:
                sent[client] = case, time.perf_counter()
                return client.socket.sendall(case.request)
            with Client(port).socket as other:
                other.sendall(case.request[: case.dropped_at])

    for client in [Client(port) for _ in range(clients)]:
        selector.register(client.socket, selectors.EVENT_READ, client)
        send(client)
    while sent:
        if not (ready := selector.select(_PATIENCE)):
            raise TimeoutError(f"{len(sent)} requests got no answer")
        for client in (key.data for key, _ in ready):
            if answer := client.receive():
                (case, start), now = sent.pop(client), time.perf_counter()
                if left >= count:
                    began = now
                else:
                    outcome.latencies.append(now - start)
                if answer[0] != case.status or not answer[1].endswith(case.endings or b""):
                    outcome.wrong.append(f"{case.kind}: {answer[0]} {answer[1][:200]!r}")
                send(client)
    outcome.seconds = time.perf_counter() - began
    return outcome


def load(
    port: int, cases: Sequence[Case], clients: int, count: int, processes: int, *, warm_up: int = 0, seed: int = 0
) -> Outcome:
    """`count` requests in all, drawn from the cases."""
    processes = min(processes, clients)
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers = [stack.enter_context(subprocess.Popen([sys.executable, __file__], **pipes)) for _ in range(processes)]
        for index, worker in enumerate(workers):
            shares = (len(range(index, total, processes)) for total in (clients, count, warm_up))
            pickle.dump((port, [vars(case) for case in cases], *shares, seed * processes + index), worker.stdin)
        # Each starts at the end of its input.
        for worker in workers:
            worker.stdin.close()
        parts = [Outcome(**pickle.load(worker.stdout)) for worker in workers]
    return Outcome(
        sorted(latency for part in parts for latency in part.latencies),
        max(part.seconds for part in parts),
        sum((part.kinds for part in parts), collections.Counter()),
        [text for part in parts for text in part.wrong],
    )


def metrics(port: int) -> dict[str, float]:
    with (client := Client(port)).socket:
        lines = client.ask(b"GET /metrics HTTP/1.1\r\n\r\n")[1].decode().splitlines()
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line[0] != "#"}


@contextlib.contextmanager
def running(command: Sequence[Any], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def port_of(server: subprocess.Popen[str]) -> int:
    """Waits until it says where it listens."""
    for line in server.stdout:
        print(line, end="", flush=True)
        if found := re.search(r"listening on .*:(\d+)$", line):
            return int(found[1])
    raise RuntimeError(f"{server.args} did not start")


if __name__ == "__main__":
    given_port, given_cases, *numbers = pickle.loads(sys.stdin.buffer.read())
    pickle.dump(vars(_work(given_port, [Case(**case) for case in given_cases], *numbers)), sys.stdout.buffer)
