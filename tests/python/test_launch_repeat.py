"""Repeated launches against Triton's own, as a stand-in for its driver sees them. No kernel runs."""

import collections
import itertools
import types

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from ingot._compiler.triton import repeat
from ingot.nn.kernels.sums import add_rows

# What `get_device` gives for the host's tensors.
DEVICE = -1


@pytest.fixture
def launches(monkeypatch):
    """Each launch's arguments, with tensors as addresses, and whether Triton's own path made it."""
    made, handles = [], itertools.count()

    def launcher(source, metadata):
        def run(*args):
            values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in args]
            made.append(((*values[:6], *values[9:]), isinstance(args[9], torch.Tensor)))

        return run

    stand_in = types.SimpleNamespace(
        get_current_device=lambda: DEVICE,
        get_current_stream=lambda device: 1000 + len(made) // 2,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=types.SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
            load_binary=lambda name, code, *rest: (1, next(handles), 32, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    monkeypatch.setattr(driver, "_active", stand_in)
    monkeypatch.setattr(add_rows, "device_caches", collections.defaultdict(add_rows.create_binder))
    monkeypatch.setattr(repeat, "_seen", {})
    return made


def test_a_repeated_launch_is_the_one_that_triton_makes(launches):
    def floats(start=0, dtype=torch.float32):
        return torch.zeros(128, dtype=dtype)[start:]

    options = {"BLOCK": 32, "ROWS": 2}
    cases = [
        ((floats(), floats(), 2, 32), options),
        ((floats(1), floats(), 2, 32), options),
        ((floats(), floats(0, torch.half), 2, 32), options),
        ((floats(), floats(), 2, 1), options),
        ((floats(), floats(), 2), options | {"width": 32, "num_warps": 2}),
    ]
    for first in (True, False):
        for args, kwargs in cases:
            repeat.launch(add_rows, (3, 1 + first), args, kwargs, DEVICE)
            add_rows[3, 1 + first](*args, **kwargs)
            (ours, bound), (tritons, _) = launches[-2:]
            assert (ours, bound) == (tritons, first)
    assert len({values[4] for values, _ in launches}) == len(cases)


def test_a_profilers_hook_sees_every_launch(launches, monkeypatch):
    arguments = add_rows, (1,), (torch.zeros(64), torch.zeros(32), 2, 32), {"BLOCK": 32, "ROWS": 2}, DEVICE
    repeat.launch(*arguments)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    repeat.launch(*arguments)
    assert [bound for _, bound in launches] == [True, True]
