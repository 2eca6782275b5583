"""One kernel launch with its arguments bound, and the specialisation that Triton would give it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from ingot._compiler.triton import keys
from ingot.errors import ExportError

Path = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Constant:
    value: Any


@dataclasses.dataclass(frozen=True)
class Scalar:
    """A number, or an expression of sizes. An empty `type` is an integer whose width follows its value."""

    value: Any
    type: str = ""
    specialize: bool = True
    align: bool = True

    def __eq__(self, other: object) -> bool:
        """Unlike the numbers, 0.0 and -0.0 differ."""
        if not isinstance(other, Scalar) or vars(self) != vars(other):
            return False
        return not isinstance(self.value, float) or math.copysign(1, self.value) == math.copysign(1, other.value)

    def typed(self, type: str) -> Scalar:
        return Scalar(self.value, type, self.specialize, self.align)


@dataclasses.dataclass(frozen=True)
class Pointer:
    """`offset` bytes into `base`: a tensor when launching or tracing, and an operand's number after that."""

    base: Any
    type: str
    offset: Any = 0
    align: bool = True


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """A tensor descriptor made on the host."""

    pointer: Pointer
    type: str
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    nan_fill: bool
    tf32: bool = False


Leaf = Constant | Scalar | Pointer | Descriptor


@dataclasses.dataclass(frozen=True)
class Traced:
    """What was so when the model made a launch. `code` is the key of the kernel and of the helpers passed to it.

    `number` counts the launches, and `follows` is the number of the one that came directly before in the stream.
    """

    code: str
    told_sm_count: bool
    number: int
    follows: int | None


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """`args` has a leaf, or nested tuples of leaves, for each of the kernel's parameters."""

    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]
    grid: tuple[Any, ...]
    traced: Traced | None = None

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    def leaves(self) -> Iterator[tuple[Path, Leaf]]:
        return _leaves(self.args, ())

    def named(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.args, strict=True))

    def pointers(self) -> list[Pointer]:
        found = (leaf.pointer if isinstance(leaf, Descriptor) else leaf for _, leaf in self.leaves())
        return [leaf for leaf in found if isinstance(leaf, Pointer)]

    def mapped(self, pointer: Callable[[Pointer], Pointer], number: Callable[[Any], Any] = lambda n: n) -> KernelCall:
        """The same call with each pointer, and each run-time number, replaced."""

        def convert(_: Path, leaf: Leaf) -> Leaf:
            if isinstance(leaf, Pointer):
                return pointer(leaf)
            if isinstance(leaf, Scalar):
                return Scalar(number(leaf.value), leaf.type, leaf.specialize, leaf.align)
            if isinstance(leaf, Descriptor):
                sizes, strides = tuple(map(number, leaf.sizes)), tuple(map(number, leaf.strides))
                return dataclasses.replace(leaf, pointer=pointer(leaf.pointer), sizes=sizes, strides=strides)
            return leaf

        args = map_leaves(self.args, convert)
        return KernelCall(self.kernel, args, self.options, tuple(map(number, self.grid)), self.traced)

    def code(self) -> keys.Key:
        """The key of the kernel as it is now, with those of its constants that can hold code or change."""
        constants = (leaf.value for _, leaf in self.leaves() if isinstance(leaf, Constant))
        return keys.examine((self.kernel, *(value for value in constants if type(value) not in keys.PLAIN)))

    def numbers(self) -> list[Any]:
        """Offsets, then scalars and descriptors' sizes and strides, then the grid. Tuning files rely on the order."""
        found: list[Any] = [pointer.offset for pointer in self.pointers()]
        self.mapped(lambda pointer: pointer, found.append)
        return found


@dataclasses.dataclass(frozen=True)
class Request:
    """All that the compiled code depends on. `arguments` are the leaves that remain to pass, with their types."""

    kernel: Any
    signature: dict[str, Any]
    constants: dict[Path, Any]
    aligned: tuple[Path, ...]
    options: dict[str, Any]
    arguments: tuple[Scalar | Pointer | Descriptor, ...]
    code: keys.Key

    @functools.cached_property
    def key(self) -> str:
        constants = [(path, type(value) in keys.PLAIN and repr(value)) for path, value in self.constants.items()]
        facts = self.code.digest, self.signature, constants, self.aligned, sorted(self.options.items())
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    @property
    def tritons_key(self) -> str:
        """Blind to some of what a kernel depends on. Tuning files that have no better key name a launch by it."""
        constants = [(path, getattr(value, "cache_key", value)) for path, value in self.constants.items()]
        options = sorted(self.options.items())
        return repr((self.kernel.cache_key, self.signature, constants, self.aligned, options))

    def describe(self) -> str:
        """The compile-time choices, for people to read."""
        params = getattr(self.kernel, "params", ())
        chosen = {params[path[0]].name: value for path, value in self.constants.items() if params[path[0]].is_constexpr}
        chosen |= {name: self.options[name] for name in ("num_warps", "num_stages") if name in self.options}
        return ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in chosen.items())


def rebuild(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of the same class as `original`: kernels read named tuples by field."""
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def map_leaves(tree: Any, convert: Callable[[Path, Leaf], Any], path: Path = ()) -> Any:
    if isinstance(tree, tuple):
        return rebuild(tree, [map_leaves(item, convert, (*path, i)) for i, item in enumerate(tree)])
    return convert(path, tree)


def _leaves(tree: Any, path: Path) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(tree, tuple):
        for i, item in enumerate(tree):
            yield from _leaves(item, (*path, i))
    else:
        yield path, tree


def _integer_type(value: int) -> str:
    if -(2**31) <= value < 2**31:
        return "i32"
    return "i64" if value < 2**63 else "u64"


def specialize(
    call: KernelCall,
    aligned: Callable[[Scalar | Pointer], bool] = lambda leaf: False,
    narrow: Callable[[Any], bool] = lambda value: True,
) -> Request:
    """Applies Triton's rules. `aligned` says what is a multiple of 16; `narrow`, which expressions fit 32 bits."""
    constants: dict[Path, Any] = {}
    multiples: list[Path] = []
    arguments: list[Scalar | Pointer | Descriptor] = []

    def type_of(path: Path, leaf: Leaf) -> str:
        if isinstance(leaf, Constant):
            constants[path] = leaf.value
            return "constexpr"
        if isinstance(leaf, Scalar) and not leaf.type:
            if not isinstance(leaf.value, int):
                leaf = leaf.typed("i32" if narrow(leaf.value) else "i64")
            elif leaf.value == 1 and leaf.specialize:
                return type_of(path, Constant(1))
            else:
                leaf = leaf.typed(_integer_type(leaf.value))
        if not isinstance(leaf, Descriptor) and leaf.align and aligned(leaf):
            multiples.append(path)
        arguments.append(leaf)
        return leaf.type

    signature = dict(zip(call.kernel.arg_names, map_leaves(call.args, type_of), strict=True))
    code = call.code()
    if call.traced is not None and call.traced.code != code.digest:
        raise ExportError(
            f"a constant or a helper of kernel {call.name} changed after the model had launched it; "
            "pass what varies as a tl.constexpr argument"
        )
    return Request(call.kernel, signature, constants, tuple(multiples), call.options, tuple(arguments), code)
