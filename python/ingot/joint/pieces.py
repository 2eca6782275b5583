"""Cuts a large backward graph into a few plans. A plan holds its inputs to its end, so only a cut can free them."""

from __future__ import annotations

import itertools
import operator

import torch
from torch import fx

from ingot.joint import graphs
from ingot.joint.convention import BackwardChain

aten = torch.ops.aten
# A cut makes all parallel branches meet, and costs a launch. It has to save this much.
WORTHWHILE_BYTES = 128 << 20
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.alias.default)


def _is_light(node: fx.Node) -> bool:
    """Each piece that needs such a node has its own copy."""
    return node.op == "get_attr" or graphs.is_view(node)


def _is_elementwise(node: fx.Node) -> bool:
    converts = node.target is aten._to_copy.default
    return converts or node.target in _RESHAPES or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _heir(saved: fx.Node) -> fx.Node | None:
    """The one tensor, of the same size, that elementwise ops make of `saved`, if nothing else reads it."""
    reached, pending = {saved}, [saved]
    while pending:
        found = set(filter(_is_elementwise, pending.pop().users)) - reached
        reached |= found
        pending += found
    read = {graphs.base_of(node) for node in reached if not reached.issuperset(node.users)}
    if len(read) != 1 or (heir := read.pop()) is saved:
        return None
    # Whatever comes after the heir would need the old values.
    if any(node > heir and graphs.base_of(node) is not heir for node in reached):
        return None
    old, new = saved.meta["val"], heir.meta["val"]
    fits = (old.dtype, old.numel()) == (new.dtype, new.numel()) and old.is_contiguous() and new.is_contiguous()
    return heir if fits else None


def _overwrite(graph: fx.GraphModule, saved: fx.Node, heir: fx.Node) -> fx.Node:
    """Stores the heir in the saved tensor's memory, where its users then find it. A cut must follow the store."""
    users = list(heir.users)
    with graph.graph.inserting_before(heir.next):
        values = graph.graph.call_function(aten.view.default, (heir, list(saved.meta["val"].shape)))
        store = graph.graph.call_function(aten.copy_.default, (saved, values))
        moved = graph.graph.call_function(aten.view.default, (saved, list(heir.meta["val"].shape)))
    values.meta, store.meta, moved.meta = ({"val": like.meta["val"]} for like in (saved, saved, heir))
    for user in users:
        user.replace_input_with(heir, moved)
    return store


class _Work:
    """The nodes that do work, in order, and the bytes that are held at each place before one of them."""

    def __init__(self, graph: fx.GraphModule, own: set[fx.Node]) -> None:
        self.nodes = [node for node in graphs.body_of(graph) if not _is_light(node)]
        self.made = {node: place for place, node in enumerate(self.nodes)}
        self.last = {graphs.base_of(read): place for node, place in self.made.items() for read in node.all_input_nodes}
        end, results = len(self.nodes), set(map(graphs.base_of, graphs.outputs_of(graph)))
        self.last |= dict.fromkeys(results - self.made.keys(), end - 1)
        saved, passing, finished, blocked = ([0] * (end + 2) for _ in range(4))

        def hold(changes: list[int], first: int, last: int, amount: int) -> None:
            changes[first] += amount
            changes[last + 1] -= amount

        for node in own:
            hold(saved, 0, self.last.get(node, 0), graphs.size_of(node))
        for node, place in self.made.items():
            last = self.last.get(node, place)
            hold(*((finished, place + 1, end) if node in results else (passing, place + 1, last)), graphs.size_of(node))
            # Until its wait, a collective's result is not there.
            if not isinstance(node.meta.get("val"), torch.Tensor) or graphs.is_collective(graphs.producer(node)):
                hold(blocked, place + 1, last, 1)
        self._saved, self._passing, self._finished, self.blocked = (
            list(itertools.accumulate(changes)) for changes in (saved, passing, finished, blocked)
        )

    def peak(self, begin: int, end: int) -> int:
        """What a piece holds outside its arena."""
        return self._saved[begin] + self._passing[begin] + self._passing[end] + self._finished[end]

    def cuts(self, forced: set[int]) -> list[int]:
        """The fewest places that come close to the lowest peak, with both ends. Nothing fuses into a heavy op."""
        end = len(self.nodes)
        heavy = {place for node, place in self.made.items() if graphs.is_heavy(node) and not self.blocked[place]}
        places = sorted({0, end} | forced | heavy)

        def best(limit: int | None) -> tuple[int, int, list[int]]:
            ways = {0: (0, 0, [0])}
            for stop in places[1:]:
                options = [
                    (count + (limit is not None), max(peak, self.peak(start, stop)), start)
                    for start, (count, peak, _) in ways.items()
                    if limit is None or self.peak(start, stop) <= limit
                ]
                if options:
                    count, peak, start = min(options)
                    way = count, peak, [*ways[start][2], stop]
                    ways = {stop: way} if stop in forced else ways | {stop: way}
            return ways[end]

        lowest = best(None)[1]
        if not forced and self.peak(0, end) - lowest < WORTHWHILE_BYTES:
            return [0, end]
        return best(lowest + lowest // 100)[2]


def cut(backward: fx.GraphModule, own: list[int]) -> tuple[list[fx.GraphModule], BackwardChain] | None:
    """`own` are the inputs that only backward holds. None if one plan does as well."""
    inputs = graphs.inputs_of(backward)
    total = sum(graphs.size_of(inputs[index]) for index in own)
    if total < WORTHWHILE_BYTES or all(map(_is_light, graphs.body_of(backward))):
        return None
    graph = graphs.extract(backward, inputs, graphs.body_of(backward), graphs.outputs_of(backward))
    slots = graphs.inputs_of(graph)
    for node in graph.graph.find_nodes(op="call_function", target=operator.getitem):
        node.all_input_nodes[0].append(node)
    held, results = {slots[index] for index in own}, set(map(graphs.base_of, graphs.outputs_of(graph)))
    stores, work = {}, _Work(graph, held)
    for index in own:
        # Such a tensor, as the logits are, would by itself set the size of the arena.
        heir = _heir(slots[index]) if graphs.size_of(slots[index]) >= max(WORTHWHILE_BYTES, total // 8) else None
        if heir in work.made and heir not in results and not work.blocked[work.made[heir] + 1]:
            stores[index] = _overwrite(graph, slots[index], heir)
            work = _Work(graph, held)
    places = work.cuts({work.made[store] + 1 for store in stores.values()})
    if len(places) == 2:
        return None

    outputs, pieces, takes = graphs.outputs_of(graph), [], []
    home = {node: work.made.get(graphs.base_of(node), places[-1] - 1) for node in outputs}
    for begin, end in itertools.pairwise(places):
        body = work.nodes[begin:end]
        gives = [node for node in body if work.last.get(node, 0) >= end]
        gives = list(dict.fromkeys([*gives, *(node for node, place in home.items() if begin <= place < end)]))
        earlier = {node for node in slots if not _is_light(node)}
        body = graphs.on_demand([*body, *gives], earlier)
        used = {*gives, *(read for node in body for read in node.all_input_nodes)} & earlier
        takes.append([index for index, node in enumerate(slots) if node in used])
        pieces.append(graphs.extract(graph, [slots[index] for index in takes[-1]], body, gives))
        slots += gives
    latest = {node: index for index, node in enumerate(slots)}
    return pieces, BackwardChain(takes, [latest[node] for node in outputs], list(stores))
