"""Python's prompts and options in the forms that the loop takes. The loop checks their ranges."""

import contextlib
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy

from ingot.errors import InputError

Prompts = list[tuple[bytes, bytes]]


def _listed(name: str, given: Any, expected: str) -> Sequence[Any]:
    found = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(found, str | bytes) or not isinstance(found, Sequence):
        advice = "; lm.tokenizer.encode gives the ids of a text" if isinstance(found, str) else ""
        raise InputError(f"{name}: expected {expected}, got {type(found).__name__}{advice}")
    return found


def ids_of(name: str, given: Any) -> bytes:
    ids = _listed(name, given, "a list of token ids")
    for at, each in enumerate(ids):
        if isinstance(each, bool) or not isinstance(each, int | numbers.Integral) or not -(2**31) <= int(each) < 2**31:
            raise InputError(f"{name}: expected ids of the vocabulary, got {each!r} at position {at}")
    return numpy.array(ids, numpy.int32).tobytes()


def _features_of(name: str, given: Any, sizes: list[int]) -> bytes:
    try:
        features = numpy.asarray(given.detach().float().cpu() if hasattr(given, "detach") else given, numpy.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: expected an array of features: {error}") from None
    if list(features.shape) != sizes:
        raise InputError(f"{name}: expected features of shape {sizes}, got {list(features.shape)}")
    return features.tobytes()


def prompts_of(prompts: Any, decoder_prompts: Any, source: dict[str, Any] | None) -> Prompts:
    """`source` describes what the model's encoder reads, if it has one."""
    if not getattr(prompts, "shape", None):
        prompts = _listed("prompts", prompts, "a list of prompts")
    named = [(f"prompt {index}", prompt) for index, prompt in enumerate(prompts)]
    if source is None:
        if decoder_prompts is not None:
            raise InputError("decoder_prompts: the model has no encoder, so give all its tokens as the prompts")
        return [(ids_of(*each), b"") for each in named]
    starts = [[]] * len(named) if decoder_prompts is None else _listed("decoder_prompts", decoder_prompts, "a list")
    if len(starts) != len(named):
        raise InputError(f"decoder_prompts: expected one for each of the {len(named)} prompts, got {len(starts)}")
    sources = (_features_of(*each, source["sizes"]) if "sizes" in source else ids_of(*each) for each in named)
    return [(ids_of(f"decoder prompt {i}", start), read) for i, (start, read) in enumerate(zip(starts, sources))]


def whole(name: str, given: Any, least: int, most: float = math.inf) -> int:
    """An element of an array or of a tensor will do."""
    with contextlib.suppress(TypeError):
        if not isinstance(given, bool) and least <= operator.index(given) <= most:
            return operator.index(given)
    bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
    raise InputError(f"{name}: expected a whole number {bounds}, got {given!r}")


def _real(name: str, given: Any, *, zero: bool = False) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or (given == 0 and not zero):
        raise InputError(f"{name}: expected {'a' if zero else 'a positive'} number, got {given!r}")
    try:
        return float(given)
    except OverflowError:
        return math.inf


def options_of(
    max_new_tokens: Any, temperature: Any, top_k: Any, top_p: Any, repetition_penalty: Any, seed: Any, stop_tokens: Any
) -> tuple[int, float, int, float, float, int | None, bytes | None]:
    """As in `ingot_generate_options`, where 0 stands for None."""
    return (
        0 if max_new_tokens is None else min(whole("max_new_tokens", max_new_tokens, 1), 2**63),
        _real("temperature", temperature, zero=True),
        0 if top_k is None else min(whole("top_k", top_k, 0), 2**62) or -1,
        0.0 if top_p is None else _real("top_p", top_p),
        0.0 if repetition_penalty is None else _real("repetition_penalty", repetition_penalty),
        None if seed is None else whole("seed", seed, 0) % 2**64,
        None if stop_tokens is None else ids_of("stop_tokens", stop_tokens),
    )
