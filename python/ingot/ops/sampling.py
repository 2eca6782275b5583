"""Draws tokens from rows of probabilities or logits, under top-k, top-p and min-p filters.

What the sampling functions share:

    top_k, top_p, min_p: A number, or a tensor with one for each result. Values that tie with the last one kept are
        kept too. A `top_k` of 0 or less keeps everything.
    indices: The row that each result draws from; by default its own. Results have its dtype, or else int32.
    deterministic: Results always are, whatever this says.
    generator: The source of the seed; by default that of the device.
    check_nan: Raise if the input holds NaN. This waits for the device. Otherwise NaN is never drawn.
    seed, offset: Numbers or int64 tensors that fix the draw, in place of a generator.
    return_valid: Also give whether each row had anything to draw. A row that had not then gives 0, and is
        otherwise an error.
"""

import numbers
from typing import Any

import torch
from torch import Tensor

from ingot.ops import _arguments as check
from ingot.ops._sampler import cut, random_key, sample

Key = int | Tensor | None


def _parted(where: str, name: str, value: Any, kind: type) -> tuple[Tensor | None, Any]:
    """An op's schema has one parameter for a tensor and another for a number."""
    if isinstance(value, Tensor):
        return value.detach(), None
    if isinstance(value, torch.SymInt) or (kind is float and isinstance(value, torch.SymFloat)):
        return None, value if kind is int else torch.sym_float(value)
    if isinstance(value, numbers.Integral if kind is int else numbers.Real):
        return None, kind(value)
    raise TypeError(f"{where}: expected {name} to be a tensor or of type {kind.__name__}, got {type(value).__name__}")


def _signed(where: str, name: str, key: Key) -> tuple[Tensor | None, int | None]:
    each, number = _parted(where, name, key, int)
    if not isinstance(number, int):
        return each, number
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{where}: expected {name} to fit 64 bits, got {number}")
    return each, number - 2**64 if number >= 2**63 else number


def _draw(
    where: str, x: Tensor, indices: Tensor | None, generator: torch.Generator | None, check_nan: bool, seed: Key,
    offset: Key, return_valid: bool = False, *, logits: bool = False, order: str = "top_k_first", **filters: Any,
) -> Any:  # fmt: skip
    if order not in ("top_k_first", "joint"):
        raise ValueError(f"{where}: expected filter_apply_order to be 'top_k_first' or 'joint', got {order!r}")
    if seed is None and offset is not None:
        raise ValueError(f"{where}: expected a seed along with the offset")
    if seed is not None and generator is not None:
        raise ValueError(f"{where}: expected a seed or a generator, got both")
    settings: list[Any] = []
    for name, kind in (("top_k", int), ("top_p", float), ("min_p", float)):
        settings += _parted(where, name, filters[name], kind) if name in filters else (None, None)
    x = x.detach()
    settings += _signed(where, "seed", random_key(x, generator) if seed is None else seed)
    settings += _signed(where, "offset", 0 if offset is None else offset)
    settings += [logits, order == "joint", check_nan, return_valid, where]
    tokens, valid = sample(x, indices, *settings)
    return (tokens, valid) if return_valid else tokens


def sampling_from_probs(
    probs: Tensor, indices: Tensor | None = None, deterministic: bool = True, generator: torch.Generator | None = None,
    check_nan: bool = False, seed: Key = None, offset: Key = None, return_valid: bool = False,
) -> Any:  # fmt: skip
    """Draws from each row of [batch, vocabulary] in proportion to its values, which need not sum to 1."""
    return _draw("sampling_from_probs", probs, indices, generator, check_nan, seed, offset, return_valid)


def sampling_from_logits(
    logits: Tensor, indices: Tensor | None = None, deterministic: bool = True, generator: torch.Generator | None = None,
    check_nan: bool = False, seed: Key = None, offset: Key = None, *, return_valid: bool = False,
) -> Any:  # fmt: skip
    """Draws from the softmax of each row."""
    return _draw("sampling_from_logits", logits, indices, generator, check_nan, seed, offset, return_valid, logits=True)


def top_k_sampling_from_probs(
    probs: Tensor, top_k: Tensor | int, indices: Tensor | None = None, deterministic: bool = True,
    generator: torch.Generator | None = None, check_nan: bool = False, seed: Key = None, offset: Key = None,
    return_valid: bool = False,
) -> Any:  # fmt: skip
    """Draws from the `top_k` likeliest tokens of each row."""
    return _draw(
        "top_k_sampling_from_probs", probs, indices, generator, check_nan, seed, offset, return_valid, top_k=top_k,
    )  # fmt: skip


def top_p_sampling_from_probs(
    probs: Tensor, top_p: Tensor | float, indices: Tensor | None = None, deterministic: bool = True,
    generator: torch.Generator | None = None, check_nan: bool = False, seed: Key = None, offset: Key = None,
    return_valid: bool = False,
) -> Any:  # fmt: skip
    """Draws from the fewest likeliest tokens that hold `top_p` of each row's mass."""
    return _draw(
        "top_p_sampling_from_probs", probs, indices, generator, check_nan, seed, offset, return_valid, top_p=top_p,
    )  # fmt: skip


def min_p_sampling_from_probs(
    probs: Tensor, min_p: Tensor | float, indices: Tensor | None = None, deterministic: bool = True,
    generator: torch.Generator | None = None, check_nan: bool = False, seed: Key = None, offset: Key = None,
    return_valid: bool = False,
) -> Any:  # fmt: skip
    """Draws from the tokens that are at least `min_p` times as likely as the likeliest."""
    return _draw(
        "min_p_sampling_from_probs", probs, indices, generator, check_nan, seed, offset, return_valid, min_p=min_p,
    )  # fmt: skip


def top_k_top_p_sampling_from_probs(
    probs: Tensor, top_k: Tensor | int, top_p: Tensor | float, indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first", deterministic: bool = True, generator: torch.Generator | None = None,
    check_nan: bool = False, seed: Key = None, offset: Key = None, return_valid: bool = False,
    max_top_k: int | None = None,
) -> Any:  # fmt: skip
    """Both filters. `top_p` is a share of the top-k tokens' mass, or with "joint" of the whole row's."""
    check.refuse("top_k_top_p_sampling_from_probs", max_top_k=(max_top_k, None))
    return _draw(
        "top_k_top_p_sampling_from_probs", probs, indices, generator, check_nan, seed, offset, return_valid,
        order=filter_apply_order, top_k=top_k, top_p=top_p,
    )  # fmt: skip


def top_k_top_p_sampling_from_logits(
    logits: Tensor, top_k: Tensor | int, top_p: Tensor | float, indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first", deterministic: bool = True, generator: torch.Generator | None = None,
    check_nan: bool = False, seed: Key = None, offset: Key = None, max_top_k: int | None = None, *,
    return_valid: bool = False,
) -> Any:  # fmt: skip
    """`top_k_top_p_sampling_from_probs` of the softmax of each row, which is never written out."""
    check.refuse("top_k_top_p_sampling_from_logits", max_top_k=(max_top_k, None))
    return _draw(
        "top_k_top_p_sampling_from_logits", logits, indices, generator, check_nan, seed, offset, return_valid,
        logits=True, order=filter_apply_order, top_k=top_k, top_p=top_p,
    )  # fmt: skip


def top_k_renorm_probs(probs: Tensor, top_k: Tensor | int, is_deterministic: bool = False) -> Tensor:
    """The `top_k` largest values of each row, scaled to sum to 1, and 0 elsewhere."""
    where = "top_k_renorm_probs"
    return cut(probs.detach(), *_parted(where, "top_k", top_k, int), None, False, False, where)


def top_p_renorm_probs(probs: Tensor, top_p: Tensor | float, is_deterministic: bool = False) -> Tensor:
    """The fewest largest values that hold `top_p` of each row's mass, scaled to sum to 1, in float32."""
    where = "top_p_renorm_probs"
    each, number = _parted(where, "top_p", top_p, float)
    return cut(probs.detach(), each, None, number, True, False, where)


def top_k_mask_logits(logits: Tensor, top_k: Tensor | int) -> Tensor:
    """The `top_k` largest values of each row, and minus infinity elsewhere."""
    where = "top_k_mask_logits"
    return cut(logits.detach(), *_parted(where, "top_k", top_k, int), None, False, True, where)
