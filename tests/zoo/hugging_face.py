"""The architectures of `transformers`: its causal language models, and the base model of every other."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
import transformers.modeling_layers  # Every model imports it, which takes a second.
from torch.export import Dim
from transformers.models.auto import modeling_auto

from zoo import shrink
from zoo.check import Case, built

_BATCH = Dim("batch", min=1, max=4)
# The range of lengths starts at the first of these that the model takes in eager.
_SHORTEST = (2, 5)
_SIZES = ((2, 13), (3, 48), (1, 5))
_SAMPLES = 160
Maker = Callable[[int, int], torch.Tensor]


def _ids(batch: int, length: int) -> torch.Tensor:
    return torch.randint(3, shrink.VOCABULARY - 6, (batch, length))


def _field(config: Any, names: str, default: Any) -> Any:
    configs = [config, *(part for part in vars(config).values() if hasattr(part, "sub_configs"))]
    return next((getattr(c, name) for c in configs for name in names.split() if getattr(c, name, None)), default)


def _arguments(config: Any, shortest: int) -> dict[str, list[tuple[Maker, dict[int, Any]]]]:
    """The forms that each argument may have, with their dynamic axes."""
    side, channels = _field(config, "image_size", 64), _field(config, "num_channels", 3)
    image = (side, side) if isinstance(side, int) else tuple(side)
    bins, frames = (
        _field(config, "num_mel_bins input_feat_per_channel feature_size", 80),
        _field(config, "num_frames", 2),
    )
    batch, both = {0: _BATCH}, {0: _BATCH, 1: Dim("length", min=shortest, max=64)}
    sound = Dim("frames", min=5, max=64) * _SAMPLES
    return {
        "input_ids": [(_ids, both)],
        "decoder_input_ids": [(_ids, both)],
        "pixel_values": [
            (lambda b, n: torch.randn(b, channels, *image), batch),
            (lambda b, n: torch.randn(b, frames, channels, *image), batch),
        ],
        "input_values": [
            (lambda b, n: torch.randn(b, n * _SAMPLES), {0: _BATCH, 1: sound}),
            (lambda b, n: torch.randn(b, 1, n * _SAMPLES), {0: _BATCH, 2: sound}),
            (lambda b, n: torch.randn(b, _field(config, "max_length", 1), bins), batch),
        ],
        "input_features": [
            (lambda b, n: torch.randn(b, n, bins), both),
            (lambda b, n: torch.randn(b, bins, 2 * _field(config, "max_source_positions", 1)), batch),
        ],
    }


def _cases(model: Any, only: tuple[str, ...], shortest: int) -> Iterator[Case]:
    """From all the arguments that the model takes, down to its main one."""
    taken = inspect.signature(model.forward).parameters
    forms = {name: found for name, found in _arguments(model.config, shortest).items() if name in (only or taken)}
    fixed = {"use_cache": False} if "use_cache" in taken or only or _field(model.config, "use_cache", False) else {}
    for count in range(len(forms), 0, -1):
        for names in itertools.combinations(forms, count):
            for chosen in itertools.product(*(forms[name] for name in names)):
                makers = {name: maker for name, (maker, _) in zip(names, chosen)}

                def inputs(batch: int, length: int, makers: dict[str, Maker] = makers) -> dict[str, Any]:
                    return {name: make(batch, length) for name, make in makers.items()} | fixed

                yield Case(model, inputs, {name: axes for name, (_, axes) in zip(names, chosen)}, _SIZES)


def _runs(case: Case, length: int) -> bool:
    try:
        case.model(**case.inputs(2, length))
    except Exception:
        return False
    return True


def _first_that_runs(auto: Any, only: tuple[str, ...], name: str) -> Case:
    transformers.logging.set_verbosity_error()
    errors: list[Exception] = []
    for config in shrink.attempts(transformers.CONFIG_MAPPING[name]):
        try:
            model = built(lambda config=config: auto.from_config(config()))
        except Exception as error:
            errors.append(error)
            continue
        for cases in zip(*(_cases(model, only, shortest) for shortest in _SHORTEST), strict=True):
            try:
                model(**cases[0].inputs(*_SIZES[0]))
            except Exception as error:
                errors.append(error)
            else:
                return cases[0] if _runs(cases[0], _SHORTEST[0]) else cases[1]
    raise errors[0] if errors else TypeError("it takes no tokens, images or sound")


def causal() -> dict[str, Callable[[], Case]]:
    make = functools.partial(_first_that_runs, transformers.AutoModelForCausalLM, ("input_ids",))
    return {name: functools.partial(make, name) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}


def others() -> dict[str, Callable[[], Case]]:
    names = modeling_auto.MODEL_MAPPING_NAMES.keys() - modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    return {name: functools.partial(_first_that_runs, transformers.AutoModel, (), name) for name in names}
