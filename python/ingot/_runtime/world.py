"""Names process groups in a way that holds on every rank, for a plan's `world`."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch.distributed as dist

Groups = tuple[tuple[int, ...], ...]
# A plan with no collective has a communicator of this name if it depends on the world. Connecting it checks the world.
SELF = "self"


@dataclasses.dataclass(frozen=True)
class Communicator:
    """`groups` are this rank's and those that do the same job elsewhere."""

    label: str
    groups: Groups
    world_size: int


def tiling(ranks: list[int], world_size: int) -> Groups:
    """The shifted copies of a group that cover the world, as along an axis of a mesh; failing that, the group alone."""
    offsets = [rank - min(ranks) for rank in ranks]
    free, groups = set(range(world_size)), []
    for first in range(world_size):
        if first in free:
            groups.append(group := tuple(first + offset for offset in offsets))
            if not free.issuperset(group):
                return (tuple(ranks),)
            free.difference_update(group)
    return tuple(groups) if tuple(ranks) in groups else (tuple(ranks),)


def describe(group: dist.ProcessGroup) -> Communicator:
    ranks, size = dist.get_process_group_ranks(group), dist.get_world_size()
    label = "group" if group.group_desc in ("", "undefined", "world") else group.group_desc.removeprefix("mesh_")
    label = "world" if ranks == list(range(size)) else label
    return Communicator(label, tiling(ranks, size), size)


class World:
    """The communicators of one plan. Process groups with the same ranks become one."""

    def __init__(self) -> None:
        self._names: dict[Groups, str] = {}
        self._size = 0

    def index(self, communicator: Communicator) -> int:
        if communicator.groups not in self._names:
            name = communicator.label
            while name in self._names.values():
                name += f"_{len(self._names)}"
            self._names[communicator.groups] = name
        self._size = communicator.world_size
        return list(self._names).index(communicator.groups)

    def fields(self, *, for_this_rank: bool, for_this_size: bool = False) -> dict[str, Any]:
        """What to add to the plan."""
        if not self._names and (for_this_rank or for_this_size):
            size = dist.get_world_size()
            self.index(Communicator(SELF, tiling([0], size), size))
        if not self._names:
            return {}
        communicators = [{"name": name, "groups": list(map(list, groups))} for groups, name in self._names.items()]
        rank = {"rank": dist.get_rank()} if for_this_rank else {}
        return {"world": {"size": self._size, **rank, "communicators": communicators}}
