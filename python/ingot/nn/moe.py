"""Groups tokens by expert, and merges the experts' results."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ingot.nn.arguments import check_device, check_float, one_of, refuse
from ingot.nn.kernels.routing import moe_map, moe_merge, moe_spread


def _check_rows(owner: str, inp: Tensor, map_type: str) -> None:
    one_of(owner, "map_type", map_type, ("mask", "index"))
    check_float(owner, "inp", inp)
    if inp.dim() != 2:
        raise ValueError(f"{owner}: expected inp of shape [rows, hidden], got {list(inp.shape)}")


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """Copies each token once for each of its experts. Gives the rows, grouped by expert, and the map back.

    `routing_map` is 0 or 1 for each token and expert ("mask"), or lists each token's experts ("index"). Rows past
    `num_out_tokens` are dropped, and rows that no token fills are 0.
    """
    _check_rows("moe_permute", inp, map_type)
    check_device("moe_permute", "routing_map", routing_map, inp)
    tokens = inp.shape[0]
    if routing_map.dim() != 2 or routing_map.shape[0] != tokens or routing_map.shape[1] == 0:
        raise ValueError(f"moe_permute: expected routing_map of shape [{tokens}, n], got {list(routing_map.shape)}")
    if max_token_num > 0 and tokens > max_token_num:
        raise ValueError(f"moe_permute: expected at most max_token_num={max_token_num} tokens, got {tokens}")
    if map_type == "index":
        if routing_map.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"moe_permute: expected routing_map of int32 or int64, got {routing_map.dtype}")
        if num_out_tokens <= 0:
            num_out_tokens = routing_map.numel()
    elif num_out_tokens < 0 or (num_out_tokens == 0 and tokens > 0):
        raise ValueError(f'moe_permute: map_type="mask" needs a positive num_out_tokens, got {num_out_tokens}')
    row_id_map = moe_map(routing_map.detach(), num_out_tokens, map_type == "mask")
    return moe_spread(inp, row_id_map, num_out_tokens), row_id_map


def moe_unpermute(
    inp: Tensor, row_id_map: Tensor, merging_probs: Tensor | None = None, restore_shape: Sequence[int] | None = None,
    map_type: str = "mask", probs: Tensor | None = None, pad_offsets: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Adds up each token's rows, weighted by `merging_probs`, which has the shape of the routing map.

    An "index" map does not say how many tokens it has. With neither `merging_probs` nor `restore_shape` each of its
    entries counts as one, and nothing is merged.
    """
    owner = "moe_unpermute"
    refuse(owner, {"pad_offsets": pad_offsets}, {"pad_offsets": None})
    _check_rows(owner, inp, map_type)
    if probs is not None:
        if merging_probs is not None:
            raise ValueError(f"{owner} takes merging_probs or its old name probs, not both")
        if not torch.compiler.is_compiling():
            warnings.warn(f"{owner}: probs is deprecated; use merging_probs", DeprecationWarning, stacklevel=2)
        merging_probs = probs
    check_device(owner, "row_id_map", row_id_map, inp)
    check_device(owner, "merging_probs", merging_probs, inp)
    from_mask = map_type == "mask"
    fits = row_id_map.dim() == 2 and row_id_map.shape[1] % 2 == 1 if from_mask else row_id_map.dim() == 1
    if not fits or row_id_map.dtype != torch.int32:
        raise ValueError(
            f"{owner}: expected the row_id_map that moe_permute gives for map_type={map_type!r}, "
            f"got {row_id_map.dtype} {list(row_id_map.shape)}"
        )

    tokens = row_id_map.shape[0]
    if not from_mask and merging_probs is not None and merging_probs.dim() == 2:
        tokens = merging_probs.shape[0]
    elif not from_mask and restore_shape is not None and len(restore_shape) == 2:
        tokens = restore_shape[0]
    if restore_shape is not None and tuple(restore_shape) != (tokens, inp.shape[1]):
        raise ValueError(f"{owner}: expected restore_shape {[tokens, inp.shape[1]]}, got {list(restore_shape)}")
    if merging_probs is not None:
        check_float(owner, "merging_probs", merging_probs)
        entries = tokens * (row_id_map.shape[1] // 2) if from_mask else row_id_map.shape[0]
        if merging_probs.dim() != 2 or merging_probs.shape[0] != tokens or merging_probs.numel() != entries:
            raise ValueError(
                f"{owner}: expected merging_probs in the shape of the routing map, with {entries} entries, "
                f"got {list(merging_probs.shape)}"
            )
    elif not from_mask and row_id_map.shape[0] > 0 and (tokens <= 0 or row_id_map.shape[0] % tokens != 0):
        raise ValueError(f"{owner}: restore_shape has {tokens} tokens, which a map of {row_id_map.shape[0]} cannot")
    return moe_merge(inp, row_id_map, merging_probs, tokens)
