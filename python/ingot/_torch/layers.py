"""Parts of PyTorch that fail or differ under a mode or on symbolic sizes, each in a version with eager's results."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.modules.transformer import _detect_is_causal_mask

from ingot._torch.dispatch import DisableTorchFunction, disable_current_modes
from ingot._torch.patching import in_this_thread

_ENCODE = torch.nn.TransformerEncoder.forward
_scans: Any = importlib.import_module("torch._higher_order_ops.associative_scan")
scan_by_halves = _scans.generic_associative_scan


def _encoder(home: str) -> Any:
    def forward(self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
        """Eager packs rows whose padding is all at the end into a nested tensor, and so gives 0 for the padding."""
        packs = torch.backends.mha.get_fastpath_enabled() and getattr(self, "use_nested_tensor", False)
        packs = packs and not self.layers[0].training and (home == "cpu" or not torch.is_autocast_enabled())
        if not packs or src.dim() != 3 or mask is not None or src_key_padding_mask is None:
            return _ENCODE(self, src, mask, src_key_padding_mask, is_causal)
        padding = torch.nn.functional._canonical_mask(src_key_padding_mask, "src_key_padding_mask", None, "", src.dtype)
        assert padding is not None
        if padding.shape != src.shape[:2]:
            raise ValueError(f"src_key_padding_mask is {list(padding.shape)}, but src is {list(src.shape)}")
        # With no check of the mask, a row keeps as many places as are not padding, from its start.
        dropped = torch.arange(src.shape[1], device=src.device) >= (padding == 0).sum(1, keepdim=True)
        packed = (dropped == (padding != 0)).all() | (not getattr(self, "mask_check", True))
        padding = torch.where(packed, torch.zeros_like(padding).masked_fill(dropped, -torch.inf), padding)
        dropped, causal = (dropped & packed)[..., None], _detect_is_causal_mask(None, is_causal)
        # Whatever the padding holds, a NaN too, must not reach the other places.
        output = src.masked_fill(dropped, 0)
        for layer in self.layers:
            output = layer(output, src_mask=None, is_causal=causal, src_key_padding_mask=padding)
        output = output.masked_fill(dropped, 0)
        return output if self.norm is None else self.norm(output)

    return forward


def _new_bias(kind: type, *args: Any, **kwargs: Any) -> Any:
    """The original takes its arguments for sizes, and allocates that much."""
    with DisableTorchFunction(), disable_current_modes():
        return torch.empty(0, device="cpu").as_subclass(kind)


def _make_bias(self: Any, variant: CausalVariant, seq_len_q: Any, seq_len_kv: Any) -> None:
    """The original compares the sizes, only to warn."""
    self.variant, self.seq_len_q, self.seq_len_kv = CausalVariant(variant), seq_len_q, seq_len_kv


def without_causal_bias(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False,
    **options: Any,
) -> tuple[tuple[Any, ...], dict[str, Any]]:  # fmt: skip
    """The arguments of `scaled_dot_product_attention`, with a plain mask in place of a `CausalBias`."""
    if isinstance(attn_mask, CausalBias):
        if is_causal:
            raise ValueError("a CausalBias cannot be used with is_causal=True")
        rows, columns = attn_mask.seq_len_q, attn_mask.seq_len_kv
        attn_mask, is_causal = None, attn_mask.variant == CausalVariant.UPPER_LEFT
        if not is_causal:
            if rows != query.shape[-2] or columns != key.shape[-2]:
                raise ValueError("causal_lower_right must be given the numbers of queries and of keys")
            attn_mask = query.new_ones(rows, columns, dtype=torch.bool).tril(columns - rows)
    return (query, key, value, attn_mask, dropout_p, is_causal), options


def _associative_scan(operator: Any, leaves: Any, dim: int = 0, additional_inputs: Any = ()) -> Any:
    """The original halves the length in Python, and so fixes it."""
    if dim == 0 and isinstance(leaves[0].shape[0], torch.SymInt):
        return torch.ops.higher_order.associative_scan(operator, leaves, additional_inputs)
    return scan_by_halves(operator, leaves, dim, additional_inputs)


@contextlib.contextmanager
def as_in_eager(home: str) -> Iterator[None]:
    """`home` is the type of the device that has the model's tensors."""
    with (
        in_this_thread(torch.nn.TransformerEncoder, forward=_encoder(home)),
        # Only the encoder asks, and here only where its answer is not used.
        in_this_thread(torch, _nested_tensor_from_mask_left_aligned=lambda src, mask: False),
        in_this_thread(CausalBias, __new__=staticmethod(_new_bias), __init__=_make_bias),
        in_this_thread(_scans, generic_associative_scan=_associative_scan),
    ):
        yield
