"""Records PyTorch's decomposition of an op that the table lacks, as a tape of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.capture.rewrite import expand_composite
from ingot._compiler.capture.tape import Layout, Op, Tape, Value
from ingot._compiler.capture.weights import Weights
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import expr_of
from ingot._torch import pytree


@dataclasses.dataclass
class Decomposition:
    """The origin of an input of the tape is a weight, or the place of a tensor among the op's flattened arguments."""

    tape: Tape
    results: list[Value | None]


def _key(leaf: Any) -> Any:
    if isinstance(leaf, Value):
        return leaf.layout.dtype, len(leaf.layout.sizes), *map(expr_of, (*leaf.layout.sizes, *leaf.layout.strides))
    return type(leaf), repr(leaf) if isinstance(leaf, float) else expr_of(leaf)


def _dense(layout: Layout) -> Layout:
    """A decomposition's values do not depend on strides, and its results are given the op's own."""
    strides, step = [], 1
    for size in reversed(layout.sizes):
        strides.append(step)
        step = step * torch.sym_max(size, 1)
    return Layout(layout.dtype, layout.sizes, tuple(reversed(strides)))


class Decomposer:
    """Each layer of a model asks for the same ones, so they are kept."""

    def __init__(self, env: SizeEnv, weights: Weights) -> None:
        self._env, self._weights = env, weights
        self._known: dict[Any, Decomposition | None] = {}

    def __call__(self, record: Op, function: Callable[..., Any]) -> Decomposition | None:
        """`function` is the op's decomposition, or the op itself."""
        leaves, tree = pytree.tree_flatten((record.args, record.kwargs))
        if (key := (record.op, function is record.op, tree, *map(_key, leaves))) not in self._known:
            self._known[key] = self._record(function, leaves, tree)
        return self._known[key]

    def _record(self, function: Callable[..., Any], leaves: list[Any], tree: pytree.TreeSpec) -> Decomposition | None:
        recorder = Recorder(self._env, self._weights, expand_composite)
        fakes = [recorder.add_input(_dense(x.layout), i) if isinstance(x, Value) else x for i, x in enumerate(leaves)]
        args, kwargs = pytree.tree_unflatten(fakes, tree)
        with torch.no_grad(), recorder.fake_mode, recorder:
            if (result := function(*args, **kwargs)) is NotImplemented:
                return None
            results = [recorder.value(x) if isinstance(x, torch.Tensor) else None for x in pytree.tree_leaves(result)]
        return None if recorder.unsupported else Decomposition(recorder.tape, results)
