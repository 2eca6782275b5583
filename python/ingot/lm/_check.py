"""Compares the loop's logits with those of the model's own call on each whole sequence.

The same sequences go through the entries in eager, before anything is compiled, and then through the package.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ingot.errors import ExportError
from ingot.lm._checkpoint import plain_call
from ingot.lm._model import LanguageModel
from ingot.lm._steps import Steps

_LENGTHS, _SOURCE_LENGTHS = (21, 12), (5, 9)
# The last few tokens of each sequence are decoded, and the others come in chunks that end here.
_DECODED, _FIRST_CHUNK = 4, 3
# Of the model's own change when its embeddings change by about a rounding.
_ALLOWANCE = 8


@dataclasses.dataclass(frozen=True)
class Difference:
    largest: float
    relative: float
    is_rounding: bool


def _finite(logits: Tensor) -> Tensor:
    return logits.where(logits.isfinite(), torch.nan)


def _relative(got: Tensor, expected: Tensor) -> Tensor:
    """For each position. A logit that the model sets to minus infinity must be that."""
    finite = expected.isfinite()
    difference = torch.where(got == expected, 0, got - expected).nan_to_num(torch.inf, torch.inf, torch.inf)
    return difference.norm(dim=-1) / expected.where(finite, 0).norm(dim=-1).clamp(min=1e-30)


class Trial:
    def __init__(self, reference: Any, steps: Steps, vocabulary: int, max_batch: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self._steps, source = steps, steps.source
        # A model with an encoder takes one position for its whole batch.
        lengths = [min(_LENGTHS[0] if source else n, steps.max_length) for n in _LENGTHS[:max_batch]]
        # The last ids often stand for images and the like.
        self._tokens = [torch.randint(min(vocabulary, 8192), (n,), generator=generator, device="cpu") for n in lengths]
        self._sources = [source.example(n, generator) if source else None for n in _SOURCE_LENGTHS[:max_batch]]
        self._decoded = min(_DECODED, *lengths)
        self.expected = self.logits_of(reference)
        if self.expected.isnan().any():
            raise ExportError("the model itself gives NaN logits; a float16 model may have overflowed")
        # A GPU's float32 matmuls may round to TF32.
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        nudge = max(torch.finfo(reference.dtype).eps, 1e-3 if tf32 else 1e-5)

        def nudged(module: Any, given: Any, embedded: Tensor) -> Tensor:
            noise = torch.randn(embedded.shape, generator=generator, device="cpu").to(embedded.device)
            return (embedded * (1 + nudge * noise)).to(embedded.dtype)

        with (reference.get_decoder() if source else reference).get_input_embeddings().register_forward_hook(nudged):
            moved = _relative(self.logits_of(reference), self.expected)
        self._allowed = _ALLOWANCE * max(float(moved.median()), nudge)

    def logits_of(self, model: Any) -> Tensor:
        """[step, sequence, vocabulary], from the model's own call."""
        found = []
        for tokens, source in zip(self._tokens, self._sources):
            given = (None if x is None else x.to(model.device) for x in (tokens[None], source))
            found.append(plain_call(model, *given).logits[0, -self._decoded :].float().cpu())  # type: ignore[arg-type]
        return torch.stack(found, 1)

    def change_from(self, other: Any) -> float:
        """How far the logits are from another model's, of their spread. A shift of all of them would change nothing."""
        own, others = (x - x.nanmean(-1, True) for x in map(_finite, (self.expected, self.logits_of(other))))
        return float(_relative(own.nan_to_num(), others.nan_to_num()).mean())

    def _judge(self, got: Tensor) -> Difference:
        """Rounding can send one token to another expert, so one position may be further off than the others."""
        errors = _relative(got, self.expected).flatten().sort(descending=True).values
        largest = torch.where(got == self.expected, 0, got - self.expected).abs().max()
        return Difference(float(largest), float(errors[0]), bool(errors[min(1, len(errors) - 1)] <= self._allowed))

    def _chunks(self, count: int, chunk: int) -> Iterator[tuple[int, int]]:
        start = 0
        while start < count:
            end = min(start + min(chunk, count if start else _FIRST_CHUNK), count)
            yield start, end
            start = end

    def in_eager(self, chunk: int) -> Difference:
        steps, device = self._steps, self._steps.model.device
        source_length = steps.source.max_length if steps.source else None
        length = min(max(_LENGTHS) + 1, steps.max_length)
        cache = steps.empty_cache(len(self._tokens), length, source_length and min(source_length, 16))

        def rows(left: int) -> Tensor:
            fields = [
                [int(tokens[-left]), len(tokens) - left, 0, len(tokens), 0, 0 if source is None else source.shape[1]]
                for tokens, source in zip(self._tokens, self._sources)
            ]
            return torch.tensor(fields, device=device)

        for row, (tokens, source) in enumerate(zip(self._tokens, self._sources)):
            own = [x[row : row + 1] for x in cache]
            if source is not None:
                steps.encode(source.to(device), own)
            for start, end in self._chunks(len(tokens) - self._decoded, chunk):
                steps.prefill(tokens[None, start:end].to(device), end, rows(1)[row : row + 1], own)
        found = [steps.next_logits(rows(left), cache).cpu() for left in range(self._decoded, 0, -1)]
        return self._judge(torch.stack(found))

    def in_package(self, package: LanguageModel) -> Difference:
        def logits(counts: list[int]) -> Tensor:
            given = [tokens[:count] for tokens, count in zip(self._tokens, counts)]
            sources = [source[0] for source in self._sources if source is not None]
            found = package.logits(sources, decoder_prompts=given) if sources else package.logits(given)
            return torch.from_numpy(found)

        logits([_FIRST_CHUNK] * len(self._tokens))
        counts = ([len(tokens) - left for tokens in self._tokens] for left in reversed(range(self._decoded)))
        return self._judge(torch.stack(list(map(logits, counts))))
