"""A model's calls as the entries that the loop runs: `prefill`, `decode` and, with an encoder, `encode`."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from ingot.lm import _choose
from ingot.lm._attention import attending
from ingot.lm._cache import Layout, Place
from ingot.lm._checkpoint import Source, cache_name, plain_call


@dataclasses.dataclass
class Steps:
    """`cache` is always the list of the layout's tensors, each with as many rows as the call has."""

    model: Any
    layout: Layout
    max_length: int
    source: Source | None
    # Of the encoder's result. The decoder only looks at its shape, once the cache has its keys.
    source_width: int

    def __post_init__(self) -> None:
        self._takes = frozenset(inspect.signature(self.model.forward).parameters)

    def _length(self, cache: Sequence[Tensor], *, cross: bool) -> int:
        held = (x.shape[2] for x, slot in zip(cache, self.layout.slots) if slot.cross == cross and not slot.recurrent)
        return next(held, self.max_length)

    def _logits(self, tokens: Tensor, place: Place, rows: Tensor, cache: Sequence[Tensor]) -> tuple[Tensor, Any]:
        device, lengths = tokens.device, None
        positions = place.positions(tokens.shape[1], device)
        given: dict[str, Any] = {"use_cache": True, cache_name(self.model): self.layout.cache(cache, place)}
        prefix = "decoder_" if self.source else ""
        given[f"{prefix}input_ids"] = tokens
        optional = {f"{prefix}position_ids": positions, "logits_to_keep": 1}
        if not self.layout.recurrent:
            # Some models count their positions in this. Others would make one, of a size that is on the device.
            optional[f"{prefix}attention_mask"] = torch.arange(place.visible, device=device) <= positions[:, -1:]
        if self.source:
            source_length = self._length(cache, cross=True)
            sizes = tokens.shape[0], source_length, self.source_width
            blank = cast(torch.FloatTensor, torch.zeros((), dtype=self.model.dtype, device=device).expand(sizes))
            given["encoder_outputs"] = BaseModelOutput(last_hidden_state=blank)
            if self.source.max_length:
                lengths = rows[:, _choose.SOURCE_LENGTH]
                given["attention_mask"] = torch.arange(source_length, device=device) < lengths[:, None]
        given |= {name: value for name, value in optional.items() if name in self._takes}
        with attending(place, self.max_length, lengths):
            return self.model(**given, return_dict=True).logits[:, -1], given[cache_name(self.model)]

    def _advance(self, tokens: Tensor, place: Place, rows: Tensor, cache: Sequence[Tensor]) -> Tensor:
        """A row that has finished keeps its recurrent state. Its keys land past its end, where nothing reads them."""
        slots = self.layout.slots
        working = [x.clone() if slot.recurrent else x for x, slot in zip(cache, slots)]
        logits, after = self._logits(tokens, place, rows, working)
        live = rows[:, _choose.POSITION] < rows[:, _choose.END]
        for x, slot in zip(cache, slots):
            if slot.recurrent:
                new = self.layout.held(after, slot)
                x.copy_(torch.where(live.view(-1, *[1] * len(slot.sizes)), new, x) if place.on_device else new)
        return logits

    def prefill(self, tokens: Tensor, end: int, rows: Tensor, cache: Sequence[Tensor]) -> None:
        """Takes in the [1, n] tokens before position `end`. Nothing uses their logits, so none are computed."""
        # The loop never gives a smaller end. With this every pair of the two sizes runs, so one variant serves all.
        end = torch.sym_max(end, tokens.shape[1])
        self._advance(tokens.long(), Place(end - tokens.shape[1], end), rows, cache)

    def next_logits(self, rows: Tensor, cache: Sequence[Tensor]) -> Tensor:
        place = Place(rows[:, _choose.POSITION, None].clone(), self._length(cache, cross=False))
        return self._advance(rows[:, _choose.TOKEN, None].clone(), place, rows, cache).float()

    def encode(self, source: Tensor, cache: Sequence[Tensor]) -> None:
        """The decoder's first step makes the keys and values of the encoder's result. All else of it is dead code."""
        assert self.source is not None
        own = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
        token = torch.zeros(1, 1, dtype=torch.int64, device=source.device)
        with attending(Place(0, 1), self.max_length, None):
            plain_call(self.model, token, source, past_key_values=own)
        for x, slot in zip(cache, self.layout.slots):
            if slot.cross:
                new = self.layout.held(own, slot)
                x.narrow(2, 0, new.shape[2]).copy_(new)

    def entries(self) -> dict[str, Callable[..., Any]]:
        """Export names the weights after the module that a function refers to, so each mentions the model."""
        model = self.model

        def prefill(tokens: Tensor, end: int, rows: Tensor, cache: list[Tensor]) -> None:
            dataclasses.replace(self, model=model).prefill(tokens, end, rows, cache)

        def decode(
            rows: Tensor, reals: Tensor, integers: Tensor, flags: Tensor, seen: Tensor, cache: list[Tensor]
        ) -> tuple[Tensor, Tensor]:
            logits = dataclasses.replace(self, model=model).next_logits(rows, cache)
            return _choose.choose(logits, rows, reals, integers, flags, seen), logits

        def encode(source: Tensor, cache: list[Tensor]) -> None:
            dataclasses.replace(self, model=model).encode(source, cache)

        entries: dict[str, Callable[..., Any]] = {"prefill": prefill, "decode": decode}
        if self.source:
            entries["encode"] = encode
        return entries

    def empty_cache(self, rows: int, length: int, source_length: int | None) -> list[Tensor]:
        sizes = self.layout.sizes(length, source_length)
        return [
            torch.zeros(rows, *each, dtype=slot.dtype, device=self.model.device)
            for slot, each in zip(self.layout.slots, sizes)
        ]
