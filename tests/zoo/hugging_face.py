"""The architectures of `transformers`: its causal language models, and the base model of every other."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import transformers
import transformers.modeling_layers  # Every model imports it, which takes a second.
from transformers.models.auto import modeling_auto

from zoo import arguments, shrink
from zoo.check import Case, built, spread

# The range of lengths starts at the first of these that the model takes in eager.
_SHORTEST = (2, 5)
_SIZES = ((2, 13), (3, 48), (1, 5))


def _cases(model: Any, only: tuple[str, ...], shortest: int) -> Iterator[Case]:
    """From all the arguments that the model takes, down to its main one."""
    taken = inspect.signature(model.forward).parameters
    forms = arguments.forms(model.config, only or taken, shortest)
    fixed = {"use_cache": False} if "use_cache" in taken or only or arguments.has_cache(model.config) else {}
    for count in range(len(forms), 0, -1):
        for names in itertools.combinations(forms, count):
            for chosen in itertools.product(*(forms[name] for name in names)):
                makers = {name: maker for name, (maker, _) in zip(names, chosen)}

                def inputs(batch: int, length: int, makers: dict[str, arguments.Maker] = makers) -> dict[str, Any]:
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
                model(**cases[0].inputs(*_SIZES[-1]))
                model(**cases[0].inputs(*_SIZES[0]))
            except Exception as error:
                errors.append(error)
            else:
                case = cases[0] if _runs(cases[0], _SHORTEST[0]) else cases[1]
                return spread(case) if hasattr(model.config, "num_queries") else case
    raise errors[0] if errors else TypeError("it takes no tokens, images or sound")


def causal() -> dict[str, Callable[[], Case]]:
    make = functools.partial(_first_that_runs, transformers.AutoModelForCausalLM, ("input_ids",))
    return {name: functools.partial(make, name) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}


def others() -> dict[str, Callable[[], Case]]:
    names = modeling_auto.MODEL_MAPPING_NAMES.keys() - modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    return {name: functools.partial(_first_that_runs, transformers.AutoModel, (), name) for name in names}
