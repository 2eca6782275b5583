"""The forms' largest tiles compile for a GPU, within the shared memory of the smallest card. No GPU is needed."""

import dataclasses
import os

import pytest
import torch
import torch.nn.functional as F
from forms import UseForms

from ingot._compiler.kernels.attention import scaled_dot_product_attention as attend
from ingot._compiler.triton import targets
from ingot._compiler.triton.call import Pointer, specialize
from ingot._compiler.triton.compiler import compile_kernel
from ingot._compiler.triton.intercept import Launcher, intercept

FULL = os.environ.get("INGOT_TEST_SIZE") == "full"
# Hopper's products keep the most in shared memory.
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


def scaled_mm():
    x = zeros(256, 256, dtype=torch.float8_e4m3fn)
    return torch._scaled_mm(x, x.t(), torch.ones(256, 1), torch.ones(1, 256), out_dtype=torch.bfloat16)


CASES = {
    "causal attention": lambda: attend(*zeros(3, 1, 2, 1024, 128), is_causal=True),
    "masked attention": lambda: attend(*zeros(3, 1, 2, 1024, 64), zeros(1024, 1024, dtype=torch.float32)),
    "convolution": lambda: F.conv2d(zeros(16, 64, 56, 56), zeros(64, 64, 3, 3), padding=1),
    "scaled product": scaled_mm,
    "grouped product": lambda: torch._grouped_mm(zeros(256, 256), zeros(4, 256, 256).mT, zeros(4, dtype=torch.int32)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", [TARGET, *([targets.find("gfx942")] if FULL else [])], ids=lambda t: t.name)
def test_tiles_fit_shared_memory(name, target):
    compiler = Compiler(target)
    with intercept(compiler), UseForms():
        CASES[name]()
    (binary,) = compiler.binaries
    assert 0 < binary.fields["shared"] <= target.shared_memory
