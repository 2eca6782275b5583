"""What a `transformers` model sees as its cache: tensors of a fixed size, which the loop owns and passes to each call.

Their layout is read off the cache that the model makes for itself.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ingot.errors import ExportError

_KEYS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_HYBRID = (cache_utils.LinearAttentionAndFullAttentionLayer, cache_utils.LinearAttentionAndSlidingWindowAttentionLayer)
_RECURRENT = ("conv_states", "recurrent_states")


@dataclasses.dataclass(frozen=True)
class Slot:
    """One tensor of a layer, without its axis of rows. Keys and values are [head, position, channel]."""

    cross: bool
    layer: int
    field: str
    index: int
    dtype: torch.dtype
    sizes: tuple[int, ...]

    @property
    def recurrent(self) -> bool:
        return self.field in _RECURRENT


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a call's tokens go. A prefill knows that on the host, and a decode step has a [rows, 1] tensor.

    The model sees the first `visible` positions of the cache.
    """

    start: Any
    visible: Any

    @property
    def on_device(self) -> bool:
        return isinstance(self.start, Tensor)

    def positions(self, count: int, device: torch.device) -> Tensor:
        """[rows, count]"""
        return torch.arange(count, device=device)[None] + self.start


def _slots(layer: Any, number: int, cross: bool) -> Iterator[Slot]:
    if type(layer) not in (*_KEYS, *_HYBRID, cache_utils.LinearAttentionLayer):
        raise ExportError(
            f"layer {number} of the model keeps a {type(layer).__name__}. The loop serves keys and values, and "
            "convolution and recurrent states"
        )
    for field in ("keys", "values", *_RECURRENT):
        held = getattr(layer, field, None)
        for index, tensor in held.items() if isinstance(held, dict) else [(0, held)]:
            if tensor is not None and (tensor.shape[0] != 1 or (field not in _RECURRENT and tensor.dim() != 4)):
                raise ExportError(f"layer {number} keeps {field} of shape {list(tensor.shape)} for one sequence")
            if tensor is not None:
                yield Slot(cross, number, field, index, tensor.dtype, tuple(tensor.shape[1:]))


class _Keys(cache_utils.DynamicLayer):
    """A window is the mask's business, so a layer keeps every position, and a conversation can go back to any."""

    def __init__(self, place: Place) -> None:
        cache_utils.DynamicLayer.__init__(self)
        self.place, self.is_initialized = place, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        at, visible = self.place.positions(key_states.shape[2], key_states.device), self.place.visible
        assert self.keys is not None and self.values is not None
        for held, new in ((self.keys, key_states), (self.values, value_states)):
            held.scatter_(2, at[:, None, :, None].expand(new.shape), new)
        return self.keys.narrow(2, 0, visible), self.values.narrow(2, 0, visible)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.place.visible, 0

    def get_seq_length(self) -> Any:
        """Right only for rows of one length. Most models ask it only when they are not given each row's positions."""
        return self.place.start.max() if self.place.on_device else self.place.start


class _Hybrid(_Keys, cache_utils.LinearAttentionAndFullAttentionLayer):  # type: ignore[misc, override]
    pass


class _Cache(cache_utils.DynamicCache):
    def __init__(self, layers: list[Any], place: Place) -> None:
        cache_utils.Cache.__init__(self, layers=layers)
        self.place = place

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.place.start

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.place.visible, 0


class _BothCaches(cache_utils.EncoderDecoderCache):
    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.self_attention_cache.get_query_offset(layer_idx)


class Layout:
    """The tensors of a model's cache, in the order in which the entries take them."""

    def __init__(self, cache: Any) -> None:
        """`cache` is the model's own, after a call on one sequence."""
        self.has_encoder = type(cache) is cache_utils.EncoderDecoderCache
        parts = [cache.self_attention_cache, cache.cross_attention_cache] if self.has_encoder else [cache]
        for part in parts:
            if type(part) is not cache_utils.DynamicCache:
                kept = "no cache" if part is None else f"a {type(part).__name__}"
                raise ExportError(f"the model keeps {kept}, and the loop serves those that keep a DynamicCache")
        self.slots = [
            slot
            for cross, part in enumerate(parts)
            for number, layer in enumerate(part.layers)
            for slot in _slots(layer, number, bool(cross))
        ]
        # For each layer: whether it has keys, and how many recurrent states.
        self._layers = [
            (getattr(layer, "keys", None) is not None, getattr(layer, "number_of_states", 0))
            for layer in parts[0].layers
        ]
        self.recurrent = any(slot.recurrent for slot in self.slots)

    def sizes(self, length: int, source_length: int | None) -> list[tuple[int, ...]]:
        """With no `source_length`, the encoder always gives as many positions as it gave the first time."""
        return [
            slot.sizes
            if slot.recurrent or (slot.cross and source_length is None)
            else (slot.sizes[0], (slot.cross and source_length) or length, slot.sizes[2])
            for slot in self.slots
        ]

    def cache(self, tensors: Sequence[Tensor], place: Place) -> Any:
        """Before any token, a recurrent state is zeros. Export checks that the model agrees."""
        own: list[Any] = []
        for has_keys, states in self._layers:
            kind = _Hybrid if states else _Keys
            own.append(kind(place) if has_keys or not states else cache_utils.LinearAttentionLayer(states))
            if has_keys and states:
                cache_utils.LinearAttentionLayer.__init__(own[-1], states)
        cross: dict[int, Any] = {slot.layer: cache_utils.DynamicLayer() for slot in self.slots if slot.cross}
        for slot, tensor in zip(self.slots, tensors, strict=True):
            layer = (cross if slot.cross else own)[slot.layer]
            if not slot.recurrent:
                setattr(layer, slot.field, tensor)
                layer.is_initialized = True
                continue
            getattr(layer, slot.field)[slot.index] = tensor
            getattr(layer, f"is_{slot.field}_initialized")[slot.index] = True
            layer.has_previous_state = dict.fromkeys(layer.has_previous_state, True)
            if slot.field == "conv_states":
                layer.conv_kernel_size[slot.index] = slot.sizes[-1]
                layer.dtype, layer.device = tensor.dtype, tensor.device
        cache = _Cache(own, place)
        return _BothCaches(cache, cache_utils.Cache(layers=[*cross.values()])) if self.has_encoder else cache

    def held(self, cache: Any, slot: Slot) -> Tensor:
        """What a cache now has in that slot. A model may have put another tensor there."""
        if self.has_encoder:
            cache = cache.cross_attention_cache if slot.cross else cache.self_attention_cache
        found = getattr(cache.layers[slot.layer], slot.field)
        return found[slot.index] if slot.recurrent else found
