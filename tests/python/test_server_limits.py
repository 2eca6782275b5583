"""What bounds `ingot serve`: clients that are too large, too slow or too many hurt only themselves."""

import contextlib
import json
import os
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from served_models import encoder_package, sentences
from server import Server, answer_on, body_of, eventually, head_of

MIB = 1 << 20
GOOD = body_of(sentences(1, 4))


def positives(count, binary_output=True):
    """A whole request, whose response has `count` elements."""
    given = {"name": "x", "datatype": "FP32", "shape": [count], "parameters": {"binary_data_size": 4 * count}}
    text = json.dumps({"inputs": [given], "parameters": {"binary_data_output": binary_output}}).encode()
    head = head_of("encoder.positives", len(text) + 4 * count, f"Inference-Header-Content-Length: {len(text)}\r\n")
    return head + text + torch.full([count], 1 / 3).numpy().tobytes()


def status_of(server, data):
    with server.connect() as connection:
        connection.sendall(data)
        return int(connection.makefile("rb").readline().split()[1])


def is_empty(server):
    found = server.metrics()
    return (found["ingot_buffered_bytes"], found["ingot_connections"]) == (0, 1)


def test_too_large_or_malformed_is_refused_before_it_has_all_arrived():
    chunked = b"POST /v2/models/encoder/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n"
    with Server(encoder_package(), "--max-body", "1M", "--max-buffered", "4M") as server:
        assert status_of(server, head_of("encoder", MIB + 1)) == 413
        assert status_of(server, head_of("encoder", 2**63)) == 413
        assert status_of(server, chunked + b"\r\n" + (b"10000\r\n" + b" " * 0x10000 + b"\r\n") * 17) == 413
        # A client that sends it all regardless can still read why.
        assert status_of(server, positives(MIB)) == 413
        assert status_of(server, b"GET /v2 HTTP/1.1\r\n" + b"a: b\r\n" * 4000) == 431
        assert status_of(server, chunked + b"\r\n1;" + b"a" * 40_000) == 431
        assert status_of(server, chunked + b"Content-Length: 3\r\n\r\n0\r\n\r\n") == 400
        assert status_of(server, chunked.replace(b"chunked", b"chunked, gzip") + b"\r\n") == 400
        assert status_of(server, b"\x16\x03\x01 not HTTP\r\n\r\n") == 400
        # As text, this response would be over the budget.
        assert [status_of(server, positives(200_000, binary)) for binary in (False, True)] == [413, 200]
        eventually(lambda: is_empty(server))


def test_slow_clients_run_out_of_time_and_hold_up_nobody():
    with Server(encoder_package(), "--timeout", "1s", "--idle-timeout", "100ms") as server:
        silent, header, body, deaf, kept = (server.connect() for _ in range(5))
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.sendall(positives(MIB, binary_output=False))
        body.sendall(head_of("encoder", len(GOOD)) + GOOD[:9])
        kept.sendall(head_of("encoder", len(GOOD)) + GOOD)
        assert answer_on(kept)[0] == 200
        # A byte now and then does not put the deadline off.
        header.sendall(b"GET /v2 HTTP/1.1\r\nSlow: ")
        while not select.select([header], [], [], 0.05)[0]:
            header.sendall(b"a")
        assert [answer_on(header)[0], answer_on(body)[0], silent.recv(1), kept.recv(1)] == [408, 408, b"", b""]
        eventually(lambda: "499 the client did not take the response" in server.log())
        eventually(lambda: is_empty(server))
        for connection in (silent, header, body, deaf, kept):
            connection.close()


def test_connections_beyond_the_limit_get_503_until_one_is_idle():
    with Server(encoder_package(), "--max-connections", 2) as server, server.connect() as a, server.connect() as b:
        for busy in (a, b):
            busy.sendall(head_of("encoder", len(GOOD)))
        status, answer = server.infer("encoder", GOOD)
        assert (status, "--max-connections" in answer["error"]) == (503, True)
        a.sendall(GOOD)
        assert answer_on(a)[0] == 200
        eventually(lambda: status_of(server, b"GET /v2 HTTP/1.1\r\n\r\n") == 200)
        assert a.recv(1) == b""
        b.sendall(GOOD)
        assert answer_on(b)[0] == 200


def test_a_full_queue_gives_429_and_every_request_gets_an_answer():
    request = positives(MIB // 4)
    with Server(encoder_package(), "--max-queue", 1, "--streams", 1) as server, contextlib.ExitStack() as stack:

        def burst():
            # All but the last byte first, so that they reach the queue together.
            connections = [stack.enter_context(server.connect()) for _ in range(12)]
            for part in (request[:-1], request[-1:]):
                for connection in connections:
                    connection.sendall(part)
            statuses = {int(connection.recv(12, socket.MSG_WAITALL)[9:]) for connection in connections}
            assert 200 in statuses and statuses <= {200, 429}
            stack.close()
            return 429 in statuses

        eventually(burst)


def test_a_flood_under_a_cap_on_memory():
    """Held at once, these bodies would be twice the cap. Each thread's stack of 2 MiB counts against it too."""
    cap, request = ["prlimit", f"--data={192 * MIB}"], head_of("encoder", 16 * MIB) + b" " * (16 * MIB - 1)

    def flood(connection):
        with contextlib.suppress(ConnectionError):
            connection.sendall(request)

    with Server(encoder_package(), "--max-buffered", "32M", "--device", "cpu", prefix=cap) as server:
        connections = [server.connect() for _ in range(24)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(flood, connections))
        found = eventually(lambda: (m := server.metrics()).get('ingot_http_responses_total{code="503"}', 0) >= 22 and m)
        assert found["ingot_buffered_bytes"] <= 32 * MIB
        assert found["process_resident_memory_bytes"] < 100 * MIB
        assert "--max-buffered" in server.log()
        for connection in connections:
            connection.close()
        eventually(lambda: is_empty(server))
        assert server.infer("encoder", GOOD)[0] == 200


@pytest.mark.parametrize("limit", [f"--data={48 * MIB}", "--nofile=24"])
def test_running_out_of_threads_or_descriptors_passes(limit):
    with Server(encoder_package(), "--device", "cpu", prefix=["prlimit", limit]) as server:
        connections = [server.connect() for _ in range(40)]
        eventually(lambda: "cannot start another thread" in server.log() or "cannot accept" in server.log())
        for connection in connections:
            connection.close()
        eventually(lambda: status_of(server, head_of("encoder", len(GOOD)) + GOOD) == 200)


def test_a_log_that_nobody_reads_stops_nothing():
    unread, written = os.pipe()
    with Server(encoder_package(), stderr=written) as server, server.connect() as connection:
        for _ in range(400):
            connection.sendall(b"GET /" + b"a" * 200 + b" HTTP/1.1\r\n\r\n")
            assert answer_on(connection)[0] == 404
        assert server.metrics()["ingot_dropped_log_lines_total"] > 0
    os.close(unread)
    os.close(written)
