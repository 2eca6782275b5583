"""The op of a bare Triton launch, as the backend and `ingot.joint` each make it."""

import pytest
import torch
import triton
import triton.language as tl
from test_backend import ours, seen  # noqa: F401
from training import With
from triton.tools.tensor_descriptor import TensorDescriptor

import ingot.joint
from ingot._compiler.triton.anywhere import launch
from ingot._custom.launch_op import TRITON_LAUNCH, BareLaunch, op_arguments


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 4})], key=["n"])
@triton.jit
def _scale_if(x, out, n, factor, wanted, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n)
    tl.store(out + at, tl.where(wanted, values * factor, values), at < n)


@triton.jit
def _double_tiles(source, out):
    row = tl.program_id(0) * 8
    out.store([row, 0], source.load([row, 0]) * 2)


def test_flags_and_grids_vary_with_the_sizes(device, seen):  # noqa: F811
    def step(x):
        n, out = x.shape[0], torch.empty_like(x)
        _scale_if[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n, 1.5, n > 20)
        return out

    fast = ours(step, dynamic=True)
    for n in (37, 9):
        x = torch.randn(n, device=device)
        torch.testing.assert_close(fast(x), x * 1.5 if n > 20 else x)
    assert seen.left == set()


@pytest.mark.parametrize("block", [4, 16])
def test_the_grid_is_that_of_the_config_that_is_chosen(device, block):
    def only(configs, *args, **kwargs):
        return [config for config in configs if config.kwargs["BLOCK"] == block]

    kernel = triton.autotune(_scale_if.configs, key=[], prune_configs_by={"early_config_prune": only})(_scale_if.fn)
    x, out = torch.randn(40, device=device), torch.zeros(40, device=device)
    grids = [({"BLOCK": 16}, (1,)), ({"BLOCK": 4}, (3,))]
    made = BareLaunch(kernel, (x, out, 40, 2.0, True), {}, grids)
    TRITON_LAUNCH(*op_arguments(made, lambda tensor: "writes" if tensor is out else "reads"))
    torch.testing.assert_close(out, 2 * x * (torch.arange(40, device=device) < (12 if block == 4 else 16)))


@pytest.mark.parametrize("way", ["backend", "joint", "joint in plans"])
def test_descriptors_follow_each_calls_tensors(device, way, monkeypatch):
    # Dynamo knows a descriptor only where a GPU has TMA.
    monkeypatch.setattr("torch.utils._triton.has_triton_tensor_descriptor_host_tma", lambda: True)

    def step(x):
        y, out = x + 1, torch.empty_like(x)
        launch(
            _double_tiles, (3,), TensorDescriptor.from_tensor(y, [8, 16]), TensorDescriptor.from_tensor(out, [8, 16])
        )
        return out

    first, second = torch.randn(2, 24, 16, device=device)
    if way == "backend":
        fast = ours(step)
    else:
        model = With(lambda m, x: step(x)).to(device)
        fast = ingot.joint.compile(model, (first,), passes=["ingot"] if way == "joint in plans" else [])
    for x in (first, second.clone()):
        torch.testing.assert_close(fast(x), (x + 1) * 2)
