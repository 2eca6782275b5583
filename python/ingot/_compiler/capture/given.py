"""The arguments of a traced call. Of its changes, only writes to tensors and to attributes reach a package's caller."""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler.capture.holders import Attributes, holders_of
from ingot._compiler.capture.reach import WHOLE, Snapshot, changes
from ingot._compiler.capture.tape import Layout
from ingot._compiler.capture.trees import nodes_of, number_of, open_node
from ingot._torch.dispatch import DisableTorchFunction
from ingot.errors import ExportError


class Given:
    def __init__(self, arguments: list[Any]) -> None:
        nodes = [node for argument in arguments for node in nodes_of(argument)]
        self._layouts = [(node, Layout.of(node)) for node in nodes if isinstance(node, torch.Tensor)]
        self._before: Snapshot = {
            holder: (type(node).__name__, holder.read())
            for node in nodes
            if open_node(node)
            for holder in holders_of(node)
            if type(holder) is not Attributes or number_of(node) is None
        }

    def added_keys(self, result: Any) -> list[str]:
        """Refuses every change but one: a dict that is returned may gain items, since the result has them."""
        with DisableTorchFunction():
            reshaped = not all(layout.equals(tensor) for tensor, layout in self._layouts)
        if reshaped:
            raise ExportError(
                "the model changes the sizes or strides of an input in place, which a package cannot do to its "
                "caller's tensor; take a view, as with unsqueeze() for unsqueeze_()"
            )
        returned, added = set(map(id, nodes_of(result))), []
        for change in changes(self._before):
            owner = change.holder.owner
            grown = change.key is WHOLE and all(k in change.new and change.new[k] is v for k, v in change.old.items())
            if not (grown and type(owner) is dict and id(owner) in returned):
                keys = [change.key] if change.key is not WHOLE else list(change.old.keys() ^ change.new.keys())
                raise ExportError(
                    f"the model changes the item {(keys or [0])[0]!r} of a {self._before[change.holder][0]} that it is "
                    "given, which a package cannot do to its caller's; change a copy, and return what is needed"
                )
            added += [key for key in change.new if key not in change.old]
        return added
