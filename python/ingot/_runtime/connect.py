"""Connects a loaded package's communicators to this rank's groups."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import datetime
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ingot import _core
from ingot._runtime import routes
from ingot._runtime.world import SELF
from ingot._torch.collective_ops import Perform
from ingot._torch.distributed import all_groups, default_group, store_of
from ingot.errors import DeviceError, InputError, PackageError

WORLD = "world"
_NCCL_TIMEOUT = 600.0

_local: contextvars.ContextVar[Perform | None] = contextvars.ContextVar("local", default=None)


@contextlib.contextmanager
def locally(perform: Perform) -> Iterator[None]:
    """Packages that are loaded inside run their collectives with this function, and need no other rank."""
    token = _local.set(perform)
    try:
        yield
    finally:
        _local.reset(token)


@dataclasses.dataclass
class _Shared:
    """A group's NCCL communicators, by device and timeout. Making one is slow, so models share them."""

    made: int = 0
    communicators: dict[tuple[str, float], _core.Communicator] = dataclasses.field(default_factory=dict)


_shared: weakref.WeakKeyDictionary[dist.ProcessGroup, _Shared] = weakref.WeakKeyDictionary()


def _nccl(runtime: _core.Runtime, group: dist.ProcessGroup, timeout: float) -> _core.Communicator:
    shared, key = _shared.setdefault(group, _Shared()), (runtime.device(), timeout)
    if key not in shared.communicators or shared.communicators[key].failed():
        store, name = store_of(group), f"ingot/nccl/{shared.made}"
        shared.made += 1
        try:
            if group.rank() == 0:
                store.set(name, _core.Communicator.new_nccl_id())  # type: ignore[arg-type]
            store.wait([name], datetime.timedelta(seconds=timeout))
            identifier = store.get(name)
        except RuntimeError as error:
            raise DeviceError(f"the group's first rank did not load the package in time: {error}") from error
        shared.communicators[key] = _core.Communicator.nccl(runtime, group.rank(), group.size(), identifier, timeout)
    return shared.communicators[key]


def _backends(group: dist.ProcessGroup) -> dict[str, str]:
    """By type of device."""
    return {kind: name for kind, _, name in (pair.partition(":") for pair in dist.get_backend_config(group).split(","))}


def _given(groups: Mapping[str, Any], names: list[str]) -> dict[str, dist.ProcessGroup]:
    found = {name: group.get_group() if isinstance(group, DeviceMesh) else group for name, group in groups.items()}
    for name, group in found.items():
        if name not in names and name != WORLD:
            raise InputError(f"groups names {name!r}, but the package's communicators are {names}")
        if not isinstance(group, dist.ProcessGroup):
            raise InputError(f"groups: expected a process group for {name!r}, got {type(group).__name__}")
    return found


def _find(name: str, ranks: list[int], suits: Callable[[dist.ProcessGroup], bool]) -> dist.ProcessGroup:
    """Ranks make their groups in one order, so all the members choose the same one."""
    found = [group for group in all_groups() if dist.get_process_group_ranks(group) == ranks]
    if not found:
        raise InputError(
            f"the communicator {name!r} needs a process group of the ranks {ranks}: make the mesh or the group "
            "before loading the package"
        )
    return max(found, key=lambda group: (suits(group), group.group_desc in (name, f"mesh_{name}")))


def connect(
    runtime: _core.Runtime, groups: Mapping[str, Any] | None = None, timeout: float | None = None, nccl: bool = True
) -> None:
    """See `ingot.load`. Where NCCL is called directly, the ranks of a group wait for one another here."""
    declared = _core.communicators(runtime)
    world_size = declared[0][1]
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 1e9):
        raise InputError(f"expected a timeout of more than 0 seconds and at most 1e9, got {timeout!r}")
    alone = [name for name, _, _ in declared] == [SELF]
    if not dist.is_initialized():
        if alone and world_size == 1:
            return
        need = "was made for its place" if alone else "runs collectives"
        raise InputError(
            f"the package {need} in a world of {world_size} rank(s): call "
            "torch.distributed.init_process_group before loading it"
        )
    given = _given(groups or {}, [name for name, _, _ in declared])
    world = given.get(WORLD) or default_group()
    rank, members = world.rank(), dist.get_process_group_ranks(world)
    if len(members) != world_size:
        raise PackageError(f"the package was made for a world of {world_size} rank(s), but this one has {len(members)}")
    device = torch.device(runtime.device().replace("hip", "cuda"))
    if alone:
        _core.Communicator.routed(runtime, 0, 1, routes.Grouped(world, device, None)).connect(
            runtime, SELF, rank, world_size
        )
        return
    chosen: dict[str, dist.ProcessGroup] = {}
    for name, _, sets in declared:
        ranks = next(([members[r] for r in ranks] for ranks in sets if rank in ranks), None)
        if ranks is None:
            raise PackageError(f"rank {rank} is in no group of the communicator {name!r}, which has {sets}")
        chosen[name] = given.get(name) or _find(name, ranks, lambda group: device.type in _backends(group))
        if (found := dist.get_process_group_ranks(chosen[name])) != ranks:
            raise InputError(f"groups: expected the ranks {ranks} for {name!r}, got {found}")
    for name, group in chosen.items():
        if (perform := _local.get()) is not None:
            route: routes.Route = routes.Local(group, device, perform)
        elif nccl and runtime.device().startswith("cuda") and _backends(group).get("cuda") == "nccl":
            _nccl(runtime, group, timeout or _NCCL_TIMEOUT).connect(runtime, name, rank, world_size)
            continue
        elif device.type in _backends(group):
            route = routes.Grouped(group, device, timeout)
        else:
            raise InputError(f"the process group for {name!r} has no back end for {device}, only {_backends(group)}")
        _core.Communicator.routed(runtime, group.rank(), group.size(), route).connect(runtime, name, rank, world_size)
