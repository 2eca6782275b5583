"""`ingot.lm.export`: from a `transformers` model to a package that generates tokens."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim

from ingot._compiler.triton import targets as known_targets
from ingot._compiler.triton.targets import Target
from ingot._export import packed
from ingot._export.export import export as export_entries
from ingot._export.publish import Draft
from ingot._export.report import Report
from ingot._torch.graphs import uncompiled
from ingot.errors import Error, ExportError
from ingot.lm import _attention, _checkpoint, _choose, _settings
from ingot.lm._cache import Layout
from ingot.lm._check import Difference, Trial
from ingot.lm._model import load
from ingot.lm._steps import Steps

# As in src/lm/description.cpp.
_MOST_TOKENS, _MOST_ROWS = 1 << 24, 1 << 16
_EXAMPLE_CHUNK = 128
_OPTIONS = ("targets", "tune", "libraries", "weights", "validate", "optimize", "tuning_file", "data")


def _count(name: str, value: Any, least: int, most: int = _MOST_TOKENS) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most):
        raise ExportError(f"{name}: expected a whole number from {least} to {most}, got {value!r}")


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ExportError(f"{what}: {type(error).__name__}: {error}") from error


def _steps_of(reference: Any, max_length: int, source: _checkpoint.Source | None) -> tuple[Steps, int]:
    """With the size of the vocabulary. One call of the model's own shows both."""
    name, device = _checkpoint.cache_name(reference), reference.device
    example = source.example(2, torch.Generator()).to(device) if source else None
    with _blaming("the model fails on a sequence of two tokens"):
        result = _checkpoint.plain_call(reference, torch.zeros(1, 2, dtype=torch.int64, device=device), example)
    model = _checkpoint.with_attention(reference, _attention.NAME)
    _checkpoint.make_static(model)
    width = result.encoder_last_hidden_state.shape[-1] if source else 0
    return Steps(model, Layout(result.get(name)), max_length, source, width), result.logits.shape[-1]


def _chunk_for(trial: Trial, steps: Steps, chunk: int, max_batch: int) -> int:
    """Some recurrent layers start again from nothing when they get several tokens, and so must get one at a time."""
    with _blaming("the model cannot run on a cache of a fixed size"):
        for size in dict.fromkeys([chunk, 1] if steps.layout.recurrent else [chunk]):
            if (difference := trial.in_eager(size)).is_rounding:
                return size
    advice = "; if it takes one position for its whole batch, export it with max_batch=1" if max_batch > 1 else ""
    raise ExportError(
        f"on a cache of a fixed size, the model's logits are off by {difference.relative:.1%} from those of its own "
        f"call on the whole sequence, so the loop cannot serve {type(steps.model).__name__}{advice}"
    )


def _examples(steps: Steps, vocabulary: int, max_batch: int, chunk: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """With the sizes that vary."""
    device, source, length = steps.model.device, steps.source, steps.max_length

    def zeros(*sizes: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.zeros(sizes, dtype=dtype, device=device)

    def up_to(name: str, axis: int, most: int) -> dict[int, Any] | None:
        return {axis: Dim(name, min=1, max=most)} if most > 1 else None

    one = steps.empty_cache(1, length, source.max_length if source else None)
    fixed = [None] * len(one)
    rows = zeros(1, _choose.FIELDS)
    # A decode step is tuned with its cache half full.
    rows[:, _choose.POSITION], rows[:, _choose.END], rows[:, _choose.SOURCE_LENGTH] = length // 2, length // 2 + 1, 1
    settings = torch.tensor([0.0, 1.0, 1.0], dtype=torch.float32, device=device), zeros(2)
    flags, seen = zeros(vocabulary, dtype=torch.uint8), zeros(1, vocabulary, dtype=torch.uint8)
    batch, count = up_to("batch", 0, max_batch), min(chunk, _EXAMPLE_CHUNK)
    examples = {
        "prefill": (zeros(1, count, dtype=torch.int32), min(2 * count, length), rows, one),
        "decode": (rows, *settings, flags, seen, one),
    }
    shapes = {
        "prefill": (up_to("chunk", 1, chunk), Dim("length", min=1, max=length), None, fixed),
        "decode": (batch, None, None, None, batch, [batch] * len(one)),
    }
    if source:
        examples["encode"] = source.example(_EXAMPLE_CHUNK, torch.Generator()).to(device), one
        shapes["encode"] = up_to("source", 1, source.max_length or 1), fixed
    return examples, shapes


def _refuse_reads(plan: dict[str, Any]) -> None:
    steps = (step for entry in plan["entries"] for variant in entry["variants"] for step in variant["steps"])
    if lines := list(dict.fromkeys(step["source"] for step in steps if step["op"] == "read")):
        raise ExportError(
            f"the model's Python uses the value of a tensor, at {', '.join(lines)}. The loop cannot serve that, since "
            "it queues each step before the one before has run"
        )


@dataclasses.dataclass
class _Export:
    steps: Steps
    trial: Trial
    description: dict[str, Any]
    path: str | os.PathLike[str]
    options: dict[str, Any]
    differences: dict[str, Difference] = dataclasses.field(default_factory=dict)

    def _approve(self, draft: Draft, plans: dict[Target, dict[str, Any]]) -> None:
        for target, plan in plans.items():
            _refuse_reads(plan)
            device = known_targets.device_for(target) if self.options.get("validate", True) else None
            # Beside a GPU, the CPU is not worth the wait.
            if device and not (target.is_cpu and self.differences and self.options.get("targets") is None):
                found = self.trial.in_package(load(draft.package, device, weights=draft.weights, map_weights=True))
                if not found.is_rounding:
                    raise ExportError(f"on {device}, the package's logits are {found.relative:.1%} off the model's")
                self.differences[target.name] = found

    def write(self, chunk: int) -> Report:
        description = self.description | {"chunk": chunk}
        examples, shapes = _examples(self.steps, description["vocabulary"], description["max_batch"], chunk)
        data = {**(self.options.get("data") or {}), "lm.json": json.dumps(description).encode()}
        # Made-up rows and caches would mean nothing, so the trial takes the place of export's own validation.
        options: dict[str, Any] = self.options | {"validate": False, "data": data, "_approve": self._approve}
        report = export_entries(self.steps.entries(), examples, self.path, shapes, **options)
        calls = ("prompts in chunks", "decode steps")
        for name, found in self.differences.items():
            report.targets[name] = dataclasses.replace(
                report.targets[name], executed=True, calls=calls, max_error=found.largest, relative_error=found.relative
            )
        return report


def _description(steps: Steps, vocabulary: int, max_batch: int, generation: dict[str, Any]) -> dict[str, Any]:
    source = steps.source
    sizes = steps.layout.sizes(steps.max_length, source.max_length if source else None)
    return {
        "version": 1,
        "vocabulary": vocabulary,
        "max_length": steps.max_length,
        "max_batch": max_batch,
        "cache": [
            {"dtype": str(slot.dtype).removeprefix("torch."), "sizes": each, "recurrent": slot.recurrent}
            for slot, each in zip(steps.layout.slots, sizes)
        ],
        "source": {name: value for name, value in vars(source).items() if value} if source else None,
        "generation": generation,
    }


def export(
    model: Any, path: str | os.PathLike[str], max_length: int | None = None, max_batch: int = 1, tokenizer: Any = None,
    quantize: str | None = None, *, chunk: int = 512, max_source_length: int | None = None,
    source_shape: Sequence[int] | None = None, generation: Mapping[str, Any] | None = None, **options: Any,
) -> Report:  # fmt: skip
    """Compiles a `transformers` model that can generate into a package for `ingot.lm.load`.

    Args:
        model: A causal language model or an encoder-decoder, as it is. It is left unchanged.
        path: Where to write. A failed export leaves an existing file as it was.
        max_length: The most tokens in a sequence. By default 4,096, or fewer if the model has fewer positions.
        max_batch: How many sequences are decoded at once.
        tokenizer: One for the package to carry with its chat template, or its name or folder.
        quantize: "int8", "fp8" or "int4", to quantise the weights of the linear layers.
        chunk: The most tokens of a prompt that one call takes in.
        max_source_length: The most tokens for an encoder, by default 1,024 or all its positions.
        source_shape: For an encoder of features, the shape of those of one prompt, where the config does not tell.
        generation: Changes to the checkpoint's generation settings, by their names in `transformers`.
        options: Those of `ingot.export`, such as `targets`.
    """
    began = time.perf_counter()
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"ingot.lm.export() got an unexpected keyword argument {unknown[0]!r}")
    _count("max_length", max_length, 2)
    _count("max_batch", max_batch or 0, 1, _MOST_ROWS)
    _count("chunk", chunk or 0, 1)
    _count("max_source_length", max_source_length, 1)
    model = uncompiled(model) if isinstance(model, torch.nn.Module) else model
    _checkpoint.check_kind(model)
    files = _settings.tokenizer_files(tokenizer)
    max_length = _checkpoint.length_of("max_length", max_length, model)
    source = _checkpoint.source_of(model, max_source_length, source_shape)
    heads = [name for name, module in model.named_modules() if module is model.get_output_embeddings()]
    prepared = packed.prepare(model, quantize, finer=heads)
    notes, options["data"] = prepared.notes, {**(options.get("data") or {}), **files, **prepared.data}
    with torch.no_grad():
        # Only this attention has all that a model may ask for: `sdpa` drops a cap on the scores.
        reference = _checkpoint.with_attention(prepared.model, "eager")
        steps, vocabulary = _steps_of(reference, max_length, source)
        description = _description(steps, vocabulary, max_batch, _settings.generation_of(model, generation, vocabulary))
        trial = Trial(reference, steps, vocabulary, max_batch)
        if quantize:
            change = trial.change_from(_checkpoint.with_attention(packed.prepare(model, None).model, "eager"))
            notes.append(f"quantize={quantize!r} changed the logits by {change:.2%}, on random tokens")
        size = _chunk_for(trial, steps, min(chunk, max_length), max_batch)
    job = _Export(steps, trial, description, path, options)
    try:
        report = job.write(size)
    except ExportError:
        # A recurrent layer may loop over its tokens in Python, which fixes their number.
        if size == 1 or not steps.layout.recurrent:
            raise
        report = job.write(size := 1)
    if size == 1 < chunk:
        notes.append("prompts are taken in one token at a time, since the model's recurrent layers need that")
    return dataclasses.replace(report, notes=(*report.notes, *notes), seconds=time.perf_counter() - began)
