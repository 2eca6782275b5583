"""Counts the floating-point operations of our attention and convolution kernels, for profiles."""

from __future__ import annotations

from ingot._compiler.capture import tape
from ingot._compiler.kernels.convolution import convolve_by_product
from ingot._compiler.kernels.flash import flash_attention
from ingot._compiler.sizes.exprs import Expr, blocks_of, expr_of, largest, quotient
from ingot._compiler.triton.call import KernelCall


def head_groups(call: KernelCall) -> Expr:
    """How many times attention's grid holds the blocks of one sequence."""
    v = call.values()
    return quotient(call.grid[0], blocks_of(v["q_len"] * v["PACK"], v["BLOCK_M"]))


def _attention(call: KernelCall) -> Expr:
    v = call.values()
    pairs = v["q_len"] * v["k_len"]
    if v["CAUSAL"]:
        # The hidden pairs are a triangle, less the parts of it that stick out past the last query and the first key.
        side = largest(v["k_len"] - 1 - v["diagonal"], 0)
        triangles = [side, largest(side - v["q_len"], 0), largest(side - v["k_len"], 0)]
        whole, below, before = (quotient(n * (n + 1), 2) for n in triangles)
        pairs = largest(pairs - (whole - below - before), 0)
    return 2 * pairs * (v["D"] + v["DV"]) * v["PACK"] * head_groups(call)


def _convolution(call: KernelCall) -> Expr:
    v = call.values()
    return 2 * v["points"] * v["GROUPS"] * v["OUTS"] * v["INS"] * v["KD"] * v["KH"] * v["KW"]


def flops(record: tape.Launch) -> Expr | None:
    call = record.paths[0][1] if len(record.paths) == 1 else None
    count = {flash_attention: _attention, convolve_by_product: _convolution}.get(call.kernel) if call else None
    return expr_of(count(call)) if call and count else None
