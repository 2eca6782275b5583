"""A failed check in one of Ingot's kernels leaves the GPU usable for a caller that waits."""

import re

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from exporting import agree, compiled, plan_of
from paging import Table

import ingot
from ingot import ops
from ingot._compiler.kernels import embedding_bag, segments
from ingot._compiler.templates import prelude
from ingot._compiler.triton import written
from ingot.ops import _attention, _draws

TABLE = torch.arange(40.0).view(10, 4)


def lookups(row, column, target, bag, starts, table):
    written = table.index_put((target,), table[0], accumulate=True)
    bags = F.embedding_bag(bag, table, starts)
    return F.embedding(row, table).softmax(-1), table.gather(1, column[None]), written, bags


GOOD = [[1, 3], [0, 2], [5, 5], [9, 1], [0, 1]]
BAD = [(position, index) for position in range(5) for index in (10, -11, 2**40)]


def spoiled(position, index):
    return [[0, index] if at == position else values for at, values in enumerate(GOOD)]


def tensors(indices, device="cpu"):
    return (*(torch.tensor(values, device=device) for values in indices), TABLE.to(device))


@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
def test_a_plan_lists_the_checks_that_its_kernels_report(tmp_path, name):
    def model(ids, starts):
        return F.embedding(ids, TABLE), F.embedding_bag(ids, TABLE, starts)

    ingot.export(model, tuple(map(torch.tensor, GOOD[3:])), tmp_path / "m.ingot", targets=[name], tune=False)
    kernels = plan_of(tmp_path / "m.ingot", name)["kernels"]
    checks = {check["text"]: check["valued"] for kernel in kernels for check in kernel.get("checks", ())}
    assert checks.pop("embedding_bag: offsets are out of order or range") is False
    assert checks.pop("embedding_bag: an index is out of range") is False
    assert any(valued and re.match(r"test_checks.py:\d+: embedding: an index", t) for t, valued in checks.items())


class Foreign:
    """An array of no known library. A call with such arrays waits for its results."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def test_a_caller_that_waits_goes_on_after_each_failure(tmp_path, device):
    good = tensors(GOOD, device)
    package = compiled(lookups, good, tmp_path, device)
    for position, index in BAD:
        with pytest.raises(ingot.DeviceError, match=rf": got {index}$" if position < 3 else "out of") as caught:
            package(*map(Foreign, tensors(spoiled(position, index), device)))
        assert "context is lost" not in str(caught.value)
        agree(tuple(map(torch.from_dlpack, package(*map(Foreign, good)))), lookups(*good))


@tl.core.builtin
def _always(*arguments, _semantic=None):
    return tl.constexpr(True)


@pytest.fixture
def going_on(monkeypatch):
    """Kernels pass their checks as they do after reporting one. The CPU device still fails any stray access."""
    monkeypatch.setattr(prelude, "reported", _always)
    for module in (embedding_bag, segments, _attention, _draws):
        monkeypatch.setattr(module, "ensure", _always)
    written.kernel_from.cache_clear()
    yield
    written.kernel_from.cache_clear()


def test_generated_kernels_stay_inside_their_tensors_after_a_failure(tmp_path, going_on):
    package = compiled(lookups, tensors(GOOD), tmp_path, "cpu")
    expected = lookups(*tensors(GOOD))
    for position, index in BAD:
        got = package(*tensors(spoiled(position, index)))
        others = [at for at in range(4) if at != min(position, 3)]
        agree([got[at] for at in others], [expected[at] for at in others])


@pytest.mark.parametrize("wrong", [-(2**30), -3, 9, 2**30])
def test_paged_kernels_stay_inside_their_tensors_after_a_failure(going_on, wrong):
    table = Table([700, 12, 400], 16, 80, "cpu")
    cache, q = tuple(torch.randn(2, table.pages, 16, 1, 16)), torch.randn(3, 2, 16)
    decode = ops.BatchDecodeWithPagedKVCacheWrapper(torch.empty(0))
    decode.plan(*table.tensors, 2, 1, 16, 16, q_data_type="float32")
    expected = decode.run(q, cache)
    for tensor in table.tensors:
        for at in (0, 1, -1):
            tensor[at] += wrong
            assert decode.run(q, cache).shape == expected.shape
            tensor[at] -= wrong
    assert torch.equal(decode.run(q, cache), expected)
    drawn = ops.sampling_from_probs(torch.eye(4), indices=torch.tensor([2, wrong], dtype=torch.int32))
    assert drawn[0] == 2


def test_a_failure_ends_a_loop_that_would_go_on(tmp_path, device):
    def chase(table, start):
        return torch.while_loop(lambda at: at[0] != 3, lambda at: (table.index_select(0, at),), (start,))[0]

    table, start = torch.tensor([1, 2, 3, 0], device=device), torch.tensor([0], device=device)
    model = compiled(chase, (table, start), tmp_path, device)
    with pytest.raises(ingot.Error, match="out of range"):
        model(Foreign(table.new_tensor([1, 9, 3, 0])), Foreign(start))
    assert model(table, start).tolist() == [3]
