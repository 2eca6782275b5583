"""`python -m ingot export module:factory`: exports from the shell."""

import argparse
import importlib
import inspect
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


class _UsageError(Exception):
    pass


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m ingot", description="Exports a model. The `ingot` command runs and inspects packages."
    )
    parser.add_argument("--version", action="version", version=f"ingot {ingot.__version__}")
    # An option that is left out must not override what the factory says.
    export = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "export", help="compile a model into a package", argument_default=argparse.SUPPRESS
    )
    add = export.add_argument
    add("factory", metavar="MODULE:FACTORY", help=f"{_FACTORY}. MODULE may also be the path of a .py file")
    add("-o", "--output", dest="path", metavar="FILE", help="the package to write (default: model.ingot)")
    add("--targets", type=_names, action="extend", metavar="LIST", help="such as sm_90,cpu (default: this machine's)")
    add("--weights", metavar="FILE", help="write the weights to this safetensors file, not into the package")
    add("--libraries", type=_names, metavar="LIST", help="the vendor libraries that may be used; '' for none")
    add("--host-ops", type=_names, action="extend", metavar="LIST", help="ops that the serving program will run")
    add("--no-tune", dest="tune", action="store_false", help="do not measure kernels' configs")
    add("--full-tune", dest="tune", action="store_const", const="full", help="measure at every power of two")
    add("--tuning-file", metavar="FILE", help="where full tuning finds and keeps its results")
    add("--no-validate", dest="validate", action="store_false", help="do not compare the package with the model")
    add("--no-optimize", dest="optimize", action="store_false", help="do not apply Ingot's own passes")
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


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    name = options.pop("factory")
    try:
        export = ingot.export
    except ImportError as error:
        print(f"ingot: {error}", file=sys.stderr)
        return 1
    from ingot._compiler.pipeline import places

    try:
        # The factory may take minutes to build its model.
        if "path" in options:
            places.check(Path(options["path"]), "package")
        if options.get("weights"):
            places.check(Path(options["weights"]), "weights file")
        given: dict[str, Any] = {"path": "model.ingot", **_arguments(_find(name)(), name), **options}
        print(export(**given))
    except (_UsageError, ingot.Error) as error:
        print(f"ingot: {error}", file=sys.stderr)
        return 2 if isinstance(error, _UsageError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
