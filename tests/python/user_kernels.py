"""Plain Triton kernels and their launchers, as users write them."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x, out, factor, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * factor, mask=at < n)


def scale(x, factor=2.0, out=None):
    out = torch.empty_like(x) if out is None else out
    scale_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](
        x, out, factor, x.numel(), BLOCK=64, num_warps=2
    )
    return out


@triton.jit
def copy_2d_kernel(x, out, x_row, x_column, out_row, out_column, columns, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * x_row + at * x_column, mask=at < columns)
        tl.store(out + row * out_row + at * out_column, values + 1, mask=at < columns)


def add_one_2d(x, out=None):
    out = x.new_empty(x.shape) if out is None else out
    copy_2d_kernel[(x.shape[0],)](x, out, *x.stride(), *out.stride(), x.shape[1], BLOCK=32)
    return out


@triton.jit
def row_sum_kernel(x, out, columns, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + tl.program_id(0) * columns + at, mask=at < columns, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(total))


@triton.jit
def softmax_kernel(x, out, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * columns + at, mask=at < columns, other=float("-inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * columns + at, weights / tl.sum(weights), mask=at < columns)


def softmax(x, block=None, **options):
    out = torch.empty_like(x)
    block = triton.next_power_of_2(x.shape[1]) if block is None else block
    softmax_kernel[(x.shape[0],)](x, out, x.shape[1], BLOCK=block, **options)
    return out
