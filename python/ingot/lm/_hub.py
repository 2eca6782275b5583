"""A checkpoint's name or folder as the arguments of `ingot.lm.export`. No code of the checkpoint's is run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from ingot._compiler.triton import targets as known_targets
from ingot.errors import ExportError

_SAFE = {"trust_remote_code": False}


def _class_for(config: Any) -> Any:
    kinds = (
        (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.AutoModelForSeq2SeqLM),
        (transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, transformers.AutoModelForSpeechSeq2Seq),
    )
    found = (kind for configs, kind in kinds if config.is_encoder_decoder and type(config) in configs)
    return next(found, transformers.AutoModelForCausalLM)


def _first_line(error: Exception) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__)


def _check_folder(name: str) -> None:
    """`transformers` would take a mistyped path for a name on the Hub, and object to its spelling."""
    path = Path(name)
    if path.is_file():
        raise ExportError(f"{name} is a file; expected a checkpoint's folder, or its name on the Hugging Face Hub")
    if not name or (not path.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1)):
        raise ExportError(f"there is no folder {name!r}")


def _tokenizer(name: str, *, required: bool) -> Any:
    try:
        found = transformers.AutoTokenizer.from_pretrained(name, **_SAFE)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise ExportError(
            f"cannot load the tokenizer of {name}: {_first_line(error)}\nPass --tokenizer '' to export without one"
        ) from error
    # With no files to read, `transformers` makes one that has only its special tokens.
    if len(found) > len(set(found.all_special_tokens) | set(found.get_added_vocab())) + 1:
        return found
    if required:
        raise ExportError(f"{name} has no tokenizer")
    return None


def arguments_for(name: str, dtype: str | None, tokenizer: str | None, targets: Sequence[str] | None) -> dict[str, Any]:
    for given in (name, tokenizer or name):
        _check_folder(given)
    attached = known_targets.attached()
    here = [device for device, target in attached.items() if targets is None or target.name in targets]
    # The CPU device has no arithmetic in 16 bits, so they would only cost it conversions.
    for_cpu = not attached if targets is None else set(targets) == {"cpu"}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **_SAFE)
        model, loading = _class_for(config).from_pretrained(
            name, dtype=dtype or ("float32" if for_cpu else "auto"), output_loading_info=True, **_SAFE
        )
    except (OSError, ValueError, ImportError) as error:
        raise ExportError(
            f"cannot load {name} as a language model: {_first_line(error)}\n"
            "Check the name or the folder. For a model of your own, give MODULE:FACTORY"
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise ExportError(f"{name} has no weights for {', '.join(missing[:3])}, so they would be random")
    own = tokenizer is None
    return {
        "model": model.to(torch.device(here[0])) if here else model,
        "tokenizer": _tokenizer(tokenizer or name, required=not own) if own or tokenizer else None,
    }
