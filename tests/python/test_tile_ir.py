"""Reading Triton's IR, and finding what a kernel reads and writes."""

import re
from pathlib import Path

import pytest
import triton
import triton.language as tl
from triton._C.libtriton import ir as bindings
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.language.extra.cuda import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from ingot import _core
from ingot._compiler import tile
from ingot._compiler.tile import ir
from ingot._compiler.tile.access import pointer_access
from ingot._compiler.tile.builder import Builder
from ingot._compiler.tile.format import Instruction, Type, encode


def module_of(kernel, arch=80, **types):
    target = GPUTarget("cuda", arch, 32)
    backend = make_backend(target)
    options, context = backend.parse_options({}), bindings.context()
    bindings.load_dialects(context)
    backend.load_dialects(context)
    signature = {name: types.get(name, "i32" if name == "n" else "*fp32") for name in kernel.arg_names}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
    module.context = context
    return module if kernel.is_gluon() else backend.make_ttir(module, {}, options, arch)


@triton.jit
def plain(source, target, both, unused, n):
    at = tl.arange(3, 11)
    tl.store(target + at, tl.sum(tl.load(source + at, at < n), 0) + tl.load(both))
    tl.store(both, 1.0)


def test_an_attribute_of_no_dialect_gives_the_generic_form():
    module = module_of(plain)
    before = module.str()
    assert '"tt.make_range"() <{end = 11 : i32, start = 3 : i32}>' in ir.generic_text(module)
    assert module.str() == before and module.verify()


def test_ops_have_operands_attributes_and_the_authors_line():
    parsed = ir.parse(module_of(plain))
    ops = {op.name: op for op in parsed.entry.walk()}
    assert parsed.name == "plain" and [value.element for value in parsed.parameters] == ["!tt.ptr<f32>"] * 4 + ["i32"]
    assert ops["tt.make_range"].integer("start") == 3 and ops["tt.make_range"].results[0].shape == (8,)
    assert ops["tt.store"].operands[0] is parsed.parameters[2]
    assert ops["tt.reduce"].location == f"test_tile_ir.py:{plain.fn.__code__.co_firstlineno + 3}"


@triton.jit(noinline=True)
def bump(pointer):
    tl.store(pointer, 1.0)
    return pointer + 1


@triton.jit
def flowing(first, second, called, chosen, passed_over, indices, counter, n):
    a, b = first, second
    for _ in range(n):
        a, b = b + 1, a
    while tl.load(a) > 0:
        a += 1
    if tl.load(a) == 7:
        return
    tl.load(bump(called), volatile=True)
    target = chosen if n > 3 else tl.where(n > 1, chosen + 2, passed_over)
    tl.store(target + tl.load(indices).to(tl.int32), 0.0)
    tl.atomic_add(counter, 1.0)


@triton.jit
def cast(moved, untouched):
    tl.store((moved.to(tl.int64) + 16).to(moved.dtype), 1.0)


@triton.jit
def indirect(table, other):
    tl.store(tl.load(table).to(other.dtype), 1.0)


@triton.jit
def escaping(table, stored, assembled):
    tl.store(table, stored.to(tl.int64))
    tl.inline_asm_elementwise("st.global.u32 [$1], 0;", "=r,l", [assembled], tl.int32, False, 1)


# Where a descriptor is not a tensor map, it has a parameter for each of its settings.
FLAGS = 2 if hasattr(TensorDescriptor, "round_f32_to_tf32") else 1


@triton.jit
def described(block, made, summed, host, n):
    tile = tl.load(tl.make_block_ptr(block, (n, n), (n, 1), (0, 0), (16, 16), (1, 0))) + host.load([0, 0])
    tl.make_tensor_descriptor(made, [n, n], [n, 1], [16, 16]).store([0, 0], tile)
    tl.make_tensor_descriptor(summed, [n, n], [n, 1], [16, 16]).atomic_add([0, 0], tile)


@gluon.jit
def laid_out(source, target, unused):
    at = gl.arange(0, 128, layout=gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(target + at, gl.load(source + at))


@pytest.mark.parametrize(
    ("kernel", "options", "expected"),
    [
        (plain, {}, ["r", "w", "rw", "", ""]),
        (flowing, {}, ["r", "r", "rw", "w", "w", "r", "rw", ""]),
        (cast, {}, ["w", ""]),
        (indirect, {"table": "*i64"}, ["rw", "w"]),
        (escaping, {"table": "*i64"}, ["w", "rw", "rw"]),
        (described, {"host": "tensordesc<fp32[16,16]>", "arch": 90}, ["r", "w", "rw", "r"] + [""] * 5),
        (described, {"host": "tensordesc<fp32[16,16]>"}, ["r", "w", "rw", "r"] + [""] * (9 + FLAGS)),
        (laid_out, {"arch": 90}, ["r", "w", ""]),
    ],
)
def test_pointer_access(kernel, options, expected):
    assert pointer_access(module_of(kernel, **options)) == expected


def test_all_of_libdevice_translates_and_loads():
    elements = {"int32": "i32", "uint32": "i32", "int64": "i64", "uint64": "i64", "fp32": "f32", "fp64": "f64"}
    source = "".join(Path(libdevice.__file__).read_text().replace("core.dtype", "").split())
    entries = re.findall(r'\(((?:\("\w+"\),?)+)\):\("(\w+)",\("(\w+)"\)', source)
    assert {symbol for _, symbol, _ in entries} == set(re.findall(r"__nv_\w+", source))
    b, root = Builder(), Instruction("block")
    with b.inside(root):
        for operands, symbol, result in entries:
            values = [b.bits(0, Type(elements[name], (4,))) for name in re.findall(r'"(\w+)"', operands)]
            assert tile.libdevice.call(b, symbol, values, elements[result]).type == Type(elements[result], (4,))
        b.jump(root, [])
    assert _core.TileProgram(encode("all", root)).name == "all"
