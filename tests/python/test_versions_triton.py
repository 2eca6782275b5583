"""Ingot calls a kernel as the installed Triton's own launcher would. Only a GPU would show a slip otherwise."""

import re
import types
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as launcher
from triton.compiler.compiler import make_backend
from triton.experimental.gluon.nvidia import hopper
from triton.runtime.jit import create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

import ingot
from ingot._compiler.triton import abi, compiler, targets
from ingot._compiler.triton.binding import bind
from ingot._compiler.triton.call import Pointer, Scalar, specialize
from ingot._compiler.triton.compiler import Scratch, TensorMap, compile_kernel

can_round = pytest.mark.skipif(
    not hasattr(TensorDescriptor, "round_f32_to_tf32"), reason="this Triton's descriptors do not round"
)


def request_for(kernel, *args, **options):
    def aligned(leaf):
        return (leaf.base.data_ptr() if isinstance(leaf, Pointer) else leaf.value) % 16 == 0

    return specialize(bind(kernel, (1,), args, options), aligned)


def build(request, target):
    """Our binary, and Triton's own record of the same compilation."""
    made, compile_ = [], triton.compile
    with mock.patch.object(triton, "compile", lambda *a, **k: made.append(compile_(*a, **k)) or made[0]):
        return compile_kernel(request, targets.find(target)), made[0]


@triton.jit(do_not_specialize=["free"], do_not_specialize_on_alignment=["loose"])
def takes_anything(plain, free, loose, fixed: tl.constexpr):
    pass


X = torch.zeros(16, 16)
NUMBERS = [0, 1, 7, 16, -16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 16, 2**63, True, 1.0, 16.0, None]
TENSORS = [X, X[0, 1:], X.bool(), X.bfloat16(), X.to(torch.float8_e4m3fn), TensorDescriptor.from_tensor(X, [8, 16])]


def test_arguments_are_specialised_as_triton_does():
    backend = make_backend(GPUTarget("cuda", 90, 32))
    binder = create_function_from_signature(takes_anything.signature, takes_anything.params, backend)
    cases = [(value, value, value, 3) for value in NUMBERS + TENSORS] + [((X, 1, (32, None)), 0, 0, "name")]
    for args in cases:
        _, signature, constants, attributes = takes_anything._pack_args(backend, {}, *binder(*args))
        ours = compiler._source(request_for(takes_anything, *args), targets.CPU)
        assert ours.signature == signature, args
        assert ours.constants == constants, args
        assert ours.attrs == {path: marks for path, marks in attributes.items() if marks and path != (3,)}, args


@triton.jit
def scalars(out, flag, a: tl.int8, b: tl.uint16, c, d, e: tl.float16, f: tl.bfloat16, g, h: tl.float64, one, pair):
    tl.store(out, flag + a + b + c + d + e + f + g + h + one + pair[0] + tl.load(pair[1]))


@triton.jit
def makes_descriptor(x, rows):
    block = tl.make_tensor_descriptor(x, [rows, 16], [16, 1], [8, 16])
    block.store([0, 0], block.load([8, 0]))


@triton.jit
def reads_descriptor(source, out):
    tl.store(out + tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16), source.load([0, 0]))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_parameters_match_the_ptx(target):
    binary, kernel = build(request_for(scalars, X, True, 2, 3, 4, 2**40, 0.5, 0.5, 0.5, 0.5, 1, (5, X)), target)
    expected = ["ptr", "u8", "i8", "u16", "i32", "i64", "f16", "bf16", "f32", "f64", "i32", "ptr", "ptr", "ptr"]
    assert binary.fields["params"] == expected
    assert abi.ptx_parameters(kernel.asm["ptx"], "scalars") == [8, 1, 1, 2, 4, 8, 2, 2, 4, 8, 4, 8, 8, 8]
    for wrong in (expected[:-1], [*expected, "ptr"], [*expected[:4], "i64", *expected[5:]]):
        with pytest.raises(ingot.ExportError, match="compiled kernel scalars to take parameters of"):
            abi.check(kernel.metadata, kernel.asm["ptx"], wrong)
    with pytest.raises(ingot.ExportError, match="instrumented"):
        abi.check(kernel.metadata._replace(profile_scratch_size=64), kernel.asm["ptx"], expected)


def test_scratch_is_the_last_parameter_but_one_and_the_launch_has_tritons_shape():
    request = request_for(makes_descriptor, X, 16, num_warps=8, launch_pdl=True)
    binary, kernel = build(request, "sm_90")
    assert binary.arguments(request)[2:] == [Scratch(128), None]
    assert set(re.findall(r"ld\.param\S*\s+%\w+, \[makes_descriptor_param_(\d+)", kernel.asm["ptx"])) == {"0", "1", "2"}
    assert kernel.metadata.global_scratch_align <= 128
    warps, programs, shared = kernel.packed_metadata
    fields = binary.fields
    assert (fields["threads"], fields["cluster"], fields["shared"], fields["pdl"]) == (32 * warps, programs, shared, 1)
    assert f".reqntid {fields['threads']}" in kernel.asm["ptx"]


def tritons_arguments(descriptor, metadata):
    """What Triton's launcher passes, with the arguments of its call that encodes a tensor map in place of the map."""
    utils = types.SimpleNamespace(fill_tma_descriptor=lambda *a: a, fill_tma_descriptor_tiled=lambda *a: a)
    unused = [None] * (launcher.make_tensordesc_arg.__code__.co_argcount - 2)
    with mock.patch.object(triton.runtime.driver, "_active", types.SimpleNamespace(utils=utils)):
        return launcher.make_tensordesc_arg(descriptor, metadata, *unused)


def as_triton_has_it(argument):
    if not isinstance(argument, TensorMap):
        return argument.value if isinstance(argument, Scalar) else argument.base
    given, layout = argument.descriptor, argument.layout
    encoding = [layout[name] for name in ("swizzle", "item", "type", "box")]
    return given.pointer.base.data_ptr(), *encoding, given.sizes, given.strides, given.nan_fill


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [(torch.bfloat16, {"padding": "nan"}), pytest.param(torch.float32, {"round_f32_to_tf32": True}, marks=can_round)],
)
def test_descriptors_are_passed_as_triton_does(target, dtype, settings):
    descriptor = TensorDescriptor.from_tensor(torch.zeros(20, 48, dtype=dtype)[:, :32], [8, 16], **settings)
    request = request_for(reads_descriptor, descriptor, X)
    binary, kernel = build(request, target)
    (metadata,) = kernel.metadata.tensordesc_meta or [None]
    assert (metadata is None) == (target == "sm_80")
    assert list(map(as_triton_has_it, binary.arguments(request)[:-3])) == tritons_arguments(descriptor, metadata)


@can_round
def test_a_descriptor_rounds_to_tf32(tmp_path, device):
    def model(x):
        out = torch.empty_like(x)
        reads_descriptor[(1,)](TensorDescriptor.from_tensor(x, [8, 16], round_f32_to_tf32=True), out)
        return out

    x = torch.randn(8, 16, device=device)
    rounded = ((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)
    agree(compiled(model, (x,), tmp_path, device)(x), rounded, 0)


@pytest.mark.skipif(not hasattr(hopper, "TensorDescriptorIm2Col"), reason="this Triton has only tiled descriptors")
def test_other_kinds_of_descriptor_are_refused():
    layout = hopper.NVMMASharedLayout(0, 32, rank=2)
    corners = {"pixel_box_lower_corner": [0], "pixel_box_upper_corner": [0]}
    descriptor = hopper.TensorDescriptorIm2Col.from_tensor(X[None], [16, 16], layout, **corners)
    with pytest.raises(TypeError, match="not one of mode im2col"):
        request_for(reads_descriptor, descriptor, X)
