"""A repeated export takes its lowering from disk, and never one that was made for something else."""

import functools
import gc
import uuid

import pytest
import torch
import triton
from exporting import agree, compiled, dim, plan_of, target
from user_kernels import scale

import ingot
from ingot._compiler.inductor import cache
from ingot._compiler.pipeline import lowering
from ingot._torch import fingerprint


@pytest.fixture
def lowered(monkeypatch):
    """Gains an element for each lowering that is really done."""
    calls, lower = [], lowering._lower
    monkeypatch.setattr(cache, "_FILE", f"{uuid.uuid4()}.pickle")
    monkeypatch.setattr(lowering, "_lower", lambda *args: calls.append(args) or lower(*args))
    return calls


class Model(torch.nn.Linear):
    def __init__(self, factor=3.0, shift=1.0):
        super().__init__(8, 8)
        self.factor, self.shift = factor, shift

    def forward(self, x, count):
        y = scale(x @ self.weight.exp(), self.factor) + self.shift
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        return y.softmax(0), x.new_ones(count.item()).cumsum(0), torch.rand_like(x)

    def expected(self, x, count):
        y = x @ self.weight.exp() * self.factor + self.shift
        return (y.sin() if y.sum() > 0 else y.cos()).softmax(0), torch.arange(1.0, count + 1, device=x.device)


def check(model, folder, device):
    example = torch.randn(5, 8, device=device), torch.tensor(3, device=device)
    package = compiled(model.to(device), example, folder, device, ({0: dim(low=2, high=64)}, None), validate=False)
    x = torch.randn(33, 8, device=device)
    agree(package(x, torch.tensor(7, device=device))[:2], model.expected(x, 7), 2e-3)
    return plan_of(folder / "model.ingot", target(device))


def test_the_same_model_gives_the_same_plan_with_its_own_weights(tmp_path, device, lowered):
    first = check(Model(), tmp_path, device)
    count = len(lowered)
    assert first["prepare"] and count
    assert check(Model(), tmp_path, device) == first
    assert len(lowered) == count
    for changed in (Model(shift=2.0), Model(factor=0.5)):
        check(changed, tmp_path, device)
        assert len(lowered) > count
        count = len(lowered)


def test_settings_are_part_of_the_key_and_a_damaged_entry_is_replaced(tmp_path, lowered, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x = torch.randn(4)

    def lowerings(**options):
        agree(compiled(torch.tanh, (x,), tmp_path, "cpu", **options)(x), x.tanh())
        return len(lowered)

    assert [lowerings(), lowerings()] == [1, 1]
    (entry,) = tmp_path.glob(f"*/{cache._FILE}")
    entry.write_bytes(entry.read_bytes()[:100])
    assert [lowerings(), lowerings(), lowerings(optimize=False)] == [2, 2, 3]
    with torch._inductor.config.patch(force_disable_caches=True):
        assert [lowerings(), lowerings()] == [4, 5]


def test_tritons_key_comes_from_disk_until_one_of_its_files_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(triton, "__file__", str(tmp_path / "__init__.py"))
    (library := tmp_path / "_C" / "libtriton.so").parent.mkdir()
    hashed = []
    monkeypatch.setattr(fingerprint, "_hash_compiler", lambda: hashed.append(library.read_text()) or hashed[-1])

    def key_in_a_new_process():
        monkeypatch.setattr(fingerprint, "_from_disk", functools.cache(fingerprint._from_disk.__wrapped__))
        with fingerprint.remembered():
            return triton.runtime.cache.triton_key()

    for build in ("first", "second"):
        library.write_text(build)
        assert [key_in_a_new_process(), key_in_a_new_process()] == [build, build]
    assert hashed == ["first", "second"]


def test_export_leaves_the_garbage_collector_as_it_was(tmp_path):
    before = gc.get_threshold()
    with pytest.raises(ingot.ExportError, match="NumPy"):
        ingot.export(lambda x: x.numpy(), (torch.ones(2),), tmp_path / "model.ingot", targets=["cpu"])
    assert gc.get_threshold() == before
