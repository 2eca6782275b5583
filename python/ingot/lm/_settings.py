"""A checkpoint's generation settings and its tokenizer, as the data that a package carries."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import tokenizers
import transformers

from ingot.errors import ExportError

# Settings that would give other tokens, and that the loop lacks, each with the value that does nothing.
_ABSENT: dict[str, object] = {
    "num_beams": 1, "penalty_alpha": 0, "dola_layers": None, "guidance_scale": 1, "min_length": 0, "min_new_tokens": 0,
    "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "bad_words_ids": [],
    "sequence_bias": [], "forced_bos_token_id": None, "forced_eos_token_id": None, "stop_strings": [],
    "exponential_decay_length_penalty": None, "watermarking_config": None,
    "min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0,
}  # fmt: skip
_SERVED = (
    "do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "eos_token_id", "suppress_tokens",
    "begin_suppress_tokens", "decoder_start_token_id", "bos_token_id", "forced_decoder_ids",
)  # fmt: skip


def _start_tokens(settings: dict[str, Any]) -> list[int]:
    """Empty where the checkpoint leaves one of the first tokens open, as a speech model does its language."""
    first = settings["decoder_start_token_id"]
    forced = {0: settings["bos_token_id"] if first is None else first, **dict(settings["forced_decoder_ids"] or ())}
    tokens = [forced.get(position) for position in range(max(forced) + 1)]
    return tokens if all(isinstance(token, int) for token in tokens) else []  # type: ignore[return-value]


def _number(settings: dict[str, Any], name: str, default: float, holds: Any) -> Any:
    value = default if settings[name] is None else settings[name]
    if not isinstance(value, int | float) or not holds(value):
        raise ExportError(f"the generation setting {name} cannot be {value!r}")
    return value


def generation_of(model: Any, changes: Mapping[str, Any] | None, vocabulary: int) -> dict[str, Any]:
    settings: dict[str, Any] = {name: getattr(model.generation_config, name, None) for name in (*_ABSENT, *_SERVED)}
    if unknown := [name for name in changes or {} if name not in settings]:
        raise ExportError(f"generation: expected some of {', '.join(_SERVED)}, got {unknown[0]!r}")
    settings |= changes or {}
    if (changes or {}).get("temperature") and not settings["do_sample"]:
        raise ExportError(
            "generation: a temperature does nothing while do_sample is off. Turn that on too, with "
            "generation={'do_sample': True, ...}, or on the command line --generation do_sample=true"
        )
    if absent := [name for name, idle in _ABSENT.items() if settings[name] not in (None, idle)]:
        raise ExportError(
            f"the checkpoint generates with {', '.join(f'{name}={settings[name]!r}' for name in absent)}, which the "
            f"loop lacks, so its tokens would differ. To generate without, pass generation={dict.fromkeys(absent)}, "
            f"or on the command line {' '.join(f'--generation {name}=null' for name in absent)}"
        )

    def ids(name: str) -> list[int]:
        """An id outside the vocabulary is never chosen anyway."""
        given = [settings[name]] if isinstance(settings[name], int) else settings[name] or []
        return [int(each) for each in given if 0 <= each < vocabulary]

    starts = _start_tokens(settings) if model.config.is_encoder_decoder else []
    return {
        "temperature": _number(settings, "temperature", 1, lambda x: 0 <= x <= 1e20) if settings["do_sample"] else 0,
        "top_k": max(int(_number(settings, "top_k", 0, lambda x: x % 1 == 0)), 0),
        "top_p": _number(settings, "top_p", 1, lambda x: 0 < x <= 1),
        "repetition_penalty": _number(settings, "repetition_penalty", 1, lambda x: 1e-20 <= x <= 1e20),
        "stop_tokens": ids("eos_token_id"),
        "suppressed": ids("suppress_tokens"),
        "suppressed_first": ids("begin_suppress_tokens"),
        "start_tokens": starts if all(0 <= each < vocabulary for each in starts) else [],
    }


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    if tokenizer is None:
        return {}
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    # A processor holds one.
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, tokenizers.Tokenizer):
        raise ExportError(
            f"tokenizer: expected one that the `tokenizers` library runs, got a {type(tokenizer).__name__}. "
            "A package holds no Python code; leave it out, and give token ids"
        )
    template = getattr(tokenizer, "chat_template", None)
    template = template.get("default") if isinstance(template, Mapping) else template
    files = {
        "tokenizer.json": backend.to_str(),
        "special_tokens.json": json.dumps(getattr(tokenizer, "special_tokens_map", {})),
        "chat_template.jinja": template,
    }
    return {name: text.encode() for name, text in files.items() if text}
