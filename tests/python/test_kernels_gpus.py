"""The largest default tiles compile for a GPU, within the shared memory of the smallest card. No GPU is needed."""

import dataclasses
import os

import pytest
import torch
import torch.nn.functional as F
from decomposing import Decomposing
from exporting import plan_of

import ingot
from ingot._compiler.triton import targets
from ingot._compiler.triton.call import Pointer, specialize
from ingot._compiler.triton.compiler import compile_kernel
from ingot._compiler.triton.intercept import Launcher, intercept

FULL = os.environ.get("INGOT_TEST_SIZE") == "full"
# Hopper's matmuls keep the most in shared memory.
TARGET = dataclasses.replace(targets.find("sm_90"), shared_memory=targets.find("sm_86").shared_memory)


class Compiler(Launcher):
    def __init__(self, target):
        self.target = target
        self.binaries = []

    def choose(self, tuner, key, configs, calls):
        return configs[0]

    def launch(self, call):
        request = specialize(call, lambda leaf: isinstance(leaf, Pointer) or leaf.value % 16 == 0)
        self.binaries.append(compile_kernel(request, self.target))


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


CASES = {
    "grouped matmul": lambda: torch._grouped_mm(zeros(256, 256), zeros(4, 256, 256).mT, zeros(4, dtype=torch.int32)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", [TARGET, *([targets.find("gfx942")] if FULL else [])], ids=lambda t: t.name)
def test_tiles_fit_shared_memory(name, target):
    compiler = Compiler(target)
    with intercept(compiler), Decomposing():
        CASES[name]()
    (binary,) = compiler.binaries
    assert 0 < binary.fields["shared"] <= target.shared_memory


def test_templates_fit_shared_memory(tmp_path):
    def model(wide, narrow, mask, x, w):
        causal = F.scaled_dot_product_attention(*wide, is_causal=True)
        return causal, F.scaled_dot_product_attention(*narrow, mask), F.conv2d(x, w, padding=1)

    heads = zeros(3, 1, 2, 1024, 128), zeros(3, 1, 2, 1024, 64), zeros(1024, 1024, dtype=torch.float32)
    example = (*heads, zeros(16, 64, 56, 56), zeros(64, 64, 3, 3))
    ingot.export(model, example, path := tmp_path / "m.ingot", targets=["sm_90"], tune=False, validate=False)
    shared = [k["shared"] for k in plan_of(path, "sm_90")["kernels"] if k["name"].startswith(("attention", "conv"))]
    assert len(shared) >= 3 and 0 < min(shared) <= max(shared) <= TARGET.shared_memory
