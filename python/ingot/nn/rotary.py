"""Rotary position embeddings: the table of angles, and its use."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ingot._torch.tensors import assert_async
from ingot.nn import sequences
from ingot.nn.arguments import check_device, check_float, check_indices, default_device, one_of
from ingot.nn.kernels.rope import OTHER_PAIRING, rope

_OWNER = "apply_rotary_pos_emb"
_OTHER_PAIRING = OTHER_PAIRING.value


class RotaryPositionEmbedding(torch.nn.Module):
    """Makes the angles for `apply_rotary_pos_emb`. Its frequencies stay in float32 whatever the model is cast to."""

    inv_freq: Tensor

    def __init__(
        self, dim: int, rotary_percent: float = 1.0, seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None, rotary_base: float = 10000.0, interleaved: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        if not 0 < rotary_percent <= 1:
            raise ValueError(f"RotaryPositionEmbedding: expected rotary_percent in (0, 1], got {rotary_percent}")
        self.dim = int(dim * rotary_percent)
        if self.dim <= 0 or self.dim % 2:
            raise ValueError(f"RotaryPositionEmbedding: expected dim * rotary_percent to be even, got {self.dim}")
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        self.register_buffer("inv_freq", self._frequencies(default_device()))

    def _frequencies(self, device: torch.device) -> Tensor:
        return 1.0 / self.rotary_base ** (torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.inv_freq
        super()._apply(fn, recurse)
        device = self.inv_freq.device
        self.inv_freq = self._frequencies(device) if before.is_meta else before.to(device)
        return self

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """The angles of positions `offset` to `offset + max_seq_len`, as float32 [max_seq_len, 1, 1, dim]."""
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=self.inv_freq.device) + offset
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained is not None:
            positions = positions * (trained / max_seq_len if max_seq_len > trained * factor else 1 / factor)
        # Unlike a matmul, this one is left in float32 by autocast.
        angles = positions[:, None] * self.inv_freq
        both = torch.stack((angles, angles), -1 if self.interleaved else -2)
        return both.view(max_seq_len, 1, 1, self.dim)


def _check(
    t: Tensor, freqs: Tensor, tensor_format: str, starts: Tensor | None, cu_seqlens: Tensor | None, cp_size: int,
    cp_rank: int,
) -> None:  # fmt: skip
    one_of(_OWNER, "tensor_format", tensor_format, sequences.FORMATS)
    if t.dim() != len(tensor_format):
        raise ValueError(f"{_OWNER}: expected t with the axes {tensor_format}, got shape {list(t.shape)}")
    if freqs.dim() != 4 or freqs.shape[1] != 1 or freqs.shape[2] != 1:
        raise ValueError(f"{_OWNER}: expected freqs of shape [positions, 1, 1, channels], got {list(freqs.shape)}")
    if freqs.shape[3] % 2 != 0 or not 0 < freqs.shape[3] <= t.shape[-1]:
        raise ValueError(f"{_OWNER}: expected freqs with an even width of 2 to {t.shape[-1]}, got {freqs.shape[3]}")
    if not freqs.is_floating_point():
        raise TypeError(f"{_OWNER}: expected freqs to hold real angles, got {freqs.dtype}")
    check_device(_OWNER, "freqs", freqs, t)
    if not 0 <= cp_rank < cp_size:
        raise ValueError(f"{_OWNER}: expected 0 <= cp_rank < cp_size, got {cp_rank} and {cp_size}")
    if tensor_format == "thd":
        if cu_seqlens is None:
            raise AssertionError(f'{_OWNER}: tensor_format="thd" needs cu_seqlens')
        check_indices(_OWNER, "cu_seqlens", cu_seqlens, t)
        batch = cu_seqlens.shape[0] - 1
        if batch < 1:
            raise ValueError(f"{_OWNER}: expected cu_seqlens of at least 2 entries, got {batch + 1}")
    else:
        if cu_seqlens is not None:
            raise ValueError(f'{_OWNER}: cu_seqlens is only for tensor_format="thd", got {tensor_format!r}')
        length, batch = t.shape[tensor_format.index("s")], t.shape[tensor_format.index("b")]
        if cp_size > 1 and length % 2 != 0:
            raise ValueError(f"{_OWNER}: cp_size above 1 needs an even length, got {length}")
        if length * cp_size > freqs.shape[0]:
            raise ValueError(f"{_OWNER}: expected freqs for {length * cp_size} positions, got {freqs.shape[0]}")
    if starts is not None:
        check_indices(_OWNER, "start_positions", starts, t)
        if starts.shape[0] != batch:
            raise ValueError(f"{_OWNER}: expected {batch} start_positions, got {starts.shape[0]}")


def _check_pairing(freqs: Tensor, interleaved: bool) -> None:
    """Channels may have any angles, but a table whose pairs are equal only the other way round was made for that."""
    last, half = freqs.detach()[-1:], freqs.shape[3] // 2
    neighbours, halves = (last[..., ::2] == last[..., 1::2]).all(), (last[..., :half] == last[..., half:]).all()
    suits = neighbours | ~halves if interleaved else halves | ~neighbours
    assert_async(suits.full_tensor() if isinstance(suits, DTensor) else suits, _OTHER_PAIRING)


def _angles(
    t: Tensor, freqs: Tensor, tensor_format: str, starts: Tensor | None, cu_seqlens: Tensor | None, cp_size: int,
    cp_rank: int,
) -> Tensor:  # fmt: skip
    """Each token's angles, in a shape that broadcasts with `t`."""
    real = None
    if cu_seqlens is not None:
        offsets = cu_seqlens // cp_size
        sequence, position, real, lengths = sequences.packed(t.shape[0], offsets, sequences.lengths_of(offsets))
        half: Tensor | int = lengths[sequence] // 2
        first = None if starts is None else starts[sequence]
    else:
        length = t.shape[tensor_format.index("s")]
        if starts is None and cp_size == 1:
            return freqs[:length] if tensor_format == "sbhd" else freqs[:length].transpose(0, 1)
        position, half = torch.arange(length, device=t.device)[None], length // 2
        first = None if starts is None else starts[:, None]
    if cp_size > 1:
        position = position + torch.where(position < half, cp_rank, 2 * cp_size - 2 - cp_rank) * half
    if first is not None:
        # Indexing would count a negative position from the end.
        position = (position + first).where(position + first >= 0, freqs.shape[0])
    if real is not None:
        return freqs[position[0].where(real[0], 0), 0].where(real[0, :, None, None], 0)
    return freqs[position.t() if tensor_format == "sbhd" else position, 0]


def apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, tensor_format: str = "sbhd", start_positions: Tensor | None = None,
    interleaved: bool = False, fused: bool = False, cu_seqlens: Tensor | None = None, cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:  # fmt: skip
    """Rotates the first `freqs.shape[-1]` channels of each head by its token's angles, and copies the rest.

    The fused form is one kernel that computes in float32 and gives `freqs` no gradient. The other is plain PyTorch
    in the dtype of `t`.
    """
    _check(t, freqs, tensor_format, start_positions, cu_seqlens, cp_size, cp_rank)
    if fused:
        check_float(_OWNER, "t", t)
        angles = freqs.detach().float() if freqs.requires_grad else freqs.float()
        return rope(t, angles, start_positions, cu_seqlens, tensor_format, interleaved, cp_size, cp_rank, False)
    _check_pairing(freqs, interleaved)
    angles = _angles(t, freqs, tensor_format, start_positions, cu_seqlens, cp_size, cp_rank)
    width = freqs.shape[3]
    x = t[..., :width]
    if interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1)
    out = x * angles.cos().to(t.dtype) + turned * angles.sin().to(t.dtype)
    return out if width == t.shape[-1] else torch.cat((out, t[..., width:]), -1)
