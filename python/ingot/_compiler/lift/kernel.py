"""A kernel's IR as one straight list of ops that can be evaluated, and the arguments of one call of it."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence

import torch

from ingot._compiler._ir import Index
from ingot._compiler.lift import arithmetic
from ingot._compiler.lift.terms import Address, Float, Holds, Integer, Term, Unliftable, fits, within
from ingot._compiler.lower.sizes import Sizes
from ingot._compiler.lower.tensor import Shape, Tensor, count_of
from ingot._compiler.tile import ir
from ingot._compiler.triton.call import Descriptor, KernelCall, Pointer, Scalar, specialize
from ingot._compiler.triton.compiler import Foreign, ir_fact
from ingot._compiler.triton.targets import Target

# A longer kernel is an unrolled loop, or the like.
_MOST_OPS = 300
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_MOVES = ("splat", "broadcast", "expand_dims", "reshape", "trans", "split", "join")
_OTHERS = ("get_program_id", "get_num_programs", "make_range", "addptr", "load", "store", "reduce", "return")
_OPS = arithmetic.OPS | {"arith.constant", *(f"tt.{name}" for name in (*_MOVES, *_OTHERS))}
_JUMPS = re.compile(r"cmpf|fptosi|bitcast|floor|ceil|rint|(_nv|ocml)_trunc|math\.trunc")
_APPROXIMATE = re.compile(r"arith\.divf|math\.(?!abs|fma|floor|ceil|trunc)")
# By how an op's name starts.
_DESCRIPTIONS = {
    ("scf.for", "scf.while"): "a loop",
    ("scf.if", "cf."): "a branch",
    ("tt.atomic",): "an atomic",
    ("tt.dot",): "a dot",
    ("tt.scan",): "a scan",
    ("tt.assert",): "an assertion",
    ("tt.elementwise_inline_asm",): "inline assembly",
}


def _refuse_unless_plain(op: ir.Op) -> None:
    if op.name not in _OPS:
        what = next((text for starts, text in _DESCRIPTIONS.items() if op.name.startswith(starts)), op.name)
        raise Unliftable(f"it has {what}", op.location)
    if op.attributes.get("isVolatile") == "true" or op.attributes.get("pure") == "false":
        raise Unliftable("it has a volatile load, or a call with effects", op.location)


def _refuse_loose_decisions(ops: Sequence[ir.Op]) -> None:
    """Triton leaves some floats' last bits to its compiler, and a comparison or an integer would magnify those."""
    loose: set[ir.Value] = set()
    products: set[ir.Value] = set()
    for op in ops:
        inherits, fuses = (not group.isdisjoint(op.operands) for group in (loose, products))
        name = op.string("symbol") if "symbol" in op.attributes else op.name
        if inherits and _JUMPS.search(name):
            raise Unliftable("a comparison or an integer depends on how a GPU rounds", op.location)
        sums = op.name == "tt.reduce" and any(inner.name in ("arith.addf", "arith.mulf") for inner in op.walk())
        if inherits or sums or _APPROXIMATE.match(name) or (fuses and name in ("arith.addf", "arith.subf")):
            loose.update(op.results)
        if name == "arith.mulf" or (fuses and name.removeprefix("tt.") in (*_MOVES, "arith.negf", "arith.extf")):
            products.update(op.results)


class Kernel:
    def __init__(self, module: ir.Module) -> None:
        self.parameters, self.ops = module.parameters, module.entry.regions[0][0].ops
        for op in self.ops:
            _refuse_unless_plain(op)
        _refuse_loose_decisions(self.ops)
        if len(self.ops) > _MOST_OPS:
            raise Unliftable(f"it has more than {_MOST_OPS} operations")
        self.makers = {value: op for op in self.ops for value in op.results}
        self.reduces = any(op.name == "tt.reduce" for op in self.ops)


_parsed = functools.lru_cache(maxsize=256)(ir.parse)
_straight = functools.lru_cache(maxsize=256)(Kernel)


def module_of(call: KernelCall, target: Target) -> ir.Module:
    return _parsed(ir_fact("text", specialize(call), target, ir.generic_text))


def plain_combiner(op: ir.Op) -> str | None:
    """For a `tt.reduce` by one of the usual ops, in 32 bits or more."""
    block, *others = op.regions[0]
    first, last = block.ops[0], block.ops[-1]
    plain = len(block.ops) == 2 and set(first.operands) == set(block.arguments) and last.operands == first.results
    wide = [value.element[1:] in ("32", "64") for value in op.results] == [True]
    return arithmetic.COMBINERS.get(first.name) if plain and wide and not others else None


def kernel_of(call: KernelCall, target: Target) -> Kernel:
    if isinstance(call.kernel, Foreign) or call.kernel.is_gluon():
        raise Unliftable("it is not written in Triton's own language")
    if any(isinstance(leaf, Descriptor) for _, leaf in call.leaves()):
        raise Unliftable("it takes a tensor descriptor")
    if asked := [name for name in ("launch_pdl", "launch_cooperative_grid") if call.options.get(name)]:
        raise Unliftable(f"it is launched with {asked[0]}")
    return _straight(module_of(call, target))


@dataclasses.dataclass
class Bound:
    """A kernel with its arguments. `held` has each storage's value before the launch."""

    kernel: Kernel
    grid: Shape
    arguments: dict[ir.Value, Term]
    held: Sequence[Tensor]

    def count(self, storage: int) -> Index:
        return count_of(self.held[storage].shape)


def _scalar(leaf: Scalar, dtype: torch.dtype, sizes: Sizes) -> Term:
    if dtype.is_floating_point:
        if dtype.itemsize < 4:
            raise Unliftable("it takes a float of 16 bits")
        return Float(leaf.value, dtype)
    if isinstance(leaf.value, float):
        raise Unliftable("it is given a float for an integer")
    index = sizes.index(leaf.value)
    if not (within(index, Index(2)) if dtype == torch.bool else fits(index, dtype)):
        raise Unliftable("an integer argument may not fit its type; give each size a maximum")
    return Holds((index - 1,)) if dtype == torch.bool else Integer(index, dtype)


def _address(leaf: Pointer, held: Tensor, sizes: Sizes) -> Address:
    offset, size = sizes.index(leaf.offset), held.dtype.itemsize
    if offset // size * size != offset:
        raise Unliftable("a pointer may lie between two elements")
    return Address(leaf.base, offset // size)


def bind(kernel: Kernel, call: KernelCall, held: Sequence[Tensor], sizes: Sizes) -> Bound:
    grid = tuple(map(sizes.index, call.grid))
    if not all(within(extent, Index(limit + 1)) for extent, limit in zip(grid, _GRID_LIMITS, strict=True)):
        raise Unliftable("its grid may be beyond a GPU's limits; give each size a maximum")
    arguments: dict[ir.Value, Term] = {}
    for parameter, leaf in zip(kernel.parameters, specialize(call).arguments, strict=True):
        if isinstance(leaf, Pointer):
            refuse_other_width(parameter, held[leaf.base])
            arguments[parameter] = _address(leaf, held[leaf.base], sizes)
        elif isinstance(leaf, Scalar):
            arguments[parameter] = _scalar(leaf, arithmetic.dtype_of(parameter, ""), sizes)
    return Bound(kernel, grid, arguments, held)


def refuse_other_width(pointer: ir.Value, held: Tensor, line: str = "") -> None:
    """So an address always counts the elements of its storage."""
    pointee = ir.Value(pointer.element.removeprefix("!tt.ptr<").removesuffix(">"))
    if arithmetic.dtype_of(pointee, line).itemsize != held.dtype.itemsize:
        raise Unliftable("it takes memory as elements of another width", line)
