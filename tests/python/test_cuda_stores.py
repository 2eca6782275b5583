"""A CUDA kernel's writes are found from its code, whatever it declares."""

import pytest
import torch
from exporting import agree

import ingot

SOURCE = """
#define I threadIdx.x
__device__ __noinline__ void copy(const float* from, float* to) { to[I] = from[I]; }
__device__ __noinline__ float* later(const float* p) { return (float*)p + I; }
__global__ void kernel(const float* a, const float* b, const long long* at, float* out) { %s }
"""
BODIES = {
    "out[at[I]] = a[I] + b[I];": [3],
    "out[(size_t)a % 16 + I] = a < b;": [3],
    "__shared__ float s[64]; s[I] = a[I]; __syncthreads(); out[I] = s[63 - I];": [3],
    "for (int i = I; i < at[0]; i += 32) ((float4*)out)[i] = ((const float4*)a)[i];": [3],
    "const_cast<float*>(b)[I] = a[I];": [1],
    "if (I < 3) atomicAdd((float*)a, b[I]);": [0],
    "((float*)(I % 2 ? a : b))[I] = 1;": [0, 1],
    "*(float4*)((size_t)b & ~15ull) = float4{};": [1],
    "copy(a, (float*)b);": [1],
    "*later(a) = b[I];": [0],
    "const float* table[] = {a, b, a, b, a}; *(float*)table[at[I]] = 1;": [0, 1],
    'asm volatile("{ .reg .u64 p; add.u64 p, %0, 4; st.f32 [p], %1; }" :: "l"(b), "f"(a[I]));': [1],
}


@pytest.mark.parametrize("body", BODIES)
def test_the_written_pointers_are_found(body):
    assert list(ingot.cuda_kernel(SOURCE % body, "kernel", writes=[])._function.written) == BODIES[body]


def test_a_write_that_was_not_declared_is_not_lost(device):
    source = "__global__ void twice(const float* x, const float* y) { ((float*)y)[threadIdx.x] = 2 * x[threadIdx.x]; }"
    twice = ingot.cuda_kernel(source, "twice", reference=lambda x, y: y.copy_(2 * x))

    def model(x):
        twice[1, 8](x, y := torch.zeros_like(x))
        return y + 1

    agree(torch.compile(model, backend="aot_eager", fullgraph=True)(x := torch.randn(8, device=device)), 2 * x + 1)


def test_a_write_on_only_another_architecture_is_refused(tmp_path):
    source = "__global__ void f(const int* p) {\n#if __CUDA_ARCH__ == 860\n*(int*)p = 1;\n#endif\n}"
    kernel = ingot.cuda_kernel(source, "f")
    if kernel._function.written:
        pytest.skip("the attached GPU is an sm_86")
    with pytest.raises(ingot.ExportError, match="may write its argument 0 on sm_86"):
        ingot.export(lambda x: kernel[1, 1](x), (torch.ones(1).int(),), tmp_path / "m", None, ["sm_86"], tune=False)
