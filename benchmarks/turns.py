"""Lets processes that share a GPU take turns, so that no timing shares it with another."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch._inductor.runtime import compile_tasks
from torch._inductor.runtime.benchmarking import benchmarker

from ingot.tuning import timing


@dataclasses.dataclass
class Turns:
    """A lock on a file, which a process gives up when it dies. A turn may be taken inside another."""

    path: Path
    held: bool = False
    waited: float = 0.0

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with open(self.path, "w") as file:
            outer, asked = self.held, time.perf_counter()
            if not outer:
                fcntl.flock(file, fcntl.LOCK_EX)
            self.held, self.waited = True, self.waited + time.perf_counter() - asked
            try:
                yield
            finally:
                self.held = outer

    def cover_tuners(self) -> None:
        """From now on, Inductor's and Ingot's tuners in this process take a turn for each measurement."""
        measure = self.alone()(type(benchmarker).benchmark_gpu)

        def warm_and_measure(owner: Any, function: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
            # The first call may compile, which need not keep the others waiting.
            function()
            return measure(owner, function, *args, **kwargs)

        type(benchmarker).benchmark_gpu = warm_and_measure
        timing.time_calls = self.alone()(timing.time_calls)
        timing.time_waits = self.alone()(timing.time_waits)


def share_inductors_assembler() -> None:
    """Inductor's workers take PyTorch's ptxas. A parent with Triton's misses their cache, and compiles all again."""
    compile_tasks._set_triton_ptxas_path()
