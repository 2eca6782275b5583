"""`python -m ingot chat`: each line of the input is a message, and each reply goes to the output as it comes."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Any

from ingot.errors import InputError
from ingot.lm._model import LanguageModel

_RESET = "/reset"


def _lines(prompt: str) -> Iterator[str]:
    # A line in another encoding is then refused by itself, and does not end the chat.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    while True:
        try:
            # Some editors start a file with a byte order mark.
            line = input(prompt).removeprefix("\ufeff").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line:
            yield line


def _printed(pieces: Iterator[str]) -> str:
    """Ctrl-C ends the reply, and the conversation keeps what has come."""
    text = ""
    with contextlib.suppress(KeyboardInterrupt):
        for piece in pieces:
            text += piece
            print(piece, end="", flush=True)
    print(flush=True)
    return text


def _continuation(lm: LanguageModel, text: str, **options: Any) -> Iterator[str]:
    tokens = lm.stream([lm.tokenizer.encode(text)], **{"max_new_tokens": None, "temperature": None, **options})
    return lm.tokenizer.decode_stream(token.id for token in tokens if token.finish != "stop")


def _note_idle_options(lm: LanguageModel, options: dict[str, Any]) -> None:
    idle = [f"--{name.replace('_', '-')}" for name in ("top_k", "top_p", "seed") if name in options]
    if idle and "temperature" not in options and lm.settings["temperature"] == 0:
        print(f"ingot: this checkpoint does not sample, so give --temperature with {idle[0]}", file=sys.stderr)


def _tokens_so_far(lm: LanguageModel) -> int:
    """In all the prompts and replies."""
    counts = lm.stats()
    return sum(counts[f"{kind}_tokens"] for kind in ("reused", "prefilled", "generated"))


def converse(lm: LanguageModel, system: str | None = None, **options: Any) -> None:
    """A model with no chat template continues each line by itself."""
    if "sizes" in (lm._description["source"] or {}):
        raise InputError("the model reads features, such as a sound's, and not text; give them to generate() in Python")
    chats, interactive = lm.tokenizer.has_chat_template, sys.stdin.isatty()
    if system is not None and not chats:
        raise InputError("--system: the model has no chat template")
    lm.generate([], **options)
    _note_idle_options(lm, options)
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
        doing = f"{_RESET} starts again" if chats else "The model has no chat template, so it continues each line"
        print(f"{doing}. Ctrl-C ends a reply, and Ctrl-D the chat.", file=sys.stderr)
    first = [] if system is None else [{"role": "system", "content": system}]
    messages, refused = first, 0
    for line in _lines("> " if interactive else ""):
        if line == _RESET:
            messages = first
            continue
        asked, before = [*messages, {"role": "user", "content": line}], _tokens_so_far(lm)
        try:
            pieces = lm.chat(asked, **options) if chats else _continuation(lm, line, **options)
        except InputError as error:
            advice = f"; the conversation is as it was, and {_RESET} starts again" if messages != first else ""
            print(f"ingot: {error}{advice}", file=sys.stderr)
            refused += 1
            continue
        reply = _printed(pieces)
        if _tokens_so_far(lm) - before == lm.max_length:
            advice = f"; {_RESET} starts again" if chats else ""
            print(f"ingot: the reply ends at the package's max_length of {lm.max_length}{advice}", file=sys.stderr)
        messages = [*asked, {"role": "assistant", "content": reply}] if chats else first
    if refused and not interactive:
        raise InputError(f"{refused} of the lines got no reply")
