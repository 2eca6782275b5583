"""Lets processes that share a GPU take turns, so that no timing shares it with another."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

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
        type(benchmarker).benchmark_gpu = self.alone()(type(benchmarker).benchmark_gpu)
        timing.time_calls = self.alone()(timing.time_calls)
