"""Runs `ingot serve` on a free port of the loopback interface, and talks to it."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import tempfile
import time

import torch
import tritonclient.http as triton
from packages import COMMAND
from tritonclient.utils import np_to_triton_dtype


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def inputs_of(request, binary=True):
    arrays = {name: torch.as_tensor(value).numpy() for name, value in request.items()}
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]


def outputs_of(result):
    names = [output["name"] for output in result.get_response()["outputs"]]
    return {name: torch.tensor(result.as_numpy(name)) for name in names}


def body_of(request, **fields):
    inputs = [
        {"name": name, "shape": list(x.shape), "datatype": np_to_triton_dtype(x.numpy().dtype), "data": x.tolist()}
        for name, x in request.items()
    ]
    return json.dumps({"inputs": inputs, **fields}).encode()


def head_of(model, length, more=""):
    return f"POST /v2/models/{model}/infer HTTP/1.1\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


class Server(contextlib.AbstractContextManager):
    def __init__(self, *arguments, prefix=(), stderr=None, status=0):
        self._status = status
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        command = [*prefix, COMMAND, "serve", "--port", "0", *map(str, arguments)]
        with open(self._log.name, "a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr or log, text=True)
        with self.process.stdout:
            found = re.fullmatch(r"listening on http://127\.0\.0\.1:(\d+)\n", self.process.stdout.readline())
        assert found, self.log()
        self.port = int(found[1])

    def __exit__(self, *failure):
        self.process.terminate()
        try:
            assert self.process.wait(60) == self._status, self.log()
        finally:
            self.process.kill()
            self._log.close()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def client(self):
        return contextlib.closing(triton.InferenceServerClient(f"127.0.0.1:{self.port}"))

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 60)

    def fetch(self, path, body=None, headers=None, method=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def infer(self, model, body, headers=None):
        status, text = self.fetch(f"/v2/models/{model}/infer", body, headers)
        return status, json.loads(text)

    def metrics(self):
        lines = (line.rpartition(" ") for line in self.fetch("/metrics")[1].splitlines() if line[0] != "#")
        return {name: float(value) for name, _, value in lines}


def tensors_in(answer):
    return {output["name"]: torch.tensor(output["data"]).view(output["shape"]) for output in answer["outputs"]}
