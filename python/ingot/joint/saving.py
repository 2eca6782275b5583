"""Adapter over PyTorch's fake process group: `ingot.joint.save` writes a module's steps for one rank or for all."""

from __future__ import annotations

import dataclasses
import os
import pathlib
from typing import Any

import torch.distributed as dist

from ingot._backend import build
from ingot._backend.package import PackageWriter
from ingot._compiler.pipeline import places
from ingot._torch.distributed import as_rank
from ingot.errors import ExportError, InputError
from ingot.joint import plans, saved
from ingot.joint.module import Compiled
from ingot.joint.step import Step


def _place(items: list[Any], item: Any) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)


class _SavedSteps:
    """Ranks whose graphs are the same share their entries."""

    def __init__(self, world_size: int) -> None:
        self.record: dict[str, Any] = {
            "version": saved.VERSION,
            "world_size": world_size,
            "models": [],
            "steps": [],
            "ranks": {},
        }
        self._package = PackageWriter()
        self._entries: dict[str, list[str]] = {}

    def add(self, rank: int, compiled: Any) -> None:
        if not isinstance(compiled, Compiled) or not hasattr(compiled._obtain, "passes"):
            raise InputError(f"save: expected a module from ingot.joint.compile, got {type(compiled).__name__}")
        passes = compiled._obtain.passes.names
        if "ingot" not in passes["passes"]:
            raise ExportError(f'only a step of the ingot pass can be saved: add "ingot" to passes {passes["passes"]}')
        if not compiled._steps:
            raise ExportError("the module has no step to save: give ingot.joint.compile an example")
        for key, step in compiled._steps.items():
            if step.context.unsettled and key not in compiled._earlier:
                raise ExportError(
                    f"forward reads and changes {step.context.unsettled!r}, so its second call needs another step: "
                    "call the module twice and then save, or give that its last value before compiling"
                )
        steps = [*compiled._steps.values(), *compiled._earlier.values()]
        changes = [step.context.difference() for step in steps if not step.context.unsettled]
        if changes and all(changes):
            raise ExportError(f"the step was compiled for another {changes[0]}; call the module again, then save")
        model = saved.describe(compiled._state) | {"list of passes": str(passes)}
        self.record["ranks"][str(rank)] = {
            "model": _place(self.record["models"], model),
            "steps": [_place(self.record["steps"], self._step(step)) for step in steps],
        }

    def _step(self, step: Step) -> dict[str, Any]:
        assert isinstance(step.forward, plans.Planned)
        pair = step.forward.pair
        if pair.problem:
            raise ExportError(f"the step cannot be saved: {pair.problem}")
        calling = step.calling.to_json()
        names = pair.finished(self._lower, self._package, f"_{len(self._entries)}" if self._entries else "")
        entries = [dataclasses.asdict(c) | {"entry": name} for name, c in zip(names, pair.conventions().values())]
        context = step.context.to_json(pair.guards)
        record = {"calling": calling, "context": context, "halves": entries, "device": pair.device.type}
        return record | ({"chain": dataclasses.asdict(pair.chain)} if pair.chain else {})

    def _lower(self, builds: list[build.Build]) -> list[str]:
        if (key := build.key_of(builds)) not in self._entries:
            self._package.add(builds)
            self._entries[key] = [each.entry.name for each in builds]
        return self._entries[key]

    def write(self, path: pathlib.Path) -> None:
        with build.compiling(), places.replacing(path, "saved step") as written:
            self._package.write(written, {saved.FIELD: self.record})


def save(compiled: Any, path: str | os.PathLike[str], world_size: int | None) -> None:
    destination = pathlib.Path(path)
    places.check(destination, "saved step")
    if world_size is None:
        rank, size = saved.place_in_world()
        (steps := _SavedSteps(size)).add(rank, compiled)
        steps.write(destination)
    else:
        if not isinstance(world_size, int) or world_size < 1:
            raise InputError(f"save: expected a world_size of 1 or more, got {world_size!r}")
        if isinstance(compiled, Compiled) or not callable(compiled):
            raise InputError("save: with world_size, expected a function that builds and compiles one rank's model")
        if dist.is_initialized():
            raise InputError("save: with world_size, expected a process that has no process group of its own")
        steps = _SavedSteps(world_size)
        for rank in range(world_size):
            with as_rank(rank, world_size), plans.only_traced():
                steps.add(rank, compiled())
                # Tuning may load the plans, which needs a world.
                if rank == world_size - 1:
                    steps.write(destination)
