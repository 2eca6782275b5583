import json

import pytest
import torch

import ingot
from ingot import _core

PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry scale(.param .b64 out, .param .b32 count, .param .f32 factor) {
  .reg .b64 at; .reg .b32 i, n; .reg .f32 x, y;
  mov.u32 i, %ctaid.x; ld.param.u64 at, [out]; mad.wide.u32 at, i, 4, at;
  ld.param.u32 n, [count]; add.s32 n, n, i; cvt.rn.f32.s32 x, n;
  ld.param.f32 y, [factor]; mul.f32 x, x, y; st.global.f32 [at], x; ret;
}
"""
KERNEL = json.dumps({"name": "scale", "binary": "0", "params": ["ptr", "i32", "f32"], "threads": 1})


def test_a_missing_gpu_is_named():
    index = len(_core.devices())
    with pytest.raises(ingot.DeviceError, match=f"cuda:{index}"):
        _core.GpuKernel(index, KERNEL, PTX)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_one_kernel_runs_on_the_callers_stream():
    assert _core.devices()[0]["sm_count"] == torch.cuda.get_device_properties(0).multi_processor_count
    kernel = _core.GpuKernel(0, KERNEL, PTX)
    out = torch.zeros(5, device="cuda")
    stream = torch.cuda.current_stream().cuda_stream
    with pytest.raises(ingot.InputError, match="i32"):
        kernel.launch((5, 1, 1), [out.data_ptr(), 2**31, 0.3], stream)
    kernel.launch((5, 1, 1), [out.data_ptr(), -2, 0.3], stream)
    assert torch.equal(out.cpu(), torch.arange(-2.0, 3.0) * 0.3)
