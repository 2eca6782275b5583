"""Serves a plan's host steps from Python functions, or from `torch.ops`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ingot import _core
from ingot._arrays import Library, Torch
from ingot.errors import DeviceError

# As `host_ops`, for a package that this process has itself compiled from the caller's code.
EVERY_OP: Any = {}


class HostFunctions:
    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._functions = dict(functions)
        self._torch_ops: dict[str, Callable[..., Any]] = {}
        self._torch: Torch | None = None
        self.device = "cpu"

    def __call__(self, name: str, values: list[Any], result_count: int, library: Library, stream: int) -> None:
        """The last `result_count` of the values are arrays to fill. `library` is that of the model's call."""
        try:
            function = self._functions.get(name) or self._functions.get(name.partition(".")[0])
            if function is None:
                function, library = self._torch_op(name), self._torch_library()
            with library.working_on(stream):
                arguments = _wrap(values, library)
                split = len(arguments) - result_count
                _fill(arguments[split:], function(*arguments[:split]))
        except Exception as error:
            raise DeviceError(f"the host function {name!r} failed: {type(error).__name__}: {error}") from error

    def _torch_library(self) -> Torch:
        kind, _, index = self.device.partition(":")
        self._torch = self._torch or Torch(kind != "cpu", int(index or 0))
        return self._torch

    def _torch_op(self, name: str) -> Callable[..., Any]:
        if name not in self._torch_ops:
            self._torch_ops[name] = _find_torch_op(name, self.device)
        return self._torch_ops[name]


def _find_torch_op(name: str, device: str) -> Callable[..., Any]:
    namespace, _, rest = name.partition("::")
    op_name, _, overload = rest.partition(".")
    try:
        import torch

        op = getattr(getattr(getattr(torch.ops, namespace), op_name), overload or "default")
        parameters = op._schema.arguments
    except (ImportError, AttributeError, RuntimeError):
        hint = "pass it to ingot.load in host_ops, or import the library that adds it to torch.ops"
        raise LookupError(f"it is not registered; {hint}") from None
    positional = sum(not parameter.kwarg_only for parameter in parameters)
    keywords = [parameter.name for parameter in parameters[positional:]]
    types = [str(parameter.real_type).removeprefix("Optional[").removesuffix("]") for parameter in parameters]

    def decode(value: Any, kind: str) -> Any:
        if isinstance(value, str) and kind == "Device":
            return torch.device(device.replace("hip", "cuda"))
        if isinstance(value, str) and kind in ("ScalarType", "Layout", "MemoryFormat"):
            return getattr(torch, value)
        return value

    def call(*given: Any) -> Any:
        arguments = [*map(decode, given, types), *given[len(types) :]]
        return op(*arguments[:positional], **dict(zip(keywords, arguments[positional:])))

    return call


def _wrap(value: Any, library: Library) -> Any:
    if isinstance(value, list):
        return [_wrap(item, library) for item in value]
    return library.wrap(value) if isinstance(value, _core.Array) else value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _fill(destinations: list[Any], returned: Any) -> None:
    # A function that only writes its arguments may still return them.
    results = list(_leaves(returned)) if destinations else []
    if len(results) != len(destinations):
        raise ValueError(f"expected {len(destinations)} result(s), got {len(results)}")
    for index, (destination, result) in enumerate(zip(destinations, results)):
        # Assignment alone would broadcast and convert.
        expected = destination.dtype, tuple(destination.shape)
        found = getattr(result, "dtype", destination.dtype), tuple(getattr(result, "shape", ()))
        if found != expected:
            raise ValueError(f"expected result {index} to be {expected[0]} {expected[1]}, got {found[0]} {found[1]}")
        destination[...] = result
