"""Tests, at an op's real calls in a graph, what the compiler had to take on trust."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ingot._compiler.capture.holders import Attributes, Data
from ingot._compiler.capture.reach import Snapshot, changes, walk
from ingot._custom import writes
from ingot._torch import pytree
from ingot._torch.dispatch import DisableTorchFunction, current_autograd_node
from ingot._torch.fake import FakeTensorMode, keep_device_guard
from ingot._torch.tensors import version_of
from ingot.errors import ExportError, InputError

_MOST_SHAPES = 1024


class Checks:
    """A fake says nothing of what the body writes or draws. So each new graph makes a watched call `due`."""

    def __init__(self, name: str, refuse_undeclared: Callable[[Sequence[Any], set[int]], None]) -> None:
        self._name, self._refuse_undeclared = name, refuse_undeclared
        self.due = False
        self._draws_untagged = False
        self._shapes: dict[Any, Any] = {}

    def run(self, op: Any, flat: Sequence[Any], body: Callable[[], Any]) -> Any:
        if self._draws_untagged and current_autograd_node() is not None:
            raise ExportError(
                f"op {self._name} draws random numbers, and would draw others where backward computes it again; "
                "give it tags=[torch.Tag.nondeterministic_seeded]"
            )
        if not self.due:
            return body()
        state = _generators(tensors := _tensors(flat))
        with writes.noted(tensors) as written:
            result = body()
        self._refuse_undeclared(flat, written)
        if torch.Tag.nondeterministic_seeded not in op.tags and current_autograd_node() is None:
            self._draws_untagged = _generators(tensors) != state
        self.due = False
        return result

    def shapes(self, flat: Sequence[Any], result: Any, fake: Callable[..., Any], renumbered: list[str]) -> None:
        """The graph has the shapes that the fake gives with the numbers that each object had when it was traced."""
        leaves = pytree.tree_leaves(flat)
        key = tuple(x.shape if isinstance(x, torch.Tensor) else x for x in leaves if not isinstance(x, float))
        found = [list(tensor.shape) for tensor in _tensors(result)]
        if self._shapes.get(key) == found:
            return
        keep_device_guard()
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()) as mode:
            fakes = pytree.tree_map_only(torch.Tensor, lambda t: mode.from_tensor(t, static_shapes=True), flat)
            expected = [list(tensor.shape) for tensor in _tensors(fake(*fakes))]
        # A size that the fake leaves open may be anything.
        pairs = (pair for shapes in zip(expected, found) for pair in itertools.zip_longest(*shapes))
        if any(not isinstance(wanted, torch.SymInt) and wanted != got for wanted, got in pairs):
            raise InputError(
                f"op {self._name} gives {found} where its graph expects {expected}, since {', '.join(renumbered)} "
                "changed; pass a number that decides a shape as an argument, or in a frozen dataclass"
            )
        self._shapes = self._shapes | {key: found} if len(self._shapes) < _MOST_SHAPES else {key: found}


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _generators(tensors: list[torch.Tensor]) -> list[Any]:
    """The state of the default generators that a body with these arguments may draw from."""
    # A reference run tells the model that CPU tensors are on a GPU.
    with DisableTorchFunction():
        gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    # A generator's offset cannot be read while a CUDA graph is being captured.
    gpus = [] if gpus and torch.cuda.is_current_stream_capturing() else gpus
    state = torch.default_generator.get_state().numpy().tobytes()
    return [state, *(torch.cuda.default_generators[index].get_offset() for index in gpus)]


def _versions(snapshot: Snapshot) -> list[tuple[str, int]]:
    tensors = ((path, holder.owner) for holder, (path, _) in snapshot.items() if type(holder) is Data)
    return [(path, version_of(tensor)) for path, tensor in tensors if not tensor.is_inference()]


@contextlib.contextmanager
def unchanged(value: Any, names: set[str]) -> Iterator[None]:
    """The compiled function reads these attributes after the op, and Dynamo has taken their values from before it."""
    table, kind = getattr(value, "__dict__", {}), type(value).__name__
    before = walk([(f"{kind}.{name}", table.get(name)) for name in names], lambda holder: holder.read())
    own: Snapshot = {Attributes(table): (kind, dict(table))}
    versions = _versions(before)
    yield
    found = [change.path for change in changes(own) if change.key in names] + [c.path for c in changes(before)]
    found += [path for (path, old), (_, new) in zip(versions, _versions(before)) if old != new]
    if found:
        raise InputError(
            f"an op changes {found[0]}, which the compiled function reads afterwards and would find as it was; "
            "keep it in a tensor that is an attribute of the object, or read it outside the compiled function"
        )
