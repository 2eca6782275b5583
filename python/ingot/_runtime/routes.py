"""Adapter over process groups: runs the collectives of a loaded package through one."""

from __future__ import annotations

import abc
import dataclasses
import datetime
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ingot._runtime.arrays import Torch
from ingot._torch.collective_ops import Collective, Tensors
from ingot._torch.distributed import all_gather, c10d
from ingot._torch.functional_collectives import REDUCTIONS

Factor = float | torch.Tensor | None


class Route(abc.ABC):
    """What the runtime calls. The tensors are its own memory, and have one axis."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = group
        self._torch = Torch(device.type != "cpu", device.index or 0)

    def start(
        self,
        ticket: int,
        kind: str,
        reduction: str,
        root: int,
        sends: list[Any],
        receives: list[Any],
        send_counts: list[int],
        receive_counts: list[int],
        factor: Any,
        stream: int,
    ) -> None:
        reduces = kind in ("all_reduce", "reduce", "reduce_scatter")
        counts = tuple(send_counts), tuple(receive_counts)
        collective = Collective(kind, self._group, reduction if reduces else None, root, *counts)
        wrap = self._torch.wrap
        with self._torch.working_on(stream):
            factor = factor if factor is None or isinstance(factor, float) else wrap(factor)
            self._start(ticket, collective, list(map(wrap, sends)), list(map(wrap, receives)), factor)

    def wait(self, ticket: int, stream: int) -> None:
        with self._torch.working_on(stream):
            self._wait(ticket)

    @abc.abstractmethod
    def _start(
        self, ticket: int, collective: Collective, sends: Tensors, receives: Tensors, factor: Factor
    ) -> None: ...

    def _wait(self, ticket: int) -> None:
        return


class Local(Route):
    """Completes each collective at once, with a function that needs no other rank."""

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, perform: Callable[[Collective, Tensors, Tensors], None]
    ) -> None:
        super().__init__(group, device)
        self._perform = perform

    def _start(self, ticket: int, collective: Collective, sends: Tensors, receives: Tensors, factor: Factor) -> None:
        self._perform(collective, [send if factor is None else send * factor for send in sends], receives)


@dataclasses.dataclass
class _Running:
    work: Any
    # Gives the result its place, where the group could not write it there.
    finish: Callable[[], Any] | None = None


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Every back end can move bytes, and reduce truth values as bytes."""
    return tensor.view(torch.uint8)


def _wait_for_all(running: list[_Running]) -> None:
    """The runtime reuses its memory after a failure too, so nothing may be left running."""
    failure: Exception | None = None
    for one in running:
        try:
            one.work.wait()
            if one.finish is not None:
                one.finish()
        except Exception as error:
            failure = failure or error
    if failure is not None:
        raise failure


class Grouped(Route):
    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: float | None) -> None:
        super().__init__(group, device)
        self._timeout = timeout
        self._running: dict[int, list[_Running]] = {}

    def _start(self, ticket: int, collective: Collective, sends: Tensors, receives: Tensors, factor: Factor) -> None:
        pairs = [
            (_bytes(send), _bytes(receive)) if send.dtype == torch.bool else (send, receive)
            for send, receive in zip(sends, receives, strict=True)
            # In an all-to-all, other ranks may have something to exchange when this one has not.
            if send.numel() or collective.kind == "all_to_all"
        ]
        running: list[_Running] = []
        try:
            running.extend(self._issue(collective, pairs, factor))
        except BaseException:
            _wait_for_all(running)
            raise
        self._running[ticket] = running

    def _wait(self, ticket: int) -> None:
        _wait_for_all(self._running.pop(ticket))

    def _options(self, options: Any, collective: Collective) -> Any:
        """The timeout belongs to the collective, not to the wait, so that the group stops using the memory too."""
        if self._timeout is not None:
            options.timeout = datetime.timedelta(seconds=max(self._timeout, 1e-3))
        if collective.reduction is not None:
            options.reduceOp = REDUCTIONS[collective.reduction]
        if collective.kind in ("reduce", "broadcast"):
            options.rootRank = collective.root
        return options

    def _issue(
        self, collective: Collective, pairs: list[tuple[torch.Tensor, torch.Tensor]], factor: Factor
    ) -> Iterator[_Running]:
        group: Any = self._group
        if collective.kind == "reduce_scatter" and pairs:
            terms = [send if factor is None else send * factor for send, _ in pairs]
            options = self._options(c10d.ReduceScatterOptions(), collective)
            yield _Running(group.reduce_scatter_tensor_coalesced([receive for _, receive in pairs], terms, options))
            return
        for send, receive in pairs:
            yield self._issue_one(collective, send, receive, factor)

    def _issue_one(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor, factor: Factor) -> _Running:
        group: Any = self._group
        if collective.kind == "all_reduce":
            term = receive.copy_(send) if factor is None else torch.mul(send, factor, out=receive)
            return _Running(group.allreduce([term], self._options(c10d.AllreduceOptions(), collective)))
        if collective.kind == "reduce":
            # Gloo uses the other ranks' tensors as scratch space.
            term = send.clone() if factor is None else send * factor
            work = group.reduce([term], self._options(c10d.ReduceOptions(), collective))
            return _Running(work, (lambda: receive.copy_(term)) if group.rank() == collective.root else None)
        if collective.kind == "broadcast":
            options = self._options(c10d.BroadcastOptions(), collective)
            return _Running(group.broadcast([_bytes(receive.copy_(send))], options))
        if collective.kind == "all_gather":
            options = self._options(c10d.AllgatherOptions(), collective)
            return _Running(all_gather(group, _bytes(receive), _bytes(send), options))
        sizes = [[n * send.itemsize for n in side] for side in (collective.receive_counts, collective.send_counts)]
        options = self._options(c10d.AllToAllOptions(), collective)
        return _Running(group.alltoall_base(_bytes(receive), _bytes(send), *sizes, options))
