"""One call of a model as flat tensors, and all else that a trace of it depends on."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ingot._torch import training
from ingot._torch.training import pytree
from ingot.errors import InputError
from ingot.joint.calling import TensorMeta

CONSTANTS = (bool, int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device, torch.Size)
_layout = operator.attrgetter("shape", "dtype", "device", "requires_grad")
_training = operator.itemgetter("training")


class State:
    """Where a model keeps its tensors: parameters, buffers, and plain attributes that need no gradient."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.paths = {module: path for path, module in model.named_modules()}
        self.slots: list[tuple[str, dict[str, Any], str]] = []
        for module, path in self.paths.items():
            parameters, buffers, _ = training.tables(module)
            plain = [k for k, v in vars(module).items() if isinstance(v, torch.Tensor) and not v.requires_grad]
            for table, keys in ((parameters, parameters), (buffers, buffers), (vars(module), plain)):
                self.slots += [(f"{path}.{key}" if path else key, table, key) for key in keys]
        self._tables = [table for module in self.paths for table in training.tables(module)]
        self._children = [table.values() for table in self._tables[2::3] if table]
        self._attributes = list(map(vars, self.paths))
        self._outline = self._outline_now()
        self._places = [table for _, table, _ in self.slots], [key for _, _, key in self.slots]
        self._held: list[Any] | None = None
        # Where each way to a Python value begins. A compiled part stands for the model that it runs.
        self.modules = {path: module for module, path in self.paths.items()}
        inner = ((path, vars(module).get("_state")) for module, path in self.paths.items())
        self.modules |= {f"{path}.<model>": state.model for path, state in inner if isinstance(state, State)}
        self._kinds: dict[Hashable, int] = {}
        self._last: tuple[Any, Callable[..., bool], int] | None = None

    def tensors(self) -> tuple[list[torch.Tensor], tuple[int | None, ...]]:
        """Each tensor once, and each slot's index among those."""
        held = list(map(dict.get, *self._places))
        if self._held is None or not all(map(operator.is_, held, self._held)):
            unique = {id(tensor): tensor for tensor in held if isinstance(tensor, torch.Tensor)}
            order = dict(zip(unique, range(len(unique))))
            self._found = list(unique.values()), tuple(map(order.get, map(id, held)))
            self.order = order
            self._held = held
        return self._found

    def kind(self) -> int:
        """Stands for the layouts of what `tensors` last gave, and for which of them are tied."""
        found, last = self._found, self._last
        if last is not None and (last[0] is found or last[0][1] == found[1]) and last[1](*found[0]):
            return last[2]
        kind = self._kinds.setdefault((tuple(map(_key_of, found[0])), found[1]), len(self._kinds))
        unchanged = training.guard(found[0])
        self._last = None if unchanged is None else (found, unchanged, kind)
        return kind

    def modes(self) -> tuple[bool, ...]:
        return tuple(map(_training, self._attributes))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must look into the copied modules' own dicts."""
        return State, (self.model,)

    def _outline_now(self) -> tuple[list[int], list[Any]]:
        return list(map(len, self._tables)), list(itertools.chain.from_iterable(self._children))

    def is_current(self) -> bool:
        """False once a submodule has been replaced, or a parameter or buffer has come or gone."""
        return self._outline == self._outline_now()


def _key_of(tensor: Any) -> object:
    if type(tensor) in training.PLAIN:
        return _layout(tensor), tensor.stride()
    if isinstance(tensor, DTensor):
        return training.spec_of(tensor), _key_of(training.local(tensor)), tensor.requires_grad
    return _key_of(training.local(tensor)) if isinstance(tensor, training.PendingTensor) else type(tensor)


def _key_of_leaf(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return None
    if isinstance(leaf, torch.Generator):
        return f"a generator on {leaf.device.type}"
    if isinstance(leaf, CONSTANTS):
        # Unlike the values, their text tells 1 from 1.0 and True, and finds NaN equal to itself.
        return repr(leaf)
    raise InputError(
        f"a compiled step takes tensors, generators, numbers, strings and containers of them, not a "
        f"{type(leaf).__name__}; register a container with torch.utils._pytree"
    )


def refuse_fp8() -> None:
    """The layers keep their FP8 state outside their modules, where a step would neither see nor update it."""
    fp8 = sys.modules.get("ingot.nn.fp8")
    if fp8 is not None and fp8.current.region is not None:
        raise InputError("a compiled step cannot run under fp8_autocast; use torch.compile for FP8")


def _autocast() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))


@dataclasses.dataclass
class Call:
    """`tensors` has each tensor of the state once, then the arguments'. `tied` gives each slot's index in it.

    `found` names the further slots of a step that finds tensors elsewhere in Python. Those count as state.
    """

    state: State
    tensors: list[torch.Tensor]
    tied: tuple[int | None, ...]
    leaves: list[Any]
    structure: Any
    found: Sequence[str] = ()
    found_key: Any = None

    @staticmethod
    def of(state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        refuse_fp8()
        if kwargs:
            bound = inspect.signature(state.model.forward).bind(*args, **kwargs)
            args, kwargs = bound.args, dict(sorted(bound.kwargs.items()))
        leaves, structure = pytree.tree_flatten((args, kwargs))
        own, tied = state.tensors()
        return Call(
            state, [*own, *(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))], tied, leaves, structure
        )

    def extended(self, names: Sequence[str], tensors: list[Any]) -> Call:
        own = self.state.order
        added = {id(tensor): tensor for tensor in tensors if isinstance(tensor, torch.Tensor) and id(tensor) not in own}
        order = dict(zip(added, range(len(own), len(own) + len(added))))
        tied = tuple([own.get(id(tensor), order.get(id(tensor))) for tensor in tensors])
        whole = [*self.tensors[: len(own)], *added.values(), *self.tensors[len(own) :]]
        key = tied, list(map(_key_of, added.values()))
        return Call(self.state, whole, self.tied + tied, self.leaves, self.structure, names, key)

    def key(self) -> Hashable:
        """Equal for two calls that one step serves. This runs at every call, so it formats nothing."""
        return (
            self.state.kind(),
            tuple([_key_of(leaf) for leaf in self.leaves if isinstance(leaf, torch.Tensor)]),
            tuple(map(_key_of_leaf, self.leaves)),
            self.structure,
            self.state.modes(),
            torch.is_grad_enabled(),
            _autocast(),
            tuple([read() for read in training.SETTINGS.values()]),
        )

    @property
    def generators(self) -> list[torch.Generator]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Generator)]

    @property
    def meshes(self) -> list[DeviceMesh]:
        return list(dict.fromkeys(tensor.device_mesh for tensor in self.tensors if isinstance(tensor, DTensor)))

    def _slots(self) -> list[tuple[str, int | None]]:
        return list(zip([*(name for name, _, _ in self.state.slots), *self.found], self.tied))

    def state_names(self) -> list[str]:
        first = {index: name for name, index in reversed(self._slots())}
        return [first[index] for index in sorted(index for index in first if index is not None)]

    def leaf_names(self) -> list[str]:
        paths = pytree.tree_flatten_with_path(pytree.tree_unflatten([0] * len(self.leaves), self.structure))[0]
        return [f"argument{pytree.keystr(path[1:])}" for path, _ in paths]

    def names(self) -> list[str]:
        given = (name for name, leaf in zip(self.leaf_names(), self.leaves) if isinstance(leaf, torch.Tensor))
        return [*self.state_names(), *given]

    def signature(self) -> dict[str, str]:
        """What `key` holds, in words that are the same in every process."""
        names, found = self.names(), {}
        for name, tensor in zip(names, self.tensors):
            if type(training.local(tensor)) not in training.PLAIN or tensor.layout != torch.strided:
                raise InputError(f"{name}: expected a dense tensor or DTensor, got a {tensor.layout} {type(tensor)}")
            found[name] = f"{TensorMeta.of(tensor)}{', requiring a gradient' if tensor.requires_grad else ''}"
        for name, index in self._slots():
            if index is not None:
                found.setdefault(name, f"the same tensor as {names[index]}")
        for name, leaf in zip(self.leaf_names(), self.leaves):
            found.setdefault(name, str(_key_of_leaf(leaf)))
        evaluating = [path or "the model" for module, path in self.state.paths.items() if not module.training]
        mode = (
            "eval" if len(evaluating) == len(self.state.paths) else f"eval for {evaluating}" if evaluating else "train"
        )
        return found | {
            "mode": mode,
            "gradient mode": "enabled" if torch.is_grad_enabled() else "disabled",
            "autocast": str(list(_autocast()) or "off"),
            **{name: str(read()) for name, read in training.SETTINGS.items()},
        }
