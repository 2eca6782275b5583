"""An update of weights leaves no stale copy, and a state's phase goes with its buffers."""

import contextlib
import json

import numpy as np
import packages
import pytest
import torch
from exporting import agree, compiled
from packages import Entry, command
from safetensors.torch import save_file
from torch import nn

import ingot


class Two(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.a, self.b = a, b

    def forward(self, x):
        return x @ self.a + x @ self.b


def ways_to_give(package, folder, device):
    """Each takes tensors by name, and returns a model that has them."""

    def saved(tensors):
        save_file({name: value.detach().contiguous().clone() for name, value in tensors.items()}, folder / "new")
        return folder / "new"

    return (
        lambda tensors: package.update_weights(tensors) or package,
        lambda tensors: package.update_weights(saved(tensors)) or package,
        lambda tensors: ingot.load(folder / "model.ingot", device, weights=saved(tensors)),
    )


def test_a_tied_weight_takes_one_value(tmp_path, device):
    x, value = torch.randn(3, 4, device=device), torch.randn(4, 4, device=device)
    package = compiled(Two(*[nn.Parameter(value)] * 2), (x,), tmp_path, device)
    for give in ways_to_give(package, tmp_path, device):
        with pytest.raises(ingot.Error, match="'a' and 'b' are one tied weight"):
            give({"a": value + 1, "b": value + 2})
        agree(package(x), 2 * x @ value, 1e-2)
        for names in "ab", "b":
            value = torch.randn_like(value)
            agree(give({name: value.clone() for name in names})(x), 2 * x @ value, 1e-2)
        package.update_weights({"a": value})


def test_parameters_that_share_memory_are_updated_together(tmp_path, device):
    x, value = torch.randn(3, 4, device=device), torch.randn(4, 4, device=device)
    package = compiled(Two(nn.Parameter(value), nn.Parameter(value.t())), (x,), tmp_path, device)
    for give in ways_to_give(package, tmp_path, device):
        value = torch.randn_like(value)
        with pytest.raises(ingot.Error, match=r"'b' was computed from 'a'|'b' is missing"):
            give({"a": value})
        agree(give({"a": value, "b": value.t()})(x), x @ (value + value.t()), 1e-2)


def test_columns_of_one_matrix_are_updated_apart(tmp_path, device):
    x, (a, b) = torch.randn(3, 4, device=device), torch.randn(4, 8, device=device).chunk(2, 1)
    package = compiled(Two(nn.Parameter(a), nn.Parameter(b)), (x,), tmp_path, device)
    package.update_weights({"a": a * 3})
    agree(package(x), x @ (a * 3 + b), 1e-2)


def test_a_copy_from_before_export_comes_with_its_weight(tmp_path, device):
    def make():
        model = nn.Linear(12, 12, bias=False, device=device)
        model.packed = model.weight.detach().t().contiguous()
        model.forward = lambda x: x @ model.packed + model.weight[0]
        return model

    x = torch.randn(3, 12, device=device)
    package = compiled(old := make(), (x,), tmp_path, device)
    ways = ways_to_give(package, tmp_path, device)
    agree(ways[-1](old.state_dict())(x), old(x), 1e-2)
    for give in ways:
        new = make()
        with pytest.raises(ingot.InputError, match="'packed' was computed from 'weight' before export"):
            give(new.state_dict())
        agree(give(new.state_dict() | {"packed": new.packed})(x), new(x), 1e-2)


@pytest.mark.parametrize("stale", [False, True])
def test_a_buffer_that_the_code_only_asks_about_is_no_copy(tmp_path, device, stale):
    class Asks(nn.Linear):
        def forward(self, x):
            return x @ self.weight + (self.offsets if hasattr(self, "offsets") else getattr(self, "offsets", 0))

    class Assigns(Asks):
        def refresh(self):
            if hasattr(self, "offsets"):
                self.register_buffer("offsets", self.weight.detach().argmax(0), persistent=False)

    def make():
        model = (Assigns if stale else Asks)(4, 4, bias=False, device=device)
        model.register_buffer("offsets", torch.arange(4, device=device), persistent=False)
        return model

    x = torch.randn(3, 4, device=device)
    package = compiled(make(), (x,), tmp_path, device)
    for give in ways_to_give(package, tmp_path, device):
        new = make()
        with pytest.raises(ingot.InputError, match="'offsets' was computed") if stale else contextlib.nullcontext():
            agree(give(new.state_dict())(x), new(x), 1e-2)


def test_folded_weights_follow(tmp_path, device):
    def make():
        model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)).to(device)
        model(torch.randn(8, 4, device=device))
        return model.eval()

    x = torch.randn(3, 4, device=device)
    package = compiled(make(), (x,), tmp_path, device)
    assert any(
        w["derived"] for w in json.loads(command("inspect", tmp_path / "model.ingot", "--json").stdout)["weights"]
    )
    for give in ways_to_give(package, tmp_path, device):
        agree(give((new := make()).state_dict())(x), new(x), 1e-2)


def test_an_update_of_a_buffer_sets_the_state_that_is_given_it(tmp_path):
    first = ingot.load(packages.memory(tmp_path / "model.ingot"), "cpu")
    second = first.new_state()
    first(torch.ones(3))
    second.update_weights({"previous": torch.full([3], 2.0)})
    assert [state(torch.ones(3))[0] for state in (first, second, first.new_state())] == [1, 2, 2]


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = None

    def forward(self, x):
        self.total = x * 3 if self.total is None else self.total + x
        return self.total * 1


def test_a_saved_state_resumes_in_its_phase(tmp_path, device):
    eager, (x, y, z) = Running(), torch.randn(3, 4, device=device)
    package = compiled(eager, (x,), tmp_path, device)
    fresh = package.state_dict()
    agree([package(x), package(y)], [eager(x), eager(y)])
    saved, expected = package.state_dict(), eager(z)
    agree(package.new_state()(z), z * 3)
    for give in ways_to_give(ingot.load(tmp_path / "model.ingot", device), tmp_path, device):
        agree(give(saved)(z), expected)
        agree(give(fresh)(z), z * 3)
    with pytest.raises(ingot.InputError, match=r"give 'ingot\.phase'"):
        package.update_weights({"total": x})
    with pytest.raises(ingot.InputError, match="a state of this model, got 9"):
        package.update_weights(saved | {"ingot.phase": torch.tensor(9)})
    package.reset_state()
    agree(package(z), z * 3)


def test_a_graph_holds_only_calls_that_stay_in_their_phase(tmp_path, gpu):
    x = torch.ones(4, device=gpu)
    package, graph = compiled(Running(), (x,), tmp_path, gpu), torch.cuda.CUDAGraph()
    with pytest.raises(ingot.Error, match="call the model before capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add(1), package(x)
    package(x)
    with torch.cuda.graph(graph):
        total = package(x)
    graph.replay(), graph.replay()
    agree(total, x * 5)


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ([{"kind": "count", "index": 0}], "needs a phase"),
        ([{"kind": "count", "index": 31}, {"kind": "phase", "value": 0, "next": 0}], "index"),
        ([{"kind": "phase", "value": 0, "next": 0, "counts": [0] * 32}], "counts"),
        ([{"kind": "phase", "value": 0, "next": 0, "counts": [1000]}], "counts"),
    ],
)
def test_counts_are_verified_at_load(tmp_path, sources, cause):
    made = Entry("step")
    made.copy(made.tensor("x", size=1))
    for source in sources:
        made.symbol(source["kind"], source)
    with pytest.raises(ingot.PackageError, match=cause):
        ingot.load(packages.write(tmp_path / "model.ingot", made), "cpu")


def test_an_entry_runs_only_in_its_phase(tmp_path):
    def entry(name, value, following):
        made = Entry(name)
        made.copy(made.tensor("x", size=1))
        made.symbol("phase", {"kind": "phase", "value": value, "next": following})
        return made

    path = packages.write(tmp_path / "model.ingot", entry("start", 0, 1), entry("step", 1, 1))
    model, x = ingot.load(path, "cpu"), np.ones(1, np.float32)
    with pytest.raises(ingot.InputError, match="expected"):
        model.start(np.ones(2, np.float32))
    with pytest.raises(ingot.InputError, match="cannot run this entry after the calls that came before"):
        model.step(x)
    assert [model.start(x), model.step(x), model.step(x), model.new_state().start(x)] == [1] * 4
    assert "variant 0: phase 0, then 1" in command("inspect", path).stdout
