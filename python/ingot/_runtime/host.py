"""Serves a plan's host steps from Python functions, or from `torch.ops`."""

import gc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ingot import _core
from ingot._runtime.arrays import Library, Torch
from ingot.errors import DeviceError, InputError

HostOps = Mapping[str, Callable[..., Any]] | Collection[Any]

# As `host_ops`, for a package that this process has itself compiled from the caller's code.
EVERY_OP: Collection[Any] = (object(),)


def _dotted(op: Any) -> str:
    """One spelling for an op, or for a name in any form that export takes: "aten.sort" or "aten.sort.stable"."""
    return str(getattr(op, "_qualname", op)).replace("::", ".").removeprefix("torch.ops.")


def _names(op: Any, called: str) -> bool:
    return _dotted(op) in (_dotted(called), _dotted(called.partition(".")[0]))


class HostFunctions:
    def __init__(self) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        self._schemas: Mapping[str, str] = {}
        self._from_torch: set[str] = set()
        self._torch_ops: dict[str, Callable[..., Any]] = {}
        self._torch: Torch | None = None
        self._device = "cpu"

    def serve(self, schemas: Mapping[str, str], host_ops: HostOps, device: str) -> None:
        """Finds in `host_ops` what serves each function that the package calls, and refuses a package that has more."""
        self._schemas, self._device, called = schemas, device, list(schemas)
        if isinstance(host_ops, Mapping):
            self._take_functions(called, host_ops)
        else:
            ops = [host_ops] if isinstance(host_ops, str) or not isinstance(host_ops, Collection) else host_ops
            self._from_torch = {name for name in called if ops is EVERY_OP or any(_names(op, name) for op in ops)}
        if unnamed := [name for name in called if name not in self._functions and name not in self._from_torch]:
            if isinstance(host_ops, Mapping) and host_ops:
                remedy = f"Give each a function, or its op as in {unnamed[0]!r}: torch.ops.{_dotted(unnamed[0])}"
            else:
                remedy = f"If you trust it to call them, pass host_ops={called} to serve them from torch.ops"
            raise InputError(f"the package calls host ops that host_ops does not name: {', '.join(unnamed)}. {remedy}")

    def _take_functions(self, called: Sequence[str], functions: Mapping[str, Callable[..., Any]]) -> None:
        for name, function in functions.items():
            if not any(name in (full, full.partition(".")[0]) for full in called):
                raise InputError(f"host_ops names {name!r}, but the package calls {called or 'no host function'}")
            if not callable(function):
                raise InputError(f"host_ops: expected a function for {name!r}, got {type(function).__name__}")
        for name in called:
            found = functions.get(name, functions.get(name.partition(".")[0]))
            if found is not None and _names(found, name):
                self._from_torch.add(name)
            elif found is not None:
                self._functions[name] = found

    def __call__(self, name: str, values: list[Any], result_count: int, library: Library, stream: int) -> None:
        """The last `result_count` of the values are arrays to fill. `library` is that of the model's call."""
        try:
            function = self._functions.get(name)
            if function is None:
                function, library = self._torch_op(name), self._torch_library()
            with library.working_on(stream):
                arguments = _wrap(values, library)
                split = len(arguments) - result_count
                _fill(arguments[split:], function(*arguments[:split]))
            del arguments
            _take_back(values)
        except Exception as error:
            raise DeviceError(f"the host function {name!r} failed: {type(error).__name__}: {error}") from error

    def _torch_library(self) -> Torch:
        kind, _, index = self._device.partition(":")
        self._torch = self._torch or Torch(kind != "cpu", int(index or 0))
        return self._torch

    def _torch_op(self, name: str) -> Callable[..., Any]:
        if name not in self._torch_ops:
            self._torch_ops[name] = _find_torch_op(name, self._schemas[name], self._device)
        return self._torch_ops[name]


def _check_schema(packaged: Any, found: Any) -> None:
    """Arguments are passed by position. A later version of the op may have gained some at the end."""

    def listed(arguments: Any) -> list[tuple[str, str, bool]]:
        return [(each.name, str(each.type), bool(each.alias_info and each.alias_info.is_write)) for each in arguments]

    if listed(packaged.arguments) != listed(found.arguments)[: len(packaged.arguments)]:
        raise TypeError(f"the package was exported for {packaged}, but torch.ops has {found}; export it again")


def _find_torch_op(name: str, schema: str, device: str) -> Callable[..., Any]:
    namespace, _, rest = name.partition("::")
    op_name, _, overload = rest.partition(".")
    try:
        import torch

        from ingot._torch.loading import parse_schema, schema_of

        op = getattr(getattr(getattr(torch.ops, namespace), op_name), overload or "default")
        parameters = schema_of(op).arguments
    except (ImportError, AttributeError, RuntimeError):
        hint = "import the library that adds it to torch.ops, or give ingot.load a function for it in host_ops"
        raise LookupError(f"it is not registered; {hint}") from None
    if schema:
        _check_schema(parse_schema(schema), schema_of(op))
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


def _take_back(values: list[Any]) -> None:
    """The memory is about to hold something else, so a view of it that lived on would silently change."""
    lent = [value for value in _leaves(values) if isinstance(value, _core.Array)]
    if kept := [array for array in lent if not array.revoke()]:
        gc.collect()
        if not all(array.revoke() for array in kept):
            raise ValueError("it kept an argument, or a view of one, whose memory the model reuses; keep a copy")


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
