"""Triton kernels over jagged sequences.

User b's sequence is one context row, then their history, then their candidates. The sequences of a batch are stacked
with no padding. Lengths stay on the device: every grid is sized from the total number of rows.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Offsets(NamedTuple):
    """Where each user's events start among all histories, and among all candidates. Both end with the total."""

    history: torch.Tensor
    candidates: torch.Tensor

    @property
    def users(self) -> int:
        return self.history.shape[0] - 1


def _tiles(rows: int, users: int, block: int) -> int:
    """Enough tiles for any split of the rows, since a user wastes less than one."""
    return rows // block + users


@triton.jit
def _find_tile(history_offsets, candidate_offsets, users, tile, BLOCK: tl.constexpr):
    """The tile's user, its first row in their sequence, that sequence's place, and the ends of its two parts.

    User b's tiles start at number (their first row) // BLOCK + b. A spare tile starts beyond its user's last row.
    """
    user = -1
    for first in range(0, users, 32):
        b = first + tl.arange(0, 32)
        rows = b + tl.load(history_offsets + b, b < users, 0) + tl.load(candidate_offsets + b, b < users, 0)
        user += tl.sum(((b < users) & (rows // BLOCK + b <= tile)).to(tl.int32))
    history, candidates = tl.load(history_offsets + user), tl.load(candidate_offsets + user)
    base = user + history + candidates
    prefix = 1 + tl.load(history_offsets + user + 1) - history
    length = prefix + tl.load(candidate_offsets + user + 1) - candidates
    start = (tile - user - base // BLOCK) * BLOCK
    return user, start.to(tl.int32), base, prefix.to(tl.int32), length.to(tl.int32)


def _row_configs() -> list[triton.Config]:
    return [triton.Config({"BLOCK": 4}, num_warps=4), triton.Config({"BLOCK": 16}, num_warps=8)]


@triton.autotune(_row_configs(), key=["WIDTH"])
@triton.jit(do_not_specialize=["users"])
def concat_kernel(
    context,
    history,
    candidates,
    out,
    history_offsets,
    candidate_offsets,
    users,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    user, start, base, prefix, length = _find_tile(history_offsets, candidate_offsets, users, tl.program_id(0), BLOCK)
    i = start + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    event = tl.load(history_offsets + user) + i - 1
    candidate = tl.load(candidate_offsets + user) + i - prefix
    from_history = tl.load(history + event * WIDTH + columns, (i > 0) & (i < prefix))
    from_candidates = tl.load(candidates + candidate * WIDTH + columns, (i >= prefix) & (i < length))
    rows = tl.where(i < prefix, from_history, from_candidates)
    rows = tl.where(i == 0, tl.load(context + user * WIDTH + columns), rows)
    tl.store(out + (base + i) * WIDTH + columns, rows, i < length)


def concat(context: torch.Tensor, history: torch.Tensor, candidates: torch.Tensor, offsets: Offsets) -> torch.Tensor:
    """Interleaves three matrices into the users' sequences."""
    users, width = context.shape
    rows = users + history.shape[0] + candidates.shape[0]
    out = context.new_empty(rows, width)
    parts = context.contiguous(), history.contiguous(), candidates.contiguous()
    concat_kernel[lambda meta: (_tiles(rows, users, meta["BLOCK"]),)](*parts, out, *offsets, users, WIDTH=width)
    return out


@triton.autotune(_row_configs(), key=["WIDTH"])
@triton.jit(do_not_specialize=["users"])
def split_kernel(x, out, history_offsets, candidate_offsets, users, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    user, start, base, prefix, length = _find_tile(history_offsets, candidate_offsets, users, tl.program_id(0), BLOCK)
    i = start + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    wanted = (i >= prefix) & (i < length)
    candidate = tl.load(candidate_offsets + user) + i - prefix
    tl.store(out + candidate * WIDTH + columns, tl.load(x + (base + i) * WIDTH + columns, wanted), wanted)


def split_candidates(x: torch.Tensor, offsets: Offsets, candidates: int) -> torch.Tensor:
    """The candidates' rows of the sequences."""
    (rows, width), users = x.shape, offsets.users
    out = x.new_empty(candidates, width)
    split_kernel[lambda meta: (_tiles(rows, users, meta["BLOCK"]),)](x.contiguous(), out, *offsets, users, WIDTH=width)
    return out


@triton.autotune(_row_configs(), key=["WIDTH"])
@triton.jit(do_not_specialize=["users"])
def position_kernel(
    x,
    times,
    position_table,
    time_table,
    out,
    history_offsets,
    candidate_offsets,
    users,
    POSITIONS: tl.constexpr,
    BUCKETS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    _, start, base, prefix, length = _find_tile(history_offsets, candidate_offsets, users, tl.program_id(0), BLOCK)
    i = start + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    inside = i < length
    position = tl.where(i == 0, 0, tl.minimum(tl.maximum(prefix - i, 0) + 1, POSITIONS - 1))
    minutes = tl.maximum(tl.load(times + base + length - 1) - tl.load(times + base + i, inside, 0), 0) // 60
    bucket = tl.minimum(tl.sqrt_rn(minutes.to(tl.float32)), BUCKETS - 1).to(tl.int32)
    rows = tl.load(x + (base + i) * WIDTH + columns, inside).to(tl.float32) * WIDTH**0.5
    rows += tl.load(position_table + position * WIDTH + columns, inside).to(tl.float32)
    rows += tl.load(time_table + bucket * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + (base + i) * WIDTH + columns, rows, inside)


def encode_positions(
    x: torch.Tensor, times: torch.Tensor, position_table: torch.Tensor, time_table: torch.Tensor, offsets: Offsets
) -> torch.Tensor:
    """Scales each row, and adds embeddings of its distance from the end of the history, in events and in time."""
    (rows, width), users = x.shape, offsets.users
    out = x.new_empty(rows, width)
    position_kernel[lambda meta: (_tiles(rows, users, meta["BLOCK"]),)](
        x.contiguous(),
        times.contiguous(),
        position_table,
        time_table,
        out,
        *offsets,
        users,
        POSITIONS=position_table.shape[0],
        BUCKETS=time_table.shape[0],
        WIDTH=width,
    )
    return out


@triton.jit
def _silu_of_twice(half):
    """SiLU(2h) = h + h tanh(h), which takes one special-function instruction where the sigmoid takes two."""
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1)
    return half * tanh + half


@triton.autotune(
    [
        triton.Config({"BLOCK_M": 64, "BLOCK_N": 64}, num_warps=4, num_stages=3),
        triton.Config({"BLOCK_M": 64, "BLOCK_N": 32}, num_warps=4, num_stages=4),
    ],
    key=["HEADS", "WIDTH"],
)
@triton.jit(do_not_specialize=["users"])
def attention_kernel(
    uvqk,
    scale,
    out,
    history_offsets,
    candidate_offsets,
    users,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    HEAD: tl.constexpr = WIDTH // HEADS
    STRIDE: tl.constexpr = 4 * WIDTH
    # Later rows see more keys, so they go first, and the short tiles fill the gaps at the end.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    user, start, base, prefix, length = _find_tile(history_offsets, candidate_offsets, users, program // HEADS, BLOCK_M)
    if start < length:
        columns = program % HEADS * HEAD + tl.arange(0, HEAD)[None, :]
        i = start + tl.arange(0, BLOCK_M)[:, None]
        keys = tl.arange(0, BLOCK_N)
        sequence = uvqk + base * STRIDE
        q = tl.load(sequence + 2 * WIDTH + i * STRIDE + columns, i < length, 0.0)
        block = keys[:, None] * STRIDE + columns
        total = tl.zeros((BLOCK_M, HEAD), tl.float32)

        seen_by_all = tl.minimum(start, prefix) // BLOCK_N * BLOCK_N
        for first in range(0, seen_by_all, BLOCK_N):
            k = tl.load(sequence + (first * STRIDE + 3 * WIDTH) + block)
            v = tl.load(sequence + (first * STRIDE + WIDTH) + block)
            weights = _silu_of_twice(tl.dot(q, k.T, input_precision="ieee") * (0.5 * HEAD**-0.5))
            total = tl.dot(weights.to(v.dtype), v, total, input_precision="ieee")

        # What remains is the end of the history and the diagonal. The blocks between hold only other candidates.
        skipped = tl.maximum(start // BLOCK_N - tl.cdiv(prefix, BLOCK_N), 0) * BLOCK_N
        for step in range(seen_by_all, tl.minimum(start + BLOCK_M, length) - skipped, BLOCK_N):
            first = step + tl.where(step < prefix, 0, skipped)
            j = first + keys
            k = tl.load(sequence + (first * STRIDE + 3 * WIDTH) + block, j[:, None] < length, 0.0)
            v = tl.load(sequence + (first * STRIDE + WIDTH) + block, j[:, None] < length, 0.0)
            weights = _silu_of_twice(tl.dot(q, k.T, input_precision="ieee") * (0.5 * HEAD**-0.5))
            weights = tl.where((j[None, :] == i) | (j[None, :] < tl.minimum(i, prefix)), weights, 0.0)
            total = tl.dot(weights.to(v.dtype), v, total, input_precision="ieee")

        tl.store(out + base * WIDTH + i * WIDTH + columns, total * tl.load(scale + user), i < length)


def attention(uvqk: torch.Tensor, scale: torch.Tensor, offsets: Offsets, heads: int) -> torch.Tensor:
    """scale * SiLU(Q K' / sqrt(d)) V for each user and head, where `uvqk` has the columns [U | V | Q | K].

    `scale` has a number for each user. The context and the history are causal. A candidate sees them and itself, and
    no other candidate.
    """
    rows, width, users = uvqk.shape[0], uvqk.shape[1] // 4, offsets.users
    out = uvqk.new_empty(rows, width)

    def grid(meta: dict[str, Any]) -> tuple[int]:
        return (_tiles(rows, users, meta["BLOCK_M"]) * heads,)

    attention_kernel[grid](uvqk.contiguous(), scale, out, *offsets, users, HEADS=heads, WIDTH=width)
    return out


@triton.autotune(_row_configs(), key=["WIDTH"])
@triton.jit(do_not_specialize=["rows"])
def gated_norm_kernel(
    uvqk, attended, weight, bias, out, rows, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    u = tl.load(uvqk + i * 4 * WIDTH + columns, i < rows, 0.0).to(tl.float32)
    a = tl.load(attended + i * WIDTH + columns, i < rows, 0.0).to(tl.float32)
    u *= tl.sigmoid(u)
    centred = a - tl.sum(a, 1, keep_dims=True) / WIDTH
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + EPS)
    normed = normed * tl.load(weight + columns).to(tl.float32) + tl.load(bias + columns).to(tl.float32)
    to = out + i * 3 * WIDTH + columns
    tl.store(to, u, i < rows)
    tl.store(to + WIDTH, a, i < rows)
    tl.store(to + 2 * WIDTH, u * normed, i < rows)


def gated_norm(uvqk: torch.Tensor, attended: torch.Tensor, norm: torch.nn.LayerNorm) -> torch.Tensor:
    """[G | A | G * norm(A)], where G = SiLU(U)."""
    rows, width = attended.shape
    out = attended.new_empty(rows, 3 * width)
    gated_norm_kernel[lambda meta: (triton.cdiv(rows, meta["BLOCK"]),)](
        uvqk.contiguous(), attended.contiguous(), norm.weight, norm.bias, out, rows, EPS=norm.eps, WIDTH=width
    )
    return out
