"""The contenders of generation.py: Ingot's loop, and Inductor's step in a graph that feeds itself its token."""

from __future__ import annotations

import dataclasses
import functools
import gc
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import stock_models
import torch
from contender import Place, synchronize, use_caches
from graphs import Graph
from settings import switches
from stock_models import CACHE_LENGTH, PROMPT_LENGTH
from turns import Turns, share_inductors_assembler

import ingot
from ingot._export import packed
from ingot._torch.subclasses import plain_parts

# Each is its changes to Llama-3.2-1B's config.
MODELS: dict[str, dict[str, Any]] = {
    "llama-1b": {},
    "llama-8b": {
        "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "head_dim": 128,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "llama3", "rope_theta": 500_000.0, "factor": 8.0, "low_freq_factor": 1.0,
            "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
        },
    },
    "rehearsal": {
        "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "bos_token_id": 1, "eos_token_id": 2,
    },
}  # fmt: skip
FIRST, SAMPLED, GREEDY = MEASURES = ("first token", "sampled", "greedy")
NEW_TOKENS = 64
TEMPERATURE, TOP_K, TOP_P = 0.8, 50, 0.9
_TOLERANCE, _CALLS = 0.1, 3

Replies = list[list[int]]


@dataclasses.dataclass(frozen=True)
class Case:
    """`settings` are Inductor's."""

    model: str
    contender: str
    weights: str
    batch: int
    measures: Sequence[str] = MEASURES
    settings: Sequence[str] = ()
    profile: bool = False

    @property
    def label(self) -> str:
        torchao = "torchao " if self.contender == "Inductor" and self.weights != "bf16" else ""
        return f"{self.contender}, {torchao}{self.weights}"


class IngotLoop:
    """`model` is the eager model with the same rounded weights."""

    def __init__(self, case: Case, model: Any, prompts: torch.Tensor, folder: Path) -> None:
        kind, path = None if case.weights == "bf16" else case.weights, folder / f"{case.weights}-{case.batch}.ingot"
        target = "sm_{}{}".format(*torch.cuda.get_device_capability()) if prompts.is_cuda else "cpu"
        print(ingot.lm.export(model, path, CACHE_LENGTH, case.batch, quantize=kind, targets=[target]), flush=True)
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        spans = (tensor["data_offsets"] for name, tensor in header.items() if not name.startswith("__"))
        unread = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
        self.weight_bytes = sum(end - start for start, end in spans) - unread
        self._lm, self._prompts = ingot.lm.load(path, str(prompts.device)), prompts.tolist()
        path.unlink()
        self.model = packed.prepare(model, kind, finer=["lm_head"]).model

    def run(self, measure: str) -> Replies:
        """All but the first token's find their prompts in the cache."""
        if measure == FIRST:
            self._lm.reset()
        sampling = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P} if measure == SAMPLED else {}
        return self._lm.generate(self._prompts, 1 if measure == FIRST else NEW_TOKENS, stop_tokens=[], **sampling)

    def last_logits(self, replies: Replies) -> torch.Tensor:
        return torch.from_numpy(self._lm.logits([[*a, *b[:-1]] for a, b in zip(self._prompts, replies)]))


def _with_torchao(model: Any, weights: str) -> None:
    import torchao.quantization as q

    configs = {
        "int8": lambda: q.Int8WeightOnlyConfig(version=2),
        "fp8": q.Float8WeightOnlyConfig,
        "int4": lambda: q.Int4WeightOnlyConfig(group_size=64, int4_packing_format="tile_packed_to_4d"),
    }
    q.quantize_(model, configs[weights]())


def _sample(logits: torch.Tensor) -> torch.Tensor:
    values, order = (logits.float() / TEMPERATURE).topk(TOP_K)
    chances = values.softmax(1)
    kept = chances * (chances.cumsum(1) - chances < TOP_P)
    return order.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(1, True))


class InductorLoop:
    """The host queues a graph for each token, and waits only for the last. It looks for no stop token."""

    def __init__(self, case: Case, model: Any, prompts: torch.Tensor, folder: Path) -> None:
        import transformers

        if case.weights != "bf16":
            _with_torchao(model, case.weights)
        self.model, self._prompts = model, prompts
        linear = (module.weight for module in model.modules() if isinstance(module, torch.nn.Linear))
        self.weight_bytes = sum(part.nbytes for weight in linear for _, part in plain_parts("", weight))
        self._cache = transformers.StaticCache(model.config, max_cache_len=CACHE_LENGTH)
        self._token, self._position = prompts[:, -1:].clone(), prompts.new_full((), PROMPT_LENGTH - 1)
        self._replies = prompts.new_zeros(case.batch, CACHE_LENGTH)
        model(prompts, past_key_values=self._cache, logits_to_keep=1)
        # Freezing could fold the unpacking of a weight, and leave a bf16 one.
        with torch._inductor.config.patch(switches(case.settings) | {"freezing": case.weights == "bf16"}):
            logits, advance = (torch.compile(each, dynamic=False) for each in (self._logits, self._advance))

            def step(sampled: bool, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
                advance(found := logits(tokens, position), sampled)
                return found

            given = {FIRST: (prompts, prompts.new_zeros(()))}
            self._graphs = {
                measure: Graph(
                    functools.partial(step, measure == SAMPLED), given.get(measure, (self._token, self._position))
                )
                for measure in case.measures
            }

    def _logits(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        for layer in self._cache.layers:
            layer.cumulative_length.copy_(position)
        return self.model(tokens, past_key_values=self._cache, use_cache=True, logits_to_keep=1).logits[:, -1]

    def _advance(self, logits: torch.Tensor, sampled: bool) -> None:
        token = _sample(logits) if sampled else logits.argmax(1, True)
        self._token.copy_(token)
        self._replies.index_copy_(1, self._position.add_(1)[None], token)

    def run(self, measure: str) -> Replies:
        self._token.copy_(self._prompts[:, -1:])
        self._position.fill_(PROMPT_LENGTH - 1)
        for _ in range(count := 1 if measure == FIRST else NEW_TOKENS):
            self._last = self._graphs[measure].replay()
        return self._replies[:, PROMPT_LENGTH : PROMPT_LENGTH + count].tolist()

    def last_logits(self, replies: Replies) -> torch.Tensor:
        return self._last


LOOPS: dict[str, Callable[..., IngotLoop | InductorLoop]] = {"Ingot": IngotLoop, "Inductor": InductorLoop}


class Generator:
    """What runs in a worker, with the methods that `race` calls. A row's name starts with its measure."""

    def __init__(self, place: Place, case: Case) -> None:
        self._place, self._case, self._turns = place, case, Turns(place.lock, clock=place.clock)
        self._turns.cover_tuners()
        use_caches((place.caches or place.folder) / case.contender)
        if case.contender == "Inductor":
            share_inductors_assembler()
            torch._inductor.config.compile_threads = 5
            os.nice(12)

    def prepare(self) -> dict[str, Any]:
        case, device, began = self._case, self._place.device, self._place.clock()
        torch.manual_seed(0)
        with torch.device(device):
            model = stock_models.llama(**MODELS[case.model]).requires_grad_(False)
        config = model.config
        self._prompts = torch.randint(config.vocab_size, (case.batch, PROMPT_LENGTH)).to(device)
        self._loop = LOOPS[case.contender](case, model, self._prompts, self._place.files(case.model))
        del model
        gc.collect()
        torch.cuda.empty_cache()
        synchronize()
        each = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        read = self._loop.weight_bytes + each * case.batch * (PROMPT_LENGTH + NEW_TOKENS // 2)
        seconds = self._place.clock() - began - self._turns.waited
        return {"labels": [case.label], "took": {"wall s": seconds, "step bytes": read, "settings": case.settings}}

    def begin(self, row: str) -> None:
        self._turns.held, self._measure = True, row.partition(",")[0]
        for _ in range(_CALLS):
            self._loop.run(self._measure)

    def turn(self, label: str, row: str) -> list[float]:
        """Microseconds for a step: from a call until the host has all its tokens, over their number in a reply."""
        times = []
        for _ in range(_CALLS):
            began = time.perf_counter()
            self._replies = self._loop.run(self._measure)
            times.append((time.perf_counter() - began) * 1e6 / len(self._replies[0]))
        return times

    def error(self, label: str, row: str) -> float:
        """Of the last timed step's logits, against the eager model's on each whole sequence."""
        tokens = torch.cat([self._prompts, self._prompts.new_tensor(self._replies)], 1)[:, :-1]
        expected = self._loop.model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1].float().cpu()
        error = float((self._loop.last_logits(self._replies).float().cpu() - expected).norm() / expected.norm())
        if not error <= _TOLERANCE:
            raise ValueError(f"wrong results: a relative error of {error:.3g}")
        if self._case.profile and self._measure == GREEDY:
            self._profile(f"{self._case.model}, {label}, {row}")
        return error

    def _profile(self, title: str) -> None:
        with torch.profiler.profile() as profiler:
            self._loop.run(GREEDY)
        lines = [
            f"{event.self_device_time_total / NEW_TOKENS:8.1f} µs {event.count / NEW_TOKENS:6.1f} x {event.key[:80]}"
            for event in sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total)
            if event.self_device_time_total
        ]
        print(f"A step of {title}", *lines, sep="\n", flush=True)
