"""`ingot serve` through the real `tritonclient` and plain HTTP, against eager."""

import json
import random
import shutil
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import packages
import pytest
import torch
import tritonclient.http as triton
from exporting import agree, compiled
from safetensors.torch import save_file
from served_models import Encoder, bags, encoder_package, sentences, total_package
from server import Server, answer_on, body_of, eventually, head_of, inputs_of, outputs_of, tensors_in
from tritonclient.utils import InferenceServerException

MODEL = Encoder()


@pytest.fixture(scope="module")
def server():
    with Server(encoder_package(), total_package(), "--max-sequences", 2, "--device", "cpu") as running:
        yield running


def test_health_and_metadata(server):
    with server.client() as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("encoder.bags", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("encoder", "2")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "sequence"]
        described = [client.get_model_metadata(name) for name in ("encoder", "encoder.bags")]
    ports = [[[*port.values()] for port in model[kind]] for model in described for kind in ("inputs", "outputs")]
    assert ports == [
        [["ids", "INT64", [-1, -1]], ["mask", "INT64", [-1, -1]]],
        [["states", "FP32", [-1, -1, 8]], ["pooled", "FP32", [-1, 8]]],
        [["items", "INT32", [-1]], ["offsets", "INT32", [-1]], ["scale", "FP64", []]],
        [["output0", "FP32", [-1, 8]], ["output1", "FP32", [2, -1]]],
    ]


@pytest.mark.parametrize("binary", [False, True])
def test_inference_in_json_and_with_binary_tensors(server, binary):
    request, jagged = sentences(2, 9), bags(3, 0, 2)
    with server.client() as client:
        wanted = [triton.InferRequestedOutput("pooled", binary), triton.InferRequestedOutput("states", not binary)]
        result = client.infer("encoder", inputs_of(request, binary), outputs=wanted, request_id='a "b"\n')
        agree(outputs_of(result), MODEL(**request))
        assert result.get_response()["id"] == 'a "b"\n'
        assert list(outputs_of(client.infer("encoder", inputs_of(request, binary), outputs=wanted[:1]))) == ["pooled"]
        for scale in ({}, {"scale": 0.5}):
            got = outputs_of(client.infer("encoder.bags", inputs_of(jagged | scale, binary)))
            agree(tuple(got.values()), MODEL.bags(**jagged, **scale))
        for x in (torch.tensor([-1.0, 2.5, 7]), torch.zeros(0)):
            got = outputs_of(client.infer("encoder.positives", inputs_of({"x": x}, binary)))
            assert [value.tolist() for value in got.values()] == [x[x > 0].tolist(), len(x)]


def test_many_clients_get_their_own_answers_and_errors(device):
    def work(seed):
        sizes = random.Random(seed)
        with server.client() as client:
            for step in range(12):
                request = sentences(sizes.randint(1, 2), sizes.randint(1, 64))
                if (seed + step) % 6:
                    agree(outputs_of(client.infer("encoder", inputs_of(request))), MODEL(**request), 5e-3)
                    continue
                request["ids"][0, 0] = bad = 100 + seed
                with pytest.raises(InferenceServerException, match=rf"^\[400\].*served_models.py:\d+.*: got {bad}$"):
                    client.infer("encoder", inputs_of(request))

    with Server(encoder_package(device), "--device", device) as server, ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
        found = server.metrics()
        assert server.log().count("POST /v2/models/encoder/infer: 400 ") == 32
    counts = [found[f'ingot_requests_total{{model="encoder",code="{code}"}}'] for code in (200, 400)]
    assert counts == [found['ingot_request_seconds_bucket{model="encoder",le="+Inf"}'], 32] == [160, 32]
    assert found['ingot_batched_requests_total{model="encoder"}'] == 160


def test_every_dtype_survives_json(tmp_path):
    floats = [0.1, -0.0, 6e-8, 65504, torch.inf, -torch.inf, torch.nan]
    given = {f"FP{8 * t.itemsize}": torch.tensor(floats, dtype=t) for t in (torch.half, torch.float, torch.double)}
    given |= {"BF16": torch.tensor(floats).bfloat16(), "BOOL": torch.tensor([True, False])}
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8):
        given[str(dtype)[6:].upper()] = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    compiled(lambda **named: {k: x.flip(0) for k, x in named.items()}, given, tmp_path, "cpu", validate=False)
    words = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}
    # With sorted keys, each input's data comes before its datatype.
    inputs = [
        {"data": [words.get(str(v), v) for v in x.tolist()], "datatype": name, "name": name, "shape": [len(x)]}
        for name, x in given.items()
    ]
    with Server(tmp_path / "model.ingot") as server:
        status, answer = server.infer("model", json.dumps({"inputs": inputs}))
        for name, value in (("INT8", 128), ("UINT8", -1), ("INT64", 2**63), ("INT32", 1.5), ("FP16", 7e4), ("BOOL", 2)):
            changed = [each | {"data": [value] * each["shape"][0]} if each["name"] == name else each for each in inputs]
            refusal = f"input '{name}': expected element 0 to be a value of {name} in 'data'"
            assert server.infer("model", json.dumps({"inputs": changed})) == (400, {"error": refusal})
    assert (status, [output["datatype"] for output in answer["outputs"]]) == (200, list(given))
    for output, x in zip(answer["outputs"], given.values()):
        got = torch.tensor([float(v) if isinstance(v, str) else v for v in output["data"]], dtype=x.dtype)
        assert str(got.tolist()) == str(x.flip(0).tolist())


def one(**fields):
    return json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]} | fields]})


BINARY = one(data=None, parameters={"binary_data_size": 8})
WRONG = [
    ("", "not valid JSON"),
    (one()[:-1], "not valid JSON"),
    ("[]", "expected an object"),
    ("{}", "input 'x' is missing"),
    ('{"a":' + "[" * 100_000, "nested more than 32 deep"),
    (one(name="y\nforged line"), "there is no input 'y\\x0aforged line'; the inputs are 'x'"),
    (one(datatype="BYTES"), "expected BOOL, INT8"),
    (one(datatype="FP64"), "expected dtype float32, got float64"),
    (one(shape=[3]), "to have the shape [3], got [2]"),
    (one(shape=[-2]), "not negative"),
    (one(shape=[2**40, 2**40]), "too large"),
    (one(shape=[1, 2]), "expected rank 1"),
    (one(shape=[2, 2], data=[[1, 2, 3], [4]]), "nested lists of equal lengths"),
    (one(shape=[2, 2], data=[1, [2, 3, 4]]), "nested lists of equal lengths"),
    (one(shape=[2, 1], data=[[1, 2]]), "to have the shape [2, 1], got [1, 2]"),
    (one(data=[1, None]), "element 1 to be a value of FP32"),
    (one(data=None), "either data or a binary_data_size"),
    (one().replace('"shape"', '"datatype": "INT8", "shape"'), "'datatype' is given twice"),
    (one(parameters={"shared_memory_region": "/etc/hostname"}), "is not supported"),
    (one()[:-1] + ', "outputs": [{"name": "z"}]}', "there is no output 'z'"),
    (BINARY, "binary_data_size is 8 and the body has 0 left"),
]


def test_a_wrong_request_is_told_why(server):
    for body, reason in WRONG:
        status, answer = server.infer("encoder.positives", body)
        assert (status, reason in answer["error"]) == (400, True), (body[:200], answer)
    for length, reason in (
        (len(BINARY), "1 bytes more"),
        (len(BINARY) + 10, "the length of the JSON"),
        ("x", "the length"),
    ):
        status, answer = server.infer(
            "encoder.positives", BINARY + "\0" * 9, {"Inference-Header-Content-Length": length}
        )
        assert (status, reason in answer["error"]) == (400, True), answer
    assert "\nforged line" not in server.log()
    assert server.infer("encoder.positives", one(), {"Content-Encoding": "gzip"})[0] == 415
    assert server.fetch("/v2/models/encoder/infer")[0] == 405


def test_no_request_names_a_file(server):
    path = str(encoder_package())
    for name in (path, path.replace("/", "%2F"), "encoder.ingot", "..%2Fencoder", "../models/encoder", "encoder%00"):
        assert server.fetch(f"/v2/models/{name}")[0] == 404
    assert server.fetch("/v2/repository/models/encoder/load", "{}")[0] == 404


def test_chunks_continue_and_pipelining(server):
    body = one().encode()
    assert server.infer("encoder.positives", iter([body[:9], body[9:]]))[0] == 200
    with server.connect() as connection:
        connection.sendall(head_of("encoder.positives", len(body), "Expect: 100-continue\r\n"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body + b"HEAD /v2 HTTP/1.1\r\n\r\nGET /v2/health/live HTTP/1.0\r\n\r\n")
        answers = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK")
    assert [answer.partition(b"\r\n\r\n")[2][:13] for answer in answers[1:]] == [
        b'{"model_name"',
        b"",
        b'{"live":true}',
    ]


def test_each_sequence_has_its_own_state(server):
    def add(sequence, ids, **flags):
        status, answer = server.infer(
            "total", body_of({"ids": torch.tensor(ids)}, parameters={"sequence_id": sequence} | flags)
        )
        return tensors_in(answer)["output0"].tolist() if status == 200 else status

    first, second, third = (str(uuid.uuid4()) for _ in range(3))
    assert [add(guessable, [0], sequence_start=True) for guessable in (7, "7", None)] == [400] * 3
    assert add(first, [0]) == 404
    with server.client() as client:
        began = client.infer("total", inputs_of({"ids": [0, 0]}), sequence_id=first, sequence_start=True)
    assert outputs_of(began)["output0"].tolist() == [2, 0]
    assert add(second, [1], sequence_start=True) == [0, 1]
    assert [add(first, [1], sequence_start=True), add(third, [1], sequence_start=True)] == [409, 429]
    # A request that is refused before it runs leaves the state as it was. One that fails while it runs ends it.
    assert [add(first, [0.5]), add(first, [1]), add(first, [9]), add(first, [1])] == [400, [2, 1], 400, 404]
    assert [add(second, [1], sequence_end=True), add(second, [1])] == [[0, 2], 404]
    assert add(third, [0], sequence_start=True, sequence_end=True) == [1, 0]


def test_an_idle_sequence_expires():
    with Server(total_package(), "--max-sequences", 1, "--sequence-timeout", "1ms") as server:
        start = {"sequence_id": "a" * 16, "sequence_start": True}
        assert server.infer("total", body_of({"ids": torch.tensor([1])}, parameters=start))[0] == 200
        eventually(lambda: server.metrics()["ingot_sequences"] == 0)


def test_the_command_explains_what_it_refuses(server):
    for arguments, status, reason in (
        ([total_package()], 2, "has state, which all clients would share"),
        ([encoder_package(), encoder_package()], 2, "would both be served as 'encoder'"),
        ([encoder_package(), "--port", server.port], 2, "Address already in use"),
        ([encoder_package(), "--timeout", "30"], 2, "--timeout: expected a value such as 250us, 5ms or 30s"),
        ([encoder_package().with_name("absent.ingot")], 3, "No such file"),
    ):
        done = packages.command("serve", "--port", 0, *arguments)
        assert (done.returncode, reason in done.stderr) == (status, True), done.stderr


def test_a_reload_fails_no_request_and_keeps_the_old_version_of_a_damaged_file(tmp_path):
    package, weights = shutil.copy(encoder_package(), tmp_path), tmp_path / "live.safetensors"
    models, request, stop = [MODEL, Encoder(1)], sentences(2, 12), threading.Event()
    expected = [model(**request)["pooled"] for model in models]

    def version():
        status, answer = server.infer("encoder", body_of(request))
        assert status == 200, answer
        return [torch.allclose(tensors_in(answer)["pooled"], each, atol=1e-4) for each in expected].index(True)

    def work():
        while not stop.is_set():
            version()

    def reload(metric):
        before = server.metrics()[metric]
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.metrics()[metric] > before)

    save_file(MODEL.state_dict(), weights)
    with Server(package, "--weights", weights) as server, ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(work) for _ in range(3)]
        try:
            for index in (1, 0, 1):
                save_file(models[index].state_dict(), weights)
                reload("ingot_reloads_total")
                assert version() == index
            save_file(MODEL.state_dict(), weights)
            with open(package, "r+b") as file:
                file.truncate(file.seek(0, 2) // 2)
            reload("ingot_reload_failures_total")
            assert version() == 1
            assert "kept the old version of" in server.log()
        finally:
            stop.set()
        for client in clients:
            client.result()


LOSE_THE_CONTEXT = """
#include <dlfcn.h>
#include <unistd.h>
#include "fake_cuda/control.hpp"
const bool armed = [] {
  auto* fake = ((ingot::fake::Control* (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), "ingot_fake_control"))();
  fake->before = [fake](const std::string& function) {
    if (access(TRIGGER, F_OK) == 0 && function == "cuStreamSynchronize") fake->fail(function, 700);
  };
  return true;
}();
"""


def test_a_server_whose_gpu_is_lost_fails_its_health_check_and_exits(tmp_path, monkeypatch):
    driver, trigger = packages.ROOT / "build/fake_cuda", tmp_path / "lost"
    if not (driver / "libcuda.so.1").exists():
        pytest.skip("the fake driver is built with the C++ tests")
    options = ["-shared", "-fPIC", f"-I{packages.ROOT}/tests/cpp", f'-DTRIGGER="{trigger}"']
    hook = packages.build(LOSE_THE_CONTEXT, "c++", tmp_path / "hook.so", *options)
    monkeypatch.setattr(packages._core, "devices", lambda: [{"target": "sm_90"}])
    prefix = ["env", f"LD_LIBRARY_PATH={driver}", f"LD_PRELOAD={hook}"]
    with Server(packages.identity(tmp_path / "m.ingot"), "--device", "cuda", prefix=prefix, status=5) as server:
        assert tensors_in(server.infer("m", one())[1])["output0"].tolist() == [1, 2]
        trigger.touch()
        status, answer = server.infer("m", one())
        assert (status, "context is lost" in answer["error"]) == (503, True)
        assert [server.fetch(f"/v2/health/{kind}")[0] for kind in ("live", "ready")] == [503, 503]
        server.process.wait(60)


def test_a_stop_answers_what_has_begun():
    request = sentences(1, 5)
    body = body_of(request)
    with Server(encoder_package()) as server, server.connect() as idle, server.connect() as begun:
        begun.sendall(head_of("encoder", len(body)) + body[:20])
        server.process.terminate()
        assert idle.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            server.connect()
        begun.sendall(body[20:])
        status, answer = answer_on(begun)
        assert status == 200
        agree(tensors_in(answer), MODEL(**request))
        assert begun.recv(1) == b""
        begun.close()
        server.process.wait(60)
