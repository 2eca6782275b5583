"""libtriton_ingot.so in a real Triton Inference Server, on the loopback interface, against eager."""

import contextlib
import os
import random
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import tritonclient.http as triton
from exporting import agree
from packages import LIBRARY, ROOT
from served_models import Encoder, bags, encoder_package, sentences, total_package
from server import eventually, inputs_of, outputs_of
from tritonclient.utils import InferenceServerException

SERVER = ROOT / ".venv/triton-server/pytriton/tritonserver/bin/tritonserver"
MODEL = Encoder()
# With so long a delay, the server waits until it has four requests.
IN_FOURS = "max_batch_size: 8 dynamic_batching { preferred_batch_size: [4] max_queue_delay_microseconds: 60000000 }"
CONFIGS = {
    "encoder": "",
    "fours": IN_FOURS,
    "bags": 'parameters { key: "entry" value { string_value: "bags" } }' + IN_FOURS,
    "positives": 'parameters { key: "entry" value { string_value: "positives" } }',
    "unbatched": 'input [{ name: "ids" dims: [-1, -1] }] output [{ name: "pooled" }]',
}
REFUSED = {
    "misnamed": ('input [{ name: "x" data_type: TYPE_FP32 dims: [1] }]', "the input 'x', which the package lacks"),
    "mistyped": ('output [{ name: "pooled" data_type: TYPE_FP16 }]', "expected TYPE_FP32 with dims [8]"),
    "undeclared": (CONFIGS["positives"] + "max_batch_size: 4", "exported without `batching`"),
    "stateful": ("", "serves no entry with state"),
}

# Between the steps of an ensemble, a tensor stays wherever the first step put it: on the GPU, if there is one.
CHAIN = """
platform: "ensemble"
input [{ name: "x" data_type: TYPE_FP32 dims: [-1] }]
output [{ name: "kept" data_type: TYPE_FP32 dims: [-1] }, { name: "count" data_type: TYPE_INT64 dims: [1] }]
ensemble_scheduling { step [
  { model_name: "positives" model_version: -1
    input_map { key: "x" value: "x" } output_map { key: "output0" value: "between" } },
  { model_name: "positives" model_version: -1
    input_map { key: "x" value: "between" }
    output_map [{ key: "output0" value: "kept" }, { key: "output1" value: "count" }] }
] }
"""


class Triton:
    def __init__(self, port):
        self.port = port

    def client(self):
        return contextlib.closing(triton.InferenceServerClient(f"127.0.0.1:{self.port}"))

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def infer_all(self, model, requests):
        def infer(request):
            with self.client() as client:
                try:
                    return outputs_of(client.infer(model, inputs_of(request)))
                except InferenceServerException as error:
                    return str(error)

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(infer, requests))


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def server(request, tmp_path_factory):
    device, folder = request.param, tmp_path_factory.mktemp("triton")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU is attached")
    if not SERVER.exists() and not os.environ.get("CI"):
        pytest.skip("Triton Inference Server is not installed; `make test-python` fetches it")
    (folder / "backends/ingot").mkdir(parents=True)
    shutil.copy(LIBRARY.with_name("libtriton_ingot.so"), folder / "backends/ingot")
    instances = f"instance_group [{{ count: 2 kind: {'KIND_CPU' if device == 'cpu' else 'KIND_GPU'} }}]"
    for name, config in (CONFIGS | {name: config for name, (config, _) in REFUSED.items()}).items():
        version = folder / "models" / name / "1"
        shutil.copytree(encoder_package(device).parent, version)
        shutil.copy(total_package() if name == "stateful" else encoder_package(device), version / "model.ingot")
        own = "instance_group [{ kind: KIND_CPU }]" if name == "stateful" else instances
        (version.parent / "config.pbtxt").write_text(f'backend: "ingot"\n{own}\n{config}')
    (folder / "models/chain/1").mkdir(parents=True)
    (folder / "models/chain/config.pbtxt").write_text(CHAIN)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        found = Triton(probe.getsockname()[1])
    options = {
        "model-repository": folder / "models",
        "backend-directory": folder / "backends",
        "exit-on-error": "false",
    }
    options |= {"http-address": "127.0.0.1", "http-port": found.port, "allow-grpc": "false", "allow-metrics": "false"}
    with open(folder / "log", "w") as log:
        process = subprocess.Popen([SERVER, *(f"--{k}={v}" for k, v in options.items())], stdout=log, stderr=log)
    try:
        eventually(lambda: process.poll() is not None or found.is_listening())
        assert process.poll() is None, (folder / "log").read_text()
        yield found
        process.terminate()
        assert process.wait(60) == 0, (folder / "log").read_text()
    finally:
        process.kill()


def test_the_config_is_completed_from_the_package(server):
    with server.client() as client:
        configs = {name: client.get_model_config(name) for name in CONFIGS}
    assert [config["max_batch_size"] for config in configs.values()] == [16, 8, 8, 0, 0]
    assert ["dynamic_batching" in config for config in configs.values()] == [True, True, True, False, False]
    described = [(t["name"], t["dims"], t["allow_ragged_batch"], t["optional"]) for t in configs["bags"]["input"]]
    assert described == [("items", [-1], True, False), ("offsets", [-1], True, False), ("scale", [1], False, True)]
    described = [(t["name"], t["data_type"], t["dims"]) for t in configs["encoder"]["output"]]
    assert described == [("states", "TYPE_FP32", [-1, 8]), ("pooled", "TYPE_FP32", [8])]


def test_a_config_that_does_not_fit_is_refused(server):
    with server.client() as client:
        reasons = {model["name"]: model.get("reason", "") for model in client.get_model_repository_index()}
    for name, (_, reason) in REFUSED.items():
        assert reason in reasons[name]


def test_mixed_sizes_on_two_instances(server):
    sizes = random.Random(0)
    requests = [sentences(sizes.randint(1, 5), sizes.randint(1, 64)) for _ in range(40)]
    agree(server.infer_all("encoder", requests), [MODEL(**request) for request in requests], 5e-3)
    agree(server.infer_all("unbatched", requests[:2]), [{"pooled": MODEL(**r)["pooled"]} for r in requests[:2]], 5e-3)


def test_a_bad_request_in_a_ragged_batch_hurts_only_itself(server):
    requests = [sentences(1, tokens) for tokens in (3, 64, 9, 17)]
    requests[2]["ids"][0, 4] = 777
    got = server.infer_all("fours", requests)
    assert got.pop(2).endswith("an index is out of range for an axis of size 50: got 777")
    agree(got, [MODEL(**requests[index]) for index in (0, 1, 3)], 5e-3)
    with server.client() as client:
        statistics = client.get_inference_statistics("fours")["model_stats"][0]
    assert [(batch["batch_size"], batch["compute_infer"]["count"]) for batch in statistics["batch_stats"]] == [(4, 1)]


def test_jagged_requests_have_an_added_first_axis(server):
    requests = [bags(3), bags(0, 2, 40), bags(1, 1), bags(2, 2)]
    requests[3]["offsets"][-1] = 9
    got = server.infer_all("bags", [{name: x[None] for name, x in request.items()} for request in requests])
    assert "expected offsets that start at 0" in got.pop()
    agree([tuple(x[0] for x in each.values()) for each in got], [MODEL.bags(**request) for request in requests[:3]])


def test_sizes_from_values_a_number_and_a_body_in_many_pieces(server):
    requests = [{"x": torch.randn(count)} for count in (1, 7, 300_000)]
    for request, got in zip(requests, server.infer_all("positives", requests)):
        kept, count = MODEL.positives(**request)
        assert (got["output0"].tolist(), got["output1"].tolist()) == (kept.tolist(), [count])


def test_an_ensemble_passes_a_tensor_from_one_step_to_the_next(server):
    x = torch.randn(1000)
    (got,) = server.infer_all("chain", [{"x": x}])
    assert (got["kept"].tolist(), got["count"].tolist()) == (x[x > 0].tolist(), [int((x > 0).sum())])
