"""Process groups and device meshes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import _functional_collectives, distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from ingot._torch.patching import in_this_thread

_QUESTIONS = (
    (dist.ProcessGroup, "rank", "asked_rank"),
    (DeviceMesh, "get_coordinate", "asked_rank"),
    (DeviceMesh, "_sym_get_coordinate", "asked_rank"),
    (dist.ProcessGroup, "size", "asked_world_size"),
    (DeviceMesh, "size", "asked_world_size"),
)
_worlds = itertools.count(1)


def all_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def default_group() -> dist.ProcessGroup:
    return distributed_c10d._get_default_group()


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return distributed_c10d._get_process_group_store(group)


def all_gather(group: Any, *arguments: Any) -> Any:
    return group._allgather_base(*arguments)


@contextlib.contextmanager
def questions_watched(watched: Callable[[Callable[..., Any], str], Any]) -> Iterator[None]:
    """A trace holds the answer to each question about the rank or the world's size, and nothing else shows them."""
    with contextlib.ExitStack() as stack:
        for owner, name, note in _QUESTIONS if dist.is_initialized() else ():
            if hasattr(owner, name):
                stack.enter_context(in_this_thread(owner, **{name: watched(getattr(owner, name), note)}))
        yield


@contextlib.contextmanager
def plain_results() -> Iterator[None]:
    """Nothing is in flight, so functional collectives need not wrap their results to wait for them later."""
    with in_this_thread(_functional_collectives, _maybe_wrap_tensor=lambda tensor: tensor):
        yield


@contextlib.contextmanager
def as_rank(rank: int, world_size: int) -> Iterator[None]:
    """A world whose collectives do nothing.

    DTensor caches by mesh what it works out from this rank's place, and equal meshes of two ranks compare equal. The
    field that tells them apart when ranks are threads does so here.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    mark = -next(_worlds)

    def marking(mesh: DeviceMesh, name: str, value: Any) -> None:
        object.__setattr__(mesh, name, mark if name == "_thread_id" else value)

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        with in_this_thread(DeviceMesh, __setattr__=marking):
            yield
    finally:
        dist.destroy_process_group()
