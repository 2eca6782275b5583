"""`ingot.load`, and a model's entries, states, weights, seeds and host functions."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import packages
import pytest
import safetensors.torch
import torch
from packages import Entry

import ingot
from ingot import _core


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ingot"


def test_written_files_are_safetensors(path):
    tensors = {name: torch.randn(3, 5).to(getattr(torch, name)) for name in packages.ITEM_BYTES}
    tensors |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(7, dtype=torch.int16), "é\n": torch.ones(1)}
    tensors |= {"transposed": torch.randn(3, 5).T, "conjugated": torch.randn(4, dtype=torch.complex64).conj()}
    _core.write_package(path, tensors, {"__ingot__/manifest": b"{}"})
    loaded = safetensors.torch.load_file(path)
    assert bytes(loaded["__ingot__/manifest"]) == b"{}"
    for name, tensor in tensors.items():
        assert (loaded[name].dtype, loaded[name].tolist()) == (tensor.dtype, tensor.tolist())
    with pytest.raises(ingot.InputError, match="contiguous"):
        _core.write_safetensors(path, {"x": np.ones((2, 3)).T})
    assert safetensors.torch.load_file(path).keys() == loaded.keys()


def test_a_bad_file_is_a_package_error(path):
    with pytest.raises(ingot.PackageError, match="No such file"):
        ingot.load(path)
    sound = packages.memory(path).read_bytes()
    for damaged, message in [
        (sound[:-1], "truncated"),
        (sound.replace(b'"version":"1"', b'"version":"2"'), "needs a newer Ingot"),
        (sound.replace(np.float32(2).tobytes(), np.float32(3).tobytes(), 1), "checksum of 'bias'"),
        (sound.replace(b"format", b"\xff\x1b[2Jx"), "not valid JSON"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ingot.PackageError, match=message):
            ingot.load(path)


def test_devices_are_named_as_in_pytorch(path):
    packages.identity(path)
    assert ingot.load(str(path), torch.device("cpu")).device == "cpu"
    with pytest.raises(ingot.InputError, match="abacus"):
        ingot.load(path, "abacus")
    with pytest.raises(ingot.DeviceError):
        ingot.load(path, "cuda:99")


def test_entries_and_states(path, device):
    model = ingot.load(packages.memory(path), device)
    other = model.new_state()
    ones = torch.ones(3, device=device)
    assert model(ones).tolist() == [0, 0, 0]
    assert other.forward(ones * 2).tolist() == [0, 0, 0]
    assert model.entry("forward")(ones * 3).tolist() == [1, 1, 1]
    assert {name: value.tolist() for name, value in other.state_dict().items()} == {"previous": [2, 2, 2]}
    other.reset_state()
    assert (other(ones).tolist(), model(ones).tolist()) == ([0, 0, 0], [3, 3, 3])
    assert model.stats()["calls"] == 5
    with pytest.raises(ingot.InputError, match=r"no entry 'decode', only \['bias', 'forward'\]"):
        model.entry("decode")

    forward = other.forward
    del model, other
    gc.collect()
    assert forward(ones).tolist() == [1, 1, 1]


def test_an_entry_does_not_hide_a_method(path):
    entry = Entry("stats")
    entry.scalar("a", "int")
    model = ingot.load(packages.write(path, entry), "cpu")
    assert model(4) == model.entry("stats")(4) == 4
    assert model.stats()["calls"] == 2


def test_weights_come_from_arrays_and_files(path, tmp_path, device):
    model = ingot.load(packages.memory(path), device)
    other, file = model.new_state(), tmp_path / "weights.safetensors"
    safetensors.torch.save_file({"bias": torch.full([3], 9.0)}, file)
    for weights, expected in [
        ({"bias": torch.nn.Parameter(torch.arange(6.0, device=device)[::2])}, [0, 2, 4]),
        (file, [9, 9, 9]),
        ({"bias": np.ones(3, np.float32)}, [1, 1, 1]),
        ([str(file)], [9, 9, 9]),
    ]:
        model.update_weights(weights)
        assert other.bias().tolist() == expected
    for wrong in {"typo": torch.ones(3)}, {"previous": torch.ones(4)}, {"previous": [1, 2, 3]}, {1: torch.ones(3)}:
        with pytest.raises(ingot.InputError):
            model.update_weights({"bias": torch.zeros(3), **wrong})
    with pytest.raises(ingot.InputError, match="expected a mapping"):
        model.update_weights(torch.nn.Linear(1, 1))
    assert model.bias().tolist() == ingot.load(path, device, weights=file).bias().tolist() == [9, 9, 9]


def test_seeds_follow_pytorch_until_the_model_has_its_own(path):
    model = ingot.load(packages.seeds(path), "cpu")

    def draw(torch_seed, x):
        torch.manual_seed(torch_seed)
        return [model(x) for _ in range(3)]

    x = torch.ones(1)
    assert draw(1, x) == draw(1, x) != draw(2, x)
    assert draw(1, x.numpy()) != draw(1, x.numpy())
    model.manual_seed(-5)
    own = draw(1, x)
    model.manual_seed(-5)
    assert draw(2, x) == own
    assert len(set(own)) == 3


def test_a_model_with_no_random_op_leaves_the_generator_alone(path):
    before = torch.get_rng_state()
    ingot.load(packages.identity(path), "cpu")(torch.ones(1))
    assert torch.equal(torch.get_rng_state(), before)


def calling(path, function):
    entry = Entry()
    entry.host(function, entry.tensor("x"), {"float": entry.expr("float", 2.0)}, {"string": "floor"})
    return packages.write(path, entry)


def test_host_steps_are_served_from_torch_ops(path, device):
    x = torch.randn(9, device=device) * 9
    model = ingot.load(calling(path, "aten::div.Scalar_mode"), device, host_ops=["aten::div"])
    assert torch.equal(model(x), torch.div(x, 2, rounding_mode="floor"))
    with pytest.raises(ingot.DeviceError, match=r"'nowhere::f\.default'.*not registered"):
        ingot.load(calling(path, "nowhere::f.default"), device, host_ops=["nowhere::f"])(x)


def test_torch_ops_serves_only_the_ops_that_are_named(path):
    calling(path, name := "aten::div.Scalar_mode")
    div, x = torch.ops.aten.div, torch.arange(5.0)
    for ops in [name], [div], [div.Scalar_mode], ["torch.ops.aten.div"], name, {"aten::div": div}:
        assert torch.equal(ingot.load(path, "cpu", host_ops=ops)(x), x // 2)
    for ops in None, [], {}, ["aten::div_"], [div.Tensor], ["aten"], "aten::div.Scalar_mode_out":
        with pytest.raises(ingot.InputError, match=f"host_ops does not name: {name}"):
            ingot.load(path, "cpu", host_ops=ops)


def test_an_op_whose_schema_has_changed_is_refused(path):
    entry = Entry()
    entry.host("aten::cumsum.default", entry.tensor("x"), {"int": entry.expr("int", 0)})

    def call(schema):
        entry.variant["steps"][0]["schema"] = schema
        return ingot.load(packages.write(path, entry), "cpu", host_ops=["aten::cumsum"])(torch.ones(3))

    assert call("aten::cumsum(Tensor self, int dim) -> Tensor").tolist() == [1, 2, 3]
    with pytest.raises(ingot.DeviceError, match=r"exported for .*int start"):
        call("aten::cumsum(Tensor self, int start) -> Tensor")


@pytest.mark.parametrize("x", [torch.ones(2), np.ones(2, np.float32)])
def test_a_host_function_cannot_keep_the_models_memory(path, x):
    def load(keep):
        return ingot.load(calling(path, "f"), "cpu", host_ops={"f": lambda x, *_: kept.append(keep(x)) or x})

    kept = []
    assert load(lambda x: x * 1)(x).tolist() == [1, 1]
    with pytest.raises(ingot.DeviceError, match="kept an argument"):
        load(lambda x: x[1:])(x)


def test_host_functions_get_arrays_in_kind(path):
    seen = []

    def scale(x, factor, mode):
        seen.append((type(x), mode))
        return x * factor

    model = ingot.load(calling(path, "lib::scale.default"), "cpu", host_ops={"lib::scale": scale})
    assert model(torch.ones(2)).tolist() == model(np.ones(2, np.float32)).tolist() == [2, 2]
    assert seen == [(torch.Tensor, "floor"), (np.ndarray, "floor")]
    with pytest.raises(ingot.InputError, match="host_ops names 'lib::typo'"):
        ingot.load(path, "cpu", host_ops={"lib::typo": scale})


def test_a_failing_host_function_leaves_the_model_working(path):
    x = torch.ones(2)
    functions = [lambda: 1 / 0, lambda: x[:1], x.double, lambda: (x, x), lambda: exec("raise KeyboardInterrupt"), x.neg]
    model = ingot.load(calling(path, "f"), "cpu", host_ops={"f": lambda *_: functions.pop(0)()})
    for message, cause in (
        ("division", ZeroDivisionError),
        (r"\(1,\)", ValueError),
        ("float64", ValueError),
        ("got 2", ValueError),
    ):
        with pytest.raises(ingot.DeviceError, match=message) as caught:
            model(x)
        assert type(caught.value.__cause__) is cause
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert model(x).tolist() == [-1, -1]


def test_a_host_function_that_refers_to_its_model_does_not_pin_it(path):
    def load():
        model = ingot.load(calling(path, "f"), "cpu", host_ops={"f": lambda *_: model})
        return weakref.ref(model)

    reference = load()
    gc.collect()
    assert reference() is None


def test_calls_from_threads_overlap(path):
    barrier = threading.Barrier(3, timeout=60)

    def meet(x, *_):
        barrier.wait()
        return x + 1

    model = ingot.load(calling(path, "meet"), "cpu", host_ops={"meet": meet})
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(model, [torch.full([size], float(size)) for size in range(1, 31)]))
    assert [result.tolist() for result in results] == [[size + 1] * size for size in range(1, 31)]


def test_threads_that_wait_for_a_state_do_not_hold_the_gil(path):
    model = ingot.load(packages.memory(path), "cpu")

    def work(value):
        model.stats(), model.state_dict(), model.update_weights({"bias": torch.ones(3)})
        return model(torch.full([3], float(value)))[0].item()

    with ThreadPoolExecutor(4) as pool:
        returned = list(pool.map(work, range(1, 400)))
    assert sorted([*returned, model.state_dict()["previous"][0].item()]) == list(range(400))
