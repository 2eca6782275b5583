"""Loads, stores and atomics on the CPU device, and their bounds checks."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch.testing import assert_close
from triton.tools.tensor_descriptor import TensorDescriptor

import ingot


@pytest.fixture(autouse=True)
def _on_cpu():
    with ingot.on_cpu():
        yield


@triton.jit(do_not_specialize=range(2, 10))
def copy_kernel(out, x, top, m, left, n, out_row, out_column, x_row, x_column, FORM: tl.constexpr):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 64)[None, :]
    if FORM == "wide":
        rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    inside = (rows >= top) & (rows < m) & (columns >= left) & (columns < n)
    if FORM == "apart":
        tile = tl.load(x + rows * x_row + columns * x_column, inside, 7)
        tl.store(out + rows * out_row + columns * out_column, tile, (rows < m) & (columns < 64 - left))
    else:
        tile = tl.load(x + (rows * x_row + columns * x_column), inside | (rows < 0), 7)
        tl.store(out + (rows * out_row + columns * out_column), tile, (rows < m) & (columns < 64 - left))


def layouts(dtype):
    def values(*shape):
        return torch.randint(100, shape).to(dtype)

    return [values(32, 64), values(64, 32).T, values(32, 200)[:, 5::3][:, :64], values(64, 50).T[3:35]]


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("form", ["apart", "summed", "wide"])
def test_every_layout_and_mask(dtype, form):
    for (top, m, left, n), source, target in itertools.product(
        [(0, 32, 0, 64), (2, 29, 3, 50), (0, 32, 5, 41), (0, 32, 0, 0)], range(4), range(4)
    ):
        x, out = layouts(dtype)[source], layouts(dtype)[target]
        tile, expected = torch.full_like(x, 7), out.clone()
        tile[top:m, left:n] = x[top:m, left:n]
        expected[:m, : 64 - left] = tile[:m, : 64 - left]
        copy_kernel[(1,)](out, x, top, m, left, n, *out.stride(), *x.stride(), form)
        assert_close(out, expected)


@triton.jit
def pick_kernel(out, x, indices, keep):
    at = tl.arange(0, 64)
    tl.store(out + at, tl.load(x + tl.load(indices + at), tl.load(keep + at), at * 2))


@triton.jit
def patches_kernel(out, x, starts, offsets, keep):
    rows, columns = tl.arange(0, 256)[:, None], tl.arange(0, 32)[None, :]
    at = rows * 32 + columns
    place = x + (tl.load(starts + rows) + tl.load(offsets + columns))
    tl.store(out + at, tl.load(place, (rows != 200) & (tl.load(keep + at) != 0), 7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.float64])
def test_every_layout_of_columns_that_rows_share(dtype):
    at = torch.arange(32)
    patterns = at // 21 * 90 + at % 21, at % 3 * 200 + at // 3, 2 * at - 40, -at, at % 5, at % 17, at * at
    for offsets in (*patterns, *(torch.randint(most, (32,)) for most in (16, 18, 60, 130))):
        x, keep = torch.randperm(1000).to(dtype), torch.rand(256, 32) < 0.8
        first, last = -int(offsets.min()), 999 - int(offsets.max())
        starts = torch.randint(first, last + 1, (256,))
        # Two rows touch the ends, and two pass them where they are masked.
        starts[[0, 63, 64, 127]] = torch.tensor([first, last, first - 1, last + 1])
        index = starts[:, None] + offsets
        keep &= (index >= 0) & (index < 1000)
        patches_kernel[(1,)](out := torch.empty(256, 32, dtype=dtype), x, starts.int(), offsets.int(), keep)
        assert torch.equal(out, x[index % 1000].where(keep & (torch.arange(256)[:, None] != 200), 7))
        with pytest.raises(ingot.DeviceError, match="load"):
            patches_kernel[(1,)](out, x, starts.int(), offsets.int(), keep | True)


def test_indexed_loads_skip_what_is_masked():
    x, out, indices, keep = torch.randn(100), torch.empty(64), torch.randint(100, (64,)), torch.rand(64) < 0.5
    pick_kernel[(1,)](out, x, indices.where(keep, 2**60), keep)
    assert_close(out, x[indices].where(keep, torch.arange(64) * 2))


@pytest.mark.parametrize("index", [-1, 100, 2**40, -(2**61)])
def test_a_load_out_of_bounds_names_its_kernel_and_line(index):
    x, out, indices, keep = torch.randn(100), torch.empty(64), torch.arange(64), torch.ones(64, dtype=torch.bool)
    indices[63] = index
    line = pick_kernel.fn.__code__.co_firstlineno + 3
    with pytest.raises(
        ingot.DeviceError, match=rf"pick_kernel.*load out of bounds at test_tile_memory.py:{line}:.*argument 1"
    ):
        pick_kernel[(1,)](out, x, indices, keep)


@pytest.mark.parametrize("form", ["apart", "summed", "wide"])
@pytest.mark.parametrize("strides", [(64, 1), (1, 32), (-64, 1)])
def test_runs_that_overshoot_by_one_element_are_refused(form, strides):
    short, whole = torch.zeros(32 * 64 - 1), torch.zeros(32 * 64)
    with pytest.raises(ingot.DeviceError, match="load out of bounds"):
        copy_kernel[(1,)](whole, short, 0, 32, 0, 64, 64, 1, *strides, form)
    with pytest.raises(ingot.DeviceError, match="store out of bounds"):
        copy_kernel[(1,)](short, whole, 0, 32, 0, 64, *strides, 64, 1, form)


@triton.jit
def reach_kernel(out, x, other, distance, CAST: tl.constexpr):
    pointer = (x.to(tl.int64) + 4 * distance).to(x.dtype) if CAST else x + distance
    tl.store(out, tl.load(pointer) + tl.load(other))


def test_a_pointer_stays_in_its_own_argument_unless_cast():
    out, x, other, stranger = (torch.randn(4) for _ in range(4))
    distance = (other.data_ptr() - x.data_ptr()) // 4
    with pytest.raises(ingot.DeviceError, match="argument 1"):
        reach_kernel[(1,)](out, x, other, distance, False)
    reach_kernel[(1,)](out, x, other, distance, True)
    assert out[0] == 2 * other[0]
    with pytest.raises(ingot.DeviceError, match="none of the kernel's arguments"):
        reach_kernel[(1,)](out, x, other, (stranger.data_ptr() - x.data_ptr()) // 4, True)


@triton.jit
def walk_kernel(out, x, y, n):
    at = tl.arange(0, 16)
    rigid, stretching, swapped, spare = x + at, x + at, x + at, y + at
    total = tl.zeros((16,), tl.float32)
    for _ in range(n):
        total += tl.load(rigid) + 2 * tl.load(stretching) + 3 * tl.load(swapped)
        rigid += 16
        stretching += at
        swapped, spare = spare, swapped
    tl.store(out + at, total + tl.load(rigid) + tl.load(tl.where(at % 2 == 0, x, y) + at))


@pytest.mark.parametrize("n", [0, 2, 5])
def test_pointers_carried_through_a_loop(n):
    x, y, out, at = torch.randn(96), torch.randn(16), torch.empty(16), torch.arange(16)
    walk_kernel[(1,)](out, x, y, n)
    total = sum(x[at + 16 * i] + 2 * x[at * (i + 1)] + 3 * (x, y)[i % 2][at] for i in range(n))
    assert_close(out, total + x[at + 16 * n] + x[at].where(at % 2 == 0, y))


@triton.jit
def block_kernel(out, x, host, m, n):
    row, column = tl.program_id(0) * 16, tl.program_id(1) * 16
    block = tl.advance(tl.make_block_ptr(x, (m, n), (n, 1), (row, 0), (16, 16), (1, 0)), (0, column))
    tile = tl.load(block, boundary_check=(0, 1), padding_option="zero") * host.load([row, column])
    tl.make_tensor_descriptor(out, [m, n], [n, 1], [16, 16]).store([row, column], tile)


def test_block_pointers_and_descriptors():
    x, y, out = (torch.randn(21, 40) for _ in range(3))
    block_kernel[2, 3](out, x, TensorDescriptor.from_tensor(y, [16, 16]), 21, 40)
    assert_close(out, x * y)


@triton.jit
def scatter_kernel(out, x, indices, n, F: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    F(out + tl.load(indices + at, at < n), tl.load(x + at, at < n), at < n)


@pytest.mark.parametrize(
    ("name", "dtype", "reference"),
    [
        *(("add", dtype, torch.add) for dtype in (torch.half, torch.bfloat16, torch.float, torch.double, torch.long)),
        *(("max", dtype, torch.maximum) for dtype in (torch.float, torch.int)),
        *(("min", dtype, torch.minimum) for dtype in (torch.double, torch.long)),
        ("and", torch.int, torch.bitwise_and),
        ("or", torch.long, torch.bitwise_or),
        ("xor", torch.int, torch.bitwise_xor),
    ],
)
def test_atomics(name, dtype, reference):
    x, out = torch.randint(-9, 10, (6, 500)).to(dtype), torch.randint(-9, 10, (500,)).to(dtype)
    expected = out.clone()
    for row in x:
        expected = reference(expected, row)
    scatter_kernel[(24,)](out, x, torch.arange(3000) % 500, 3000, getattr(tl, f"atomic_{name}"))
    assert_close(out, expected)
    with pytest.raises(ingot.DeviceError, match="atomic out of bounds"):
        scatter_kernel[(1,)](out, x, torch.full((3000,), 500), 3000, getattr(tl, f"atomic_{name}"))


@triton.jit
def locked_kernel(total, lock, tickets):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    at = tl.arange(0, 64)
    tl.store(total + at, tl.load(total + at) + at)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)
    tl.store(tickets + tl.program_id(0), tl.atomic_add(lock + 1, 1))
    tl.atomic_add(lock + 2 + at * 0, 1)


def test_a_spin_lock_excludes():
    total, lock, tickets = torch.zeros(64), torch.zeros(3, dtype=torch.int32), torch.empty(3000)
    locked_kernel[(3000,)](total, lock, tickets)
    assert_close(total, torch.arange(64.0) * 3000)
    assert_close(tickets.sort().values, torch.arange(3000.0))
    assert lock.tolist() == [0, 3000, 3000 * 64]


@triton.jit
def plus(a, b):
    return a + b


@triton.jit
def look_back_kernel(out, x, scratch):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    tile = tl.load(x + at)
    before = triton_helpers.exclusive_scan_decoupled_lookback(
        scratch, tl.sum(tile, 0), tl.program_id(0), plus, tl.uint32, tl.uint64
    )
    tl.store(out + at, tl.cumsum(tile, 0) + tl.where(tl.program_id(0) == 0, 0, before))


def test_a_split_scan_looks_back():
    x, out = torch.randint(9, (2, 2000 * 32), dtype=torch.int32)
    look_back_kernel[(2000,)](out, x, torch.zeros(2000, dtype=torch.uint64))
    assert_close(out, x.cumsum(0).int())


@triton.jit
def barrier_kernel(out, values, arrived, faulty):
    me, programs = tl.program_id(0), tl.num_programs(0)
    tl.store(values + tl.where(me == faulty, -1, me), me * me)
    tl.atomic_add(arrived, 1)
    while tl.load(arrived, volatile=True) < programs:
        pass
    tl.store(out + me, tl.load(values + programs - 1 - me))


def test_programs_may_wait_for_later_ones_and_stop_when_one_fails():
    out, values = torch.zeros(6), torch.zeros(6)
    barrier_kernel[(6,)](out, values, torch.zeros(1, dtype=torch.int32), -1)
    assert out.tolist() == [25, 16, 9, 4, 1, 0]
    with pytest.raises(ingot.DeviceError, match=r"program \(4, 0, 0\)"):
        barrier_kernel[(6,)](out, values, torch.zeros(1, dtype=torch.int32), 4)


@triton.jit
def counting_kernel(counts):
    program = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    tl.atomic_add(counts + program + tl.zeros((1024,), tl.int32), 1)


@pytest.mark.parametrize("grid", [(2, 1), (7, 1), (11, 3), (503, 2)], ids=str)
def test_threads_share_a_grid_so_that_each_program_runs_once(grid):
    counting_kernel[grid](counts := torch.zeros(grid[0] * grid[1], dtype=torch.int32))
    assert counts.eq(1024).all()
