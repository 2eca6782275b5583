"""Ops for serving language models, with FlashInfer's signatures: a paged KV cache, decode attention and sampling."""

from ingot import _needs_torch  # noqa: F401
from ingot.ops.decode import BatchDecodeWithPagedKVCacheWrapper
from ingot.ops.page import append_paged_kv_cache, get_batch_indices_positions, get_seq_lens
from ingot.ops.sampling import (
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    top_k_mask_logits,
    top_k_renorm_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_renorm_probs,
    top_p_sampling_from_probs,
)

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "append_paged_kv_cache",
    "get_batch_indices_positions",
    "get_seq_lens",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "top_k_mask_logits",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]
