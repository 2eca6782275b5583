"""What a `transformers` model says of itself: its limits, its inputs and its cache."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ingot._compiler.capture.twin import twin
from ingot.errors import ExportError

_DEFAULT_LENGTH, _DEFAULT_SOURCE_LENGTH = 4096, 1024
_LENGTHS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


@dataclasses.dataclass(frozen=True)
class Source:
    """What an encoder reads: up to `max_length` ids, or features of fixed sizes."""

    max_length: int | None = None
    vocabulary: int = 0
    sizes: tuple[int, ...] = ()

    def example(self, length: int, generator: torch.Generator) -> Tensor:
        if self.max_length is None:
            return torch.randn(1, *self.sizes, generator=generator, device="cpu")
        sizes = 1, min(length, self.max_length)
        return torch.randint(self.vocabulary, sizes, generator=generator, dtype=torch.int32, device="cpu")


def check_kind(model: Any) -> None:
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise ExportError(
            f"expected a transformers model that can generate, as from AutoModelForCausalLM, got a "
            f"{type(model).__name__}; ingot.export takes any other model"
        )
    if len(devices := {str(weight.device) for weight in model.parameters()}) > 1:
        raise ExportError(f"expected a model on one device, got one on {' and '.join(sorted(devices))}")


def cache_name(model: Any) -> str:
    takes = inspect.signature(model.forward).parameters
    if not (names := [name for name in ("cache_params", "past_key_values") if name in takes]):
        raise ExportError(f"{type(model).__name__}.forward takes no cache: neither past_key_values nor cache_params")
    return names[0]


def plain_call(model: Any, tokens: Tensor, source: Tensor | None, **more: Any) -> Any:
    """The model's own call on a whole sequence."""
    given = {"input_ids": tokens}
    if source is not None:
        source = source.to(model.dtype) if source.is_floating_point() else source.long()
        given = {model.main_input_name: source, "decoder_input_ids": tokens}
    return model(**given, **{"use_cache": True, "return_dict": True, **more})


def _configs(model: Any) -> list[Any]:
    held = (getattr(module, "config", None) for module in model.modules())
    return [config for config in held if isinstance(config, transformers.PreTrainedConfig)]


def _rotary_limits(model: Any) -> list[tuple[Any, str | None, int]]:
    """Each rotary table whose frequencies change past some length, with its kind of layer and that length."""
    found = []
    for module in model.modules():
        kinds = getattr(module, "rope_type", {})
        for layers, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind == "longrope":
                parameters = module.config.rope_parameters[layers] if layers else module.config.rope_parameters
                found.append((module, layers, parameters["original_max_position_embeddings"]))
            elif isinstance(kind, str) and "dynamic" in kind:
                found.append((module, layers, module.original_max_seq_len))
    return found


def length_of(name: str, asked: int | None, model: Any, *, encoder: bool = False) -> int:
    """Rotary positions have no last one, though a model may do badly past those that it was trained on."""
    config = model.get_encoder().config if encoder else model.config.get_text_config(decoder=True)
    trained = next(filter(None, (getattr(config, field, None) for field in _LENGTHS[encoder:])), 0)
    changing = min((length for _, _, length in _rotary_limits(model)), default=None)
    if asked is None:
        default = _DEFAULT_SOURCE_LENGTH if encoder else _DEFAULT_LENGTH
        return min(length for length in (default, trained, changing) if length and length > 0)
    if changing is not None and asked > changing:
        raise ExportError(
            f"{name} is {asked}, but past {changing} tokens the model changes its rotary frequencies, and so the keys "
            f"that are already in the cache; export with {name}={changing} or less"
        )
    if 0 < trained < asked and not getattr(config, "rope_parameters", None):
        raise ExportError(f"{name} is {asked}, but the model has only {trained} positions")
    return asked


def source_of(model: Any, max_length: int | None, shape: Sequence[int] | None) -> Source | None:
    config = model.config
    reads_ids = model.main_input_name == "input_ids"
    if max_length is not None and not (config.is_encoder_decoder and reads_ids):
        raise ExportError("max_source_length is for a model whose encoder reads token ids")
    if shape is not None and not (config.is_encoder_decoder and not reads_ids):
        raise ExportError("source_shape is for a model whose encoder reads features")
    if not config.is_encoder_decoder:
        return None
    if reads_ids:
        length = length_of("max_source_length", max_length, model, encoder=True)
        return Source(length, model.get_input_embeddings().num_embeddings)
    if shape is None and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # Such a spectrogram has two frames for each of the encoder's positions.
        shape = config.num_mel_bins, 2 * config.max_source_positions
    if shape is None:
        raise ExportError(f"the encoder reads {model.main_input_name}; give the shape of one as source_shape")
    return Source(sizes=tuple(shape))


def with_attention(model: Any, name: str) -> Any:
    """A copy for inference that shares the model's weights, and uses that attention."""
    copy = twin(model).eval()
    for config in _configs(copy):
        config._attn_implementation = name
    return copy


def make_static(model: Any) -> None:
    """Has a copy take no Python branch on a tensor's value, since that would put the host between two tokens."""
    for config in _configs(model):
        config._experts_implementation = "grouped_mm"
    for module, layers, _ in _rotary_limits(model):
        module.rope_type = module.rope_type | {layers: "default"} if layers else "default"
        # A long call before export may have left other frequencies.
        prefix = f"{layers}_" if layers else ""
        setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
