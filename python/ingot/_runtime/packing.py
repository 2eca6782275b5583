"""The forms that `quantize=` gives a matrix of [outputs, inputs]. Export packs weights, and so does `update_weights`.

A weight `w` becomes the tensors `w_packed` and `w_scale`, and with four bits also `w_offset`.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

KINDS = ("int8", "fp8", "int4")
_REFITS = 4
_FIELDS = 8


def _fitted(groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Codes from 0 to 15, a scale and an offset. Least squares moves the grid in from each group's extremes."""

    def codes_for(scale: Tensor, offset: Tensor) -> Tensor:
        return ((groups - offset) / scale.where(scale != 0, 1)).round_().clamp_(0, 15)

    offset, mean = groups.amin(-1, keepdim=True), groups.mean(-1, keepdim=True)
    scale = (groups.amax(-1, keepdim=True) - offset) / 15
    for _ in range(_REFITS):
        codes = codes_for(scale, offset)
        middle = codes.mean(-1, keepdim=True)
        spread = (codes - middle).square().sum(-1, keepdim=True)
        scale = torch.where(spread > 0, ((codes - middle) * groups).sum(-1, keepdim=True) / spread, scale)
        offset = mean - scale * middle
    scale, offset = scale.to(dtype), offset.to(dtype)
    return codes_for(scale.float(), offset.float()).to(torch.uint8), scale, offset


@dataclasses.dataclass(frozen=True)
class Form:
    """Eight bits have a scale for each output. Four have a scale and an offset for each `group` of inputs.

    A word has an element of each eighth of its row, and the groups are interleaved. So neighbouring elements have
    neighbouring words, scales and offsets, which a kernel loads as vectors. Triton would load a scale that neighbours
    share once for each of them.

    `turned` says that the model keeps the matrix as [inputs, outputs], which `sizes` then is too.
    """

    kind: str
    dtype: str
    sizes: tuple[int, ...]
    group: int = 0
    turned: bool = False

    def pack(self, weight: Tensor) -> dict[str, Tensor]:
        """By the suffixes of their names."""
        dtype = getattr(torch, self.dtype)
        matrix = (weight.detach().T if self.turned else weight.detach()).float().contiguous()
        if self.kind == "int4":
            codes, scale, offset = _fitted(matrix.unflatten(1, (self.group, -1)).mT.contiguous(), dtype)
            places = torch.arange(0, 32, 4, device=codes.device)[:, None]
            words = (codes.mT.flatten(1).unflatten(1, (_FIELDS, -1)).long() << places).sum(1).int()
            return {"_packed": words, "_scale": scale[..., 0], "_offset": offset[..., 0]}
        narrow, most = (torch.int8, 127) if self.kind == "int8" else (torch.float8_e4m3fn, 448)
        # A float16 could not hold the scale of small weights.
        scale = matrix.abs().amax(1, keepdim=True) / most
        codes = (matrix / scale.where(scale != 0, 1)).clamp_(-most, most)
        return {"_packed": (codes.round_() if self.kind == "int8" else codes).to(narrow), "_scale": scale}

    def unpack(self, module: Any) -> Tensor:
        """Only elementwise work and views, which the compiler puts into the loader of a matmul."""
        packed, scale = module.weight_packed, module.weight_scale
        if self.kind == "int4":
            places = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)[:, None]
            codes = (packed[:, None] >> places & 15).float().flatten(1).unflatten(1, (self.group, -1))
            matrix = torch.addcmul(module.weight_offset[:, None].float(), codes, scale[:, None].float()).flatten(1)
        else:
            matrix = packed.float() * scale
        matrix = matrix.to(getattr(torch, self.dtype))
        return matrix.T if self.turned else matrix
