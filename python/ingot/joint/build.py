"""Takes one call through capture, the joint passes, partitioning and the other passes."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import fx

from ingot._torch import training
from ingot.errors import ExportError
from ingot.joint import graphs, repro
from ingot.joint.call import Call
from ingot.joint.calling import Calling
from ingot.joint.capture import capture
from ingot.joint.partition import Partitioned, partition
from ingot.joint.passes import Backend, Pass, Passes
from ingot.joint.step import BoxedFunction, Step


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@dataclasses.dataclass
class Builder:
    passes: Passes
    dump: pathlib.Path | None = None
    repro: pathlib.Path | None = None
    _dumped: int = 0

    def __call__(self, call: Call) -> Step:
        captured = capture(call)
        with training.without_autocast():
            backend: Backend | None = self.passes.backend.function() if self.passes.backend else None
            partitioned = self._partitioned(captured.graph, captured.calling, backend)
            forward, backward = self._callables(partitioned, backend)
        captured.context.guards += backend.guards if backend else []
        calling = partitioned.calling
        return Step(calling, forward, backward, captured.call, captured.context, captured.generators, captured.meshes)

    def _partitioned(self, joint: fx.GraphModule, calling: Calling, backend: Backend | None) -> Partitioned:
        self._write(joint, "joint", "traced")
        for each in self.passes.joint:
            joint = self._apply(each, joint, "joint", calling)
            if not isinstance(joint, fx.GraphModule):
                raise ExportError(f"joint pass {each.name} must give a GraphModule or None, not {type(joint).__name__}")
        if backend is not None:
            with self._reporting(self.passes.backend, {"joint": joint}, calling):
                joint = backend.prepare(joint)
        with self._reporting(None, {"joint": joint}, calling):
            return partition(joint, calling, fused=backend is not None and backend.fuses)

    def _callables(
        self, partitioned: Partitioned, backend: Backend | None
    ) -> tuple[BoxedFunction, BoxedFunction | None]:
        sides: dict[str, Any] = partitioned.sides()
        for side, graph in sides.items():
            self._write(graph, side, "partitioned")
        for each in self.passes.after:
            if each.name != "cudagraph" and not all(isinstance(graph, fx.GraphModule) for graph in sides.values()):
                raise ExportError(
                    f"an earlier pass left no graph for {each.name} to work on; move {each.name} before it"
                )
            if each.name != "cudagraph" and each is not self.passes.backend:
                sides = {side: self._apply(each, graph, side, partitioned.calling) for side, graph in sides.items()}
        if backend is None:
            forward, backward = _boxed(sides["forward"]), _boxed(sides["backward"]) if partitioned.backward else None
        else:
            with self._reporting(self.passes.backend, sides, partitioned.calling):
                forward, backward = backend.compile(
                    Partitioned(sides["forward"], sides.get("backward"), partitioned.calling)
                )
        if self.passes.after and self.passes.after[-1].name == "cudagraph":
            forward, backward = self.passes.after[-1].function(partitioned, forward, backward)
        return forward, backward

    def _apply(self, each: Pass, graph: fx.GraphModule, side: str, calling: Calling) -> Any:
        with self._reporting(each, {side: graph}, calling):
            result = each.checked(graph)
        if isinstance(result, fx.GraphModule):
            self._write(result, side, re.sub(r"\W", "", each.name))
        return result

    @contextlib.contextmanager
    def _reporting(self, each: Pass | None, sides: dict[str, fx.GraphModule], calling: Calling) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            what = "partitioning" if each is None else f"pass {each.name}"
            message = f"{what} failed on the {' or '.join(sides)} graph with {type(error).__name__}: {error}"
            if self.repro is None:
                raise ExportError(f"{message}\nPass repro='repro.py' for a script that repeats this.") from error
            path = self.repro.with_stem(f"{self.repro.stem}_rank{_rank()}") if _rank() else self.repro
            try:
                repro.write(path, sides, each, calling, message)
            except Exception as other:
                raise ExportError(f"{message}\n{path} could not be written: {other}") from error
            raise ExportError(f"{message}\n{path} repeats this.") from error

    def _write(self, graph: fx.GraphModule, side: str, stage: str) -> None:
        if self.dump is not None and _rank() == 0:
            self.dump.mkdir(parents=True, exist_ok=True)
            text = graph.print_readable(print_output=False, include_stride=True, include_device=True)
            (self.dump / f"{self._dumped:03}_{side}_{stage}.txt").write_text(text)
            self._dumped += 1


def _boxed(compiled: fx.GraphModule | Callable[..., Any]) -> BoxedFunction:
    return graphs.boxed(compiled) if isinstance(compiled, fx.GraphModule) else lambda inputs: compiled(*inputs)
