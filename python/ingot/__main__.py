"""`python -m ingot export` and `python -m ingot chat`: the commands that need Python."""

import argparse
import importlib
import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ingot

_POSITIONAL = ("model", "examples", "dynamic_shapes")
_FACTORY = (
    "a function with no arguments that returns (model, examples), (model, examples, dynamic_shapes), "
    "or a dict of ingot.export's arguments"
)
_CHECKPOINT_OPTIONS = ("max_length", "max_batch", "max_source_length", "chunk", "dtype", "generation", "tokenizer")


class _UsageError(Exception):
    pass


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=JSON, such as top_k=40, got {text!r}") from None


def _add_checkpoint_options(add: Callable[..., Any]) -> None:
    add("--max-length", type=int, metavar="N", help="the most tokens in a sequence (default: up to 4096)")
    add("--max-batch", type=int, metavar="N", help="sequences that are decoded at once (default: 1)")
    add("--max-source-length", type=int, metavar="N", help="the most tokens for an encoder (default: up to 1024)")
    add("--chunk", type=int, metavar="N", help="the most tokens of a prompt in one call (default: 512)")
    dtypes = ("float32", "bfloat16", "float16")
    add("--dtype", choices=dtypes, help="default: the checkpoint's, or float32 for the CPU alone")
    add("--generation", type=_setting, action="append", metavar="NAME=JSON", help="changes a generation setting")
    add("--tokenizer", metavar="NAME", help="another name or folder to take it from; '' for none")


def _add_chat_options(add: Callable[..., Any]) -> None:
    add("package", help="one that carries a tokenizer")
    add("--device", help="cpu, cuda[:N] or hip[:N] (default: the best one present)")
    add("--weights", metavar="FILE", help="a safetensors file of weights to use")
    add("--system", metavar="TEXT", help="the system message")
    add("--max-new-tokens", type=int, metavar="N", help="in one reply (default: all that fit)")
    add("--temperature", type=float, metavar="X", help="0 for the likeliest token (default: the checkpoint's)")
    add("--top-k", type=int, metavar="N", help="sample from the N likeliest tokens; 0 for all")
    add("--top-p", type=float, metavar="X", help="sample from the likeliest that hold this share")
    add("--repetition-penalty", type=float, metavar="X", help="1 for none")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m ingot", description="Exports a model, or chats with one. The `ingot` command runs and inspects them."
    )
    parser.add_argument("--version", action="version", version=f"ingot {ingot.__version__}")
    # An option that is left out must not override what the factory says.
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    export = commands.add_parser("export", help="compile a model into a package", argument_default=argparse.SUPPRESS)
    export.set_defaults(run=_export)
    add = export.add_argument
    models = f"a Hugging Face language model's name or folder; or MODULE:FACTORY or FILE.py:FACTORY, {_FACTORY}"
    add("name", metavar="MODEL", help=models)
    add("-o", "--output", dest="path", metavar="FILE", help="the package to write (default: model.ingot)")
    add("--targets", type=_names, action="extend", metavar="LIST", help="such as sm_90,cpu (default: this machine's)")
    add("--weights", metavar="FILE", help="write the weights to this safetensors file, not into the package")
    add("--libraries", type=_names, metavar="LIST", help="the vendor libraries that may be used; '' for none")
    add("--host-ops", type=_names, action="extend", metavar="LIST", help="ops that the serving program will run")
    add("--quantize", choices=("int8", "fp8", "int4"), help="quantise the weights of the linear layers")
    add("--no-tune", dest="tune", action="store_false", help="do not measure kernels' configs")
    add("--full-tune", dest="tune", action="store_const", const="full", help="measure at every power of two")
    add("--tuning-file", metavar="FILE", help="where full tuning finds and keeps its results")
    add("--no-validate", dest="validate", action="store_false", help="do not compare the package with the model")
    add("--no-optimize", dest="optimize", action="store_false", help="do not apply Ingot's own passes")
    _add_checkpoint_options(export.add_argument_group("for a language model").add_argument)
    chat = commands.add_parser("chat", help="talk to a language model", argument_default=argparse.SUPPRESS)
    chat.set_defaults(run=_chat)
    _add_chat_options(chat.add_argument)
    return parser


def _find(name: str) -> Callable[[], Any]:
    module, _, attributes = name.rpartition(":")
    if module.endswith(".py"):
        file = Path(module).resolve()
        if not file.is_file():
            raise _UsageError(f"there is no file {module}")
        sys.path.insert(0, str(file.parent))
        module = file.stem
    if not all(part.isidentifier() for part in attributes.split(".")) or not module or module.startswith("."):
        raise _UsageError(f"expected MODULE:FACTORY, got {name!r}")
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        # A fault inside the user's module keeps its traceback.
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise _UsageError(f"there is no module {module!r} in this folder or on Python's path") from None
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            raise _UsageError(f"{getattr(found, '__file__', None) or module} has no {attributes!r}")
        found = getattr(found, attribute)
    # A module that is named by mistake would take its arguments as *args, and fail far from here.
    call = getattr(found, "forward", found)
    try:
        inspect.signature(call).bind()
    except (TypeError, ValueError):
        raise _UsageError(f"{name}: expected {_FACTORY}") from None
    return found


def _arguments(made: Any, name: str) -> dict[str, Any]:
    if isinstance(made, tuple | list) and len(made) in (2, 3):
        return dict(zip(_POSITIONAL, made))
    if not isinstance(made, Mapping) or not {"model", "examples"} <= made.keys():
        found = f"a dict of {list(made)}" if isinstance(made, Mapping) else f"a {type(made).__name__}"
        raise _UsageError(f"{name}: expected {_FACTORY}, but it returned {found}")
    if unknown := [key for key in made if key not in inspect.signature(ingot.export).parameters]:
        raise _UsageError(f"{name} returned {unknown[0]!r}, which is not an argument of ingot.export")
    return dict(made)


def _is_checkpoint(name: str) -> bool:
    """`models.recipes` and `recipes.py` are factories that lack their function."""
    return Path(name).is_dir() or not (":" in name or name.endswith(".py") or ("." in name and "/" not in name))


def _export(name: str, **options: Any) -> None:
    checkpoint = _is_checkpoint(name)
    if not checkpoint and (unfit := [option for option in _CHECKPOINT_OPTIONS if option in options]):
        raise _UsageError(f"--{unfit[0].replace('_', '-')} is for a language model's name or folder, not a factory")
    if checkpoint and "host_ops" in options:
        raise _UsageError("--host-ops is for a factory: a language model's loop never waits for the host")
    try:
        export: Any = ingot.lm.export if checkpoint else ingot.export
    except ImportError as error:
        raise ingot.Error(str(error)) from None
    from ingot._compiler.pipeline import places

    # It may take minutes to build or fetch the model.
    if "path" in options:
        places.check(Path(options["path"]), "package")
    if options.get("weights"):
        places.check(Path(options["weights"]), "weights file")
    if checkpoint:
        from ingot.lm import _hub

        made = _hub.arguments_for(
            name, options.pop("dtype", None), options.pop("tokenizer", None), options.get("targets")
        )
        options["generation"] = dict(options.get("generation", ()))
    else:
        made = _arguments(_find(name)(), name)
    print(export(**{"path": "model.ingot", **made, **options}))


def _chat(package: str, device: str | None = None, weights: str | None = None, **options: Any) -> None:
    from ingot.lm import _terminal

    if Path(package).is_dir() or not (Path(package).exists() or package.endswith(".ingot")):
        raise _UsageError(f"expected a package, got {package!r}; make one with: python -m ingot export MODEL -o FILE")
    try:
        _terminal.converse(ingot.lm.load(package, device, weights=weights), **options)
    except ModuleNotFoundError as error:
        raise ingot.Error(str(error)) from None


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        run = options.pop("run")
        run(**options)
    except (_UsageError, ingot.Error) as error:
        print(f"ingot: {error}", file=sys.stderr)
        return 2 if isinstance(error, _UsageError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
