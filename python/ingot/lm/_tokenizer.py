"""Text to token ids and back, with the tokenizer and the chat template that a package carries as data."""

import datetime
import functools
import importlib
import json
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

from ingot.errors import InputError, PackageError
from ingot.lm._arguments import whole
from ingot.model import Model

_LAST_ID = 2**31 - 1


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        hint = f"text needs {error.name}: pip install 'torch-ingot[chat]'"
        raise ModuleNotFoundError(hint, name=error.name) from error


def _refuse(message: str) -> None:
    raise InputError(f"the chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which the models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> Any:
    """What checkpoints' templates expect. A template comes with the package, so it runs in a sandbox."""

    class Generation(_library("jinja2.ext").Extension):  # type: ignore[misc]
        """`{% generation %}` marks the assistant's part for training, and changes no text."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = _library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda f: datetime.datetime.now().strftime(f)}
    return environment


class Tokenizer:
    """`LanguageModel.tokenizer` gives one."""

    def __init__(self, package: Model) -> None:
        if not (definition := package.data("tokenizer.json")):
            raise PackageError("the package carries no tokenizer; export it with tokenizer=, or give token ids")
        library = _library("tokenizers")
        try:
            self._backend = library.Tokenizer.from_buffer(definition)
        except ValueError as error:
            raise PackageError(
                f"tokenizers {library.__version__} cannot read the package's tokenizer: {error}"
            ) from None
        # Cutting a prompt short would change the answer silently.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._template = package.data("chat_template.jinja").decode()
        self._special: dict[str, str] = json.loads(package.data("special_tokens.json") or "{}")

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template)

    def end_tokens(self, vocabulary: int) -> list[int]:
        """The tokenizer's own end of a sequence, which a checkpoint's settings may not list."""
        found = self._backend.token_to_id(self._special["eos_token"]) if "eos_token" in self._special else None
        return [] if found is None or found >= vocabulary else [found]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"expected a str to encode, got {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: it has {text[error.start]!a}") from None
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """An id that the tokenizer lacks, as in the padding of a model's vocabulary, has no text."""
        return self._backend.decode([whole("ids", each, 0, _LAST_ID) for each in ids], skip_special_tokens)

    def decode_stream(self, ids: Iterable[int]) -> Generator[str, None, None]:
        """The text of `decode` in pieces, as the ids come. A character that spans several tokens waits for its last."""
        stream, seen, given = _library("tokenizers.decoders").DecodeStream(skip_special_tokens=True), [], 0
        for each in ids:
            seen.append(whole("ids", each, 0, _LAST_ID))
            if piece := stream.step(self._backend, seen[-1]):
                given += len(piece)
                yield piece
        if rest := self.decode(seen)[given:]:
            yield rest

    @functools.cached_property
    def _compiled(self) -> Any:
        if not self._template:
            raise PackageError("the package has no chat template; its model continues text, as from encode()")
        try:
            return _environment().from_string(self._template)
        except _library("jinja2").TemplateError as error:
            raise PackageError(f"the package's chat template is not valid: {error}") from None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The prompt for the reply to the messages. `variables`, such as `tools`, go to the template."""
        listed = isinstance(messages, Sequence) and len(messages) > 0
        if not listed or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InputError("messages: expected a list such as [{'role': 'user', 'content': 'Hello'}]")
        template, jinja = self._compiled, _library("jinja2")
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **self._special, **variables}
        try:
            text = template.render(given, messages=messages)
        except _library("jinja2.sandbox").SecurityError as error:
            raise PackageError(f"the package's chat template does what a template may not: {error}") from None
        except (jinja.TemplateError, TypeError) as error:
            raise InputError(f"the chat template cannot render these messages: {error}") from None
        # The template writes its own special tokens.
        return self.encode(text, add_special_tokens=False)
