"""Loading a language model's package and generating from it. Needs no PyTorch."""

import functools
import json
import threading
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy
from numpy.typing import NDArray

from ingot import _core
from ingot import model as packages
from ingot.errors import InputError
from ingot.lm._arguments import options_of, prompts_of
from ingot.lm._tokenizer import Tokenizer

_FINISHES: tuple[Literal["stop", "length"] | None, ...] = (None, "stop", "length")


class Token(NamedTuple):
    """A new token of the prompt with that index. `finish` says why it is the prompt's last, if it is."""

    prompt: int
    id: int
    finish: Literal["stop", "length"] | None


class LanguageModel:
    """A loaded package and one cache. `ingot.lm.load` makes one. Calls from several threads take turns.

    A prompt is always a whole sequence. Where it starts with tokens that are still in the cache, as the next turn of a
    conversation does, only the rest is computed.
    """

    def __init__(self, package: packages.Model) -> None:
        self._package = package
        self._loop = _core.Generator(package._runtime)
        self._description = json.loads(package.data("lm.json"))
        self._lock = threading.Lock()
        self._turn: object = None

    def __repr__(self) -> str:
        return f"<ingot.lm.LanguageModel on {self.device}, max_length {self.max_length}, max_batch {self.max_batch}>"

    @property
    def device(self) -> str:
        return self._package.device

    @property
    def max_length(self) -> int:
        """The most tokens in a prompt and its new tokens together."""
        return self._description["max_length"]

    @property
    def max_batch(self) -> int:
        """How many prompts run at once. More take turns."""
        return self._description["max_batch"]

    @property
    def vocabulary(self) -> int:
        """How many ids there are."""
        return self._description["vocabulary"]

    @property
    def settings(self) -> dict[str, Any]:
        """The checkpoint's generation settings, which stand for the options that are None."""
        names = ("temperature", "top_k", "top_p", "repetition_penalty", "stop_tokens")
        return {name: self._description["generation"][name] for name in names}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The one that the package carries."""
        return Tokenizer(self._package)

    def _start(self, prompts: Any, decoder_prompts: Any, count: Any, temperature: Any, *others: Any) -> int:
        given = prompts_of(prompts, decoder_prompts, self._description["source"])
        options = options_of(count, self.settings["temperature"] if temperature is None else temperature, *others)
        self._loop.start(self._package._runtime, given, *options)
        self._turn = object()
        return len(given)

    def generate(
        self, prompts: Any, max_new_tokens: int | None = 64, temperature: float | None = 0, *,
        top_k: int | None = None, top_p: float | None = None, repetition_penalty: float | None = None,
        seed: int | None = None, stop_tokens: Sequence[int] | None = None, decoder_prompts: Any = None,
    ) -> list[list[int]]:  # fmt: skip
        """For each prompt, the new ids, its stop token too. An option that is None is as the checkpoint says.

        Args:
            prompts: Lists of token ids, of any lengths. An encoder reads these, or arrays of features.
            max_new_tokens: For each prompt, which must leave room for them. None is all that fit.
            temperature: 0 takes the likeliest token.
            top_k: Sample from so many of the likeliest tokens; 0 for all.
            top_p: Sample from the fewest likeliest that hold this share of those tokens' probability.
            repetition_penalty: Makes the tokens that a sequence already has less likely; 1 for none.
            seed: Makes sampling repeatable. By default it comes from the system's entropy.
            stop_tokens: The ids that end a sequence.
            decoder_prompts: For an encoder-decoder, the ids with which each output starts.
        """
        with self._lock:
            sampling = temperature, top_k, top_p, repetition_penalty, seed, stop_tokens
            return self._loop.rest(self._start(prompts, decoder_prompts, max_new_tokens, *sampling))

    def stream(
        self, prompts: Any, max_new_tokens: int | None = 64, temperature: float | None = 0, *,
        top_k: int | None = None, top_p: float | None = None, repetition_penalty: float | None = None,
        seed: int | None = None, stop_tokens: Sequence[int] | None = None, decoder_prompts: Any = None,
    ) -> Generator[Token, None, None]:  # fmt: skip
        """As `generate`, but gives each token as it comes. To cancel, stop reading. The next call ends the stream."""
        with self._lock:
            sampling = temperature, top_k, top_p, repetition_penalty, seed, stop_tokens
            self._start(prompts, decoder_prompts, max_new_tokens, *sampling)
            return self._tokens(self._turn)

    def _tokens(self, turn: object) -> Generator[Token, None, None]:
        while True:
            with self._lock:
                if self._turn is not turn:
                    raise InputError("a later call has ended this stream; give each conversation its own new_cache()")
                found = self._loop.next()
            if found is None:
                return
            yield Token(found[0], found[1], _FINISHES[found[2]])

    def cancel(self) -> None:
        """From any thread: ends the generation that is running, which gives the tokens that it has so far."""
        self._loop.cancel()

    def chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None, **options: Any
    ) -> Generator[str, None, None]:
        """The reply to the messages, in pieces of text as they come.

        `variables` go to the chat template, and `options` to `stream`. By default the reply may fill the cache, and is
        sampled as the checkpoint says.
        """
        stops = [*self.settings["stop_tokens"], *self.tokenizer.end_tokens(self.vocabulary)]
        options = {"max_new_tokens": None, "temperature": None, "stop_tokens": stops, **options}
        tokens = self.stream([self.tokenizer.encode_chat(messages, **(variables or {}))], **options)
        return self.tokenizer.decode_stream(token.id for token in tokens if token.finish != "stop")

    def logits(self, prompts: Any, *, decoder_prompts: Any = None) -> NDArray[numpy.float32]:
        """The model's logits for the token after each prompt: [prompts, vocabulary]."""
        given = prompts_of(prompts, decoder_prompts, self._description["source"])
        found = numpy.empty((len(given), self.vocabulary), numpy.float32)
        with self._lock:
            self._loop.logits(given, found)
            self._turn = None
        return found

    def new_cache(self) -> "LanguageModel":
        """A model that shares this one's weights, and has an empty cache of its own."""
        return LanguageModel(self._package)

    def reset(self) -> None:
        """Forgets what the cache holds. No result depends on that, beyond rounding."""
        with self._lock:
            self._loop.reset()
            self._turn = None

    def update_weights(self, weights: Mapping[str, Any] | packages.Path | Sequence[packages.Path]) -> None:
        """As `ingot.Model.update_weights`. Every cache then forgets what it computed with the old weights."""
        self._package.update_weights(weights)

    def stats(self) -> dict[str, int]:
        """Those of `ingot.Model.stats`, this cache's bytes, and its tokens: reused, prefilled and generated."""
        with self._lock:
            return self._package.stats() | self._loop.counts()


def load(path: packages.Path, device: Any = None, **options: Any) -> LanguageModel:
    """Loads a package that `ingot.lm.export` wrote. The arguments are those of `ingot.load`."""
    return LanguageModel(packages.load(path, device, **options))
