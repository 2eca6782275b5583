"""Which results' gradients reach each part of backward, since a caller may differentiate only some of the results.

Eager mode then skips the rest of backward. One graph cannot, so it runs the rest on zeros, and masks what that gives
where it joins another route: zero times an infinite derivative is NaN, and a function may ignore its gradient.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ingot._torch import training

Results = frozenset[int]


def _following(node: Any) -> list[Any]:
    return [following for following, _ in node.next_functions if following is not None]


class Routes:
    """`gates` has, for each mask, the results of which one must have a gradient for the mask to pass anything."""

    def __init__(self, roots: dict[int, torch.Tensor]) -> None:
        self._roots = roots
        self._reach: dict[Any, Results] = collections.defaultdict(frozenset)
        # The same without the edges along which a node gives None, known once backward has run.
        self._defined: dict[Any, Results] = collections.defaultdict(frozenset)
        for index, root in roots.items():
            pending = [root.grad_fn] if root.grad_fn and len(roots) > 1 else []
            self._defined[root.grad_fn] |= {index}
            while pending:
                if index not in self._reach[node := pending.pop()]:
                    self._reach[node] |= {index}
                    pending += _following(node)
        joins = (own for node, own in self._reach.items() if any(self._reach[n] != own for n in _following(node)))
        self.gates = list(dict.fromkeys(joins))
        self._writers: dict[int, list[Results]] = collections.defaultdict(list)

    def mask(self, is_open: torch.Tensor | None, values: Callable[[], Sequence[Any]]) -> None:
        """Hooks every node. `is_open` has a flag for each gate, and `values` gives the present values of the state."""
        self._values, self._last = values, values()
        for node in self._reach:
            node.register_hook(functools.partial(self._after, node, is_open))

    def _after(self, node: Any, is_open: Any, gradients: Sequence[Any], arrived: Any) -> tuple[Any, ...]:
        own, defined = self._reach[node], self._defined[node]
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            # It is given zeros in place of None.
            defined, before, self._last = own, self._last, self._values()
            for index in (index for index, value in enumerate(self._last) if value is not before[index]):
                self._writers[index].append(own)
        masked = list(gradients)
        for index, (following, _) in enumerate(node.next_functions):
            if following is not None and gradients[index] is not None:
                self._defined[following] |= defined
                if self._reach[following] != own:
                    masked[index] = _masked(gradients[index], is_open[self.gates.index(own)])
        return tuple(masked)

    def sources(self, leaves: Sequence[torch.Tensor]) -> list[list[int]]:
        """For each leaf, the results of which one must have a gradient for it to get one."""
        found = {id(node.variable): own for node, own in self._defined.items() if hasattr(node, "variable")}
        for index, root in self._roots.items():
            found[id(root)] = found.get(id(root), frozenset()) | {index}
        return [sorted(found.get(id(leaf), self._roots)) for leaf in leaves]

    def writers(self, index: int) -> list[list[int]]:
        """The same for each write that backward makes to this tensor of the state."""
        return [sorted(own) for own in self._writers.get(index, [frozenset(self._roots)])]

    def upstream(self) -> dict[int, list[int]]:
        """The results from which others are computed, with those others."""
        edges = {(following, slot): set[int]() for node in self._reach for following, slot in node.next_functions}
        for node, own in self._reach.items():
            for edge in node.next_functions:
                edges[edge] |= own
        found = {index: edges.get((root.grad_fn, root.output_nr)) for index, root in self._roots.items()}
        return {index: sorted(others) for index, others in found.items() if others and self._roots[index].grad_fn}


def _masked(gradient: torch.Tensor, is_open: torch.Tensor) -> torch.Tensor:
    part = torch.where(is_open.to(gradient.device), training.local(gradient), 0)
    return training.distributed(part, training.spec_of(gradient)) if isinstance(gradient, DTensor) else part
