"""How a Python call reaches a plan's inputs, and how its outputs come back."""

import collections
import dataclasses
import gc
import re
import subprocess
import sys
import types
import weakref

import numpy as np
import packages
import pytest
import torch
from packages import Entry, parameter
from torch.testing._internal.two_tensor import TwoTensor

import ingot

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    first: object
    second: object


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ingot"


def refused(message):
    return pytest.raises(ingot.InputError, match=re.escape(message))


@pytest.mark.parametrize("dtype", packages.ITEM_BYTES)
def test_each_dtype_comes_back_as_an_ordinary_tensor(path, device, dtype):
    model = ingot.load(packages.identity(path, dtype), device)
    for size in 5, 1, 0:
        x = (torch.randn(size) * 9).to(getattr(torch, dtype)).to(device)
        y = model(x)
        assert (type(y), y.dtype, y.device, y.shape) == (torch.Tensor, x.dtype, x.device, x.shape)
        assert torch.equal(y.view(torch.uint8), x.view(torch.uint8))
        assert y.untyped_storage().resizable()


def test_views_and_parameters_give_their_values(path, device):
    model = ingot.load(packages.identity(path), device)
    z = torch.randn(4, dtype=torch.complex64, device=device)
    x = torch.randn(9, device=device)
    for given in torch.nn.Parameter(x), x[1::2], x[:1].expand(3), z.conj().imag, torch._neg_view(x):
        result = model(given)
        assert result.tolist() == given.tolist()
        assert not result.requires_grad
    assert ingot.load(packages.identity(path, "complex64"), device)(z.conj()).tolist() == z.conj().tolist()


def test_numpy_comes_back_as_numpy(path):
    model = ingot.load(packages.identity(path), "cpu")
    x = np.arange(8, dtype=np.float32)
    for given in x, x[::-2], x[:0], np.broadcast_to(x[3], 4):
        y = model(given)
        assert type(y) is np.ndarray and y.flags.writeable
        np.testing.assert_array_equal(y, given, strict=True)


@pytest.mark.parametrize("versioned", [True, False])
def test_any_dlpack_array_comes_back_in_kind(path, device, monkeypatch, versioned):
    class Foreign:
        __module__ = "foreign.arrays"

        def __init__(self, array):
            self.tensor = torch.from_dlpack(array)

        def __dlpack__(self, **options):
            if options and not versioned:
                raise TypeError("unexpected keyword")
            return self.tensor.__dlpack__(**options)

    model = ingot.load(packages.identity(path), device)
    x = torch.randn(4, device=device)
    plain = model(Foreign(x))
    monkeypatch.setitem(sys.modules, "foreign", types.SimpleNamespace(from_dlpack=Foreign))
    wrapped = model(Foreign(x))
    del model
    assert torch.equal(torch.from_dlpack(plain), x)
    assert torch.equal(wrapped.tensor, x)


def test_loading_and_calling_need_no_pytorch(path):
    script = """if True:
        import sys
        sys.modules["torch"] = sys.modules["triton"] = None
        import numpy, ingot
        model = ingot.load(sys.argv[1], "cpu")
        model(numpy.ones(3, "float32"))
        print(repr(model.bias()), model.state_dict()["previous"])
        try:
            ingot.export
        except ImportError as error:
            print(error)
    """
    done = subprocess.run([sys.executable, "-c", script, packages.memory(path)], capture_output=True, text=True)
    assert done.stderr == ""
    assert "array([0., 1., 2.], dtype=float32) [1. 1. 1.]" in done.stdout
    assert "pip install 'torch-ingot[export]'" in done.stdout


def test_what_is_no_plain_array_is_refused_by_name(path):
    model = ingot.load(packages.identity(path), "cpu")
    x = torch.ones(3)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    wrapper = TwoTensor(torch.ones(4)[1:], torch.ones(4)[1:])
    others = x.to_sparse(), x.to("meta"), fake, torch._efficientzerotensor(3), x.to(torch.complex128), x.double()
    for given in (
        *others,
        wrapper,
        x[None],
        torch.ones(65),
        np.ones(3, ">f4"),
        np.array(["a"]),
        [1.0],
        "text",
        1.0,
        None,
    ):
        with refused("'x'"):
            model(given)
    assert torch.equal(model(x), x)


def test_a_result_that_numpy_cannot_hold_is_refused(path):
    entry = Entry()
    output = entry.output(entry.tensor("x") | {"dtype": "bfloat16"})
    entry.step("fill", [(output, "w")], bytes=entry.bytes(output), value=0)
    with refused("bfloat16, which NumPy lacks"):
        ingot.load(packages.write(path, entry), "cpu")(np.ones(2, np.float32))


def test_a_written_input_must_be_writable_and_autograd_is_told(path):
    entry = Entry()
    entry.copy(entry.tensor("source", size=3), entry.tensor("destination", size=3))
    entry.result = {"const": None}
    model = ingot.load(packages.write(path, entry), "cpu")
    frozen, array = np.frombuffer(np.arange(3, dtype=np.float32).tobytes(), np.float32), np.zeros(6, np.float32)
    assert model(frozen, array[::2]) is None
    assert array.tolist() == [0, 0, 1, 0, 2, 0]
    for destination in frozen, torch.zeros(3, dtype=torch.complex64).conj().imag:
        with refused("'destination': the model writes it"):
            model(array[:3], destination)

    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    model(torch.zeros(3), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        destination = torch.zeros(3)
    model(torch.ones(3), destination)
    assert destination.tolist() == [1, 1, 1]


def test_a_call_keeps_nothing_alive(path):
    model = ingot.load(packages.scalars(path), "cpu")
    x = torch.ones(3)
    references = [weakref.ref(x), weakref.ref(model(x, 1)[0])]
    with refused("'count'"):
        model(x, "one")
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_scalars_keywords_and_defaults(path):
    model = ingot.load(packages.scalars(path), "cpu")
    x = torch.ones(2)
    assert repr(model(x, -(2**63))[1:]) == repr((-(2**63), 0.5, True))
    assert repr(model(x, count=np.int32(3), scale=2, flag=np.False_, mask=None, mode="sum")[1:]) == "(3, 2.0, False)"
    assert model(x, 0, scale=np.float32(0.25))[2] == model(x, 0, scale=np.float64(0.25))[2] == 0.25
    for message, args, kwargs in [
        ("forward(x, count, scale=..., flag=..., mask=..., mode=...) is missing the argument 'count'", [x], {}),
        ("takes 2 positional argument(s), got 3", [x, 1, 0.5], {}),
        ("got two values for 'count'", [x, 1], {"count": 1}),
        ("has no keyword argument 'x'", [], {"x": x, "count": 1}),
        ("has no keyword argument 'self'", [x, 1], {"self": 1}),
        ("'mode' was fixed at export: expected 'sum', got 'mean'", [x, 1], {"mode": "mean"}),
        ("'mode' was fixed at export: expected 'sum', got Tensor", [x, 1], {"mode": x}),
        ("'count': expected an integer of at most 64 bits", [x, 2**63], {}),
        ("'count'", [x, 1.5], {}),
        ("'mask'", [x, 1], {"mask": x}),
    ]:
        with refused(message):
            model(*args, **kwargs)


def test_nested_arguments_and_results(path):
    entry = Entry()
    for name in "batch.ids.0", "batch.ids.1", "batch.7.first":
        entry.scalar(name, "int")
    entry.none("cache.0")
    box = {"object": [["first", 2], ["second", {"const": 1}]], "class": "", "form": "dataclass"}
    batch = {"dict": [["ids", {"list": [0, 1]}], [7, box]]}
    entry.parameters = [parameter("batch", batch), parameter("cache", {"tuple": [3]})]
    entry.result = {"dict": [["all", {"list": [2, {"tuple": [1, 0]}]}], [0, {"const": ["text"]}]]}
    model = ingot.load(packages.write(path, entry), "cpu")

    model({"ids": [1, 2], 7: Box(3, 1)}, (None,))[0].clear()
    given = types.MappingProxyType({7: Pair(3, 1), "ids": (1, 2)})
    assert model(given, None) == {"all": [3, (2, 1)], 0: ["text"]}
    for message, batch in [
        ("'batch': expected a dict with the keys ['ids', 7], got list", [1, 2]),
        ("got the keys ['ids', 7, 'more']", {"ids": [1, 2], 7: Box(3, 1), "more": 0}),
        ("got the keys ['ids', 8]", collections.defaultdict(int, {"ids": [1, 2], 8: 0})),
        ("'batch.ids': expected a list of 2, got a tuple of 3", {"ids": (1, 2, 3), 7: Box(3, 1)}),
        ("'batch.7': expected an object with the field 'first', got 3", {"ids": [1, 2], 7: 3}),
        ("'batch.7.second' was fixed at export: expected 1, got True", {"ids": [1, 2], 7: Box(3, True)}),
    ]:
        with refused(message):
            model(batch, None)


def test_a_dict_that_the_model_iterates_over_keeps_its_order(path):
    entry = Entry()
    entry.scalar("d.a", "int"), entry.scalar("d.b", "int")
    entry.parameters = [parameter("d", {"dict": [["a", 0], ["b", 1]], "ordered": True})]
    entry.result = {"list": [0, 1]}
    model = ingot.load(packages.write(path, entry), "cpu")
    assert model({"a": 1, "b": 2}) == [1, 2]
    with refused("expected its keys in the order ['a', 'b'], got ['b', 'a']"):
        model({"b": 2, "a": 1})


def returning(path, name, form, fields=("first", "second")):
    entry = Entry()
    entry.scalar("a", "int")
    entry.result = {"object": [[fields[0], 0], [fields[1], {"const": "b"}]], "class": name, "form": form}
    return ingot.load(packages.write(path, entry), "cpu")(1)


def test_results_get_their_own_class(path):
    from transformers.modeling_outputs import BaseModelOutput

    assert returning(path, f"{__name__}:Box", "dataclass") == Box(1, "b")
    assert type(returning(path, f"{__name__}:Pair", "namedtuple")) is Pair
    assert (
        type(returning(path, "torch.return_types:max", "namedtuple", ("values", "indices"))) is torch.return_types.max
    )
    name, fields = f"{BaseModelOutput.__module__}:BaseModelOutput", ("last_hidden_state", "attentions")
    assert returning(path, name, "mapping", fields) == BaseModelOutput(last_hidden_state=1, attentions="b")


@pytest.mark.parametrize("form", ["namedtuple", "dataclass", "mapping"])
@pytest.mark.parametrize("name", ["unimported:Box", "subprocess:Popen", "builtins:print", "collections:Counter"])
def test_other_classes_get_a_stand_in_and_nothing_is_imported(path, tmp_path, monkeypatch, name, form):
    (tmp_path / "unimported.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    result = returning(path, name, form)
    assert (result.first, result.second) == (1, "b")
    if form == "mapping":
        assert (result["first"], result[1]) == (1, "b")


@pytest.mark.parametrize("tree", [1, -1, {"set": []}, {"tuple": 0}, {"object": [[1, 0]]}, "0"])
def test_a_malformed_tree_is_a_package_error(path, tree):
    entry = Entry()
    entry.scalar("a", "int")
    entry.result = tree
    with pytest.raises(ingot.PackageError, match="result"):
        ingot.load(packages.write(path, entry), "cpu")(1)
    entry.result, entry.parameters = 0, [parameter("a", tree)]
    with pytest.raises(ingot.PackageError, match="signature"):
        ingot.load(packages.write(path, entry), "cpu")


def test_a_call_runs_on_the_current_stream(path, gpu):
    model = ingot.load(packages.identity(path), gpu)
    x = torch.zeros(8, device=gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert model(x.fill_(1)).tolist() == [1] * 8
    with refused("'x'"):
        model(x.cpu())
