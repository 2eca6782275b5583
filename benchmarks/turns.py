"""Lets processes that share a GPU take turns, so that no timing shares it with another."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton.testing
from torch._inductor.runtime import compile_tasks
from torch._inductor.runtime.benchmarking import benchmarker

from ingot._compiler.tune import timing


@dataclasses.dataclass
class Turns:
    """A lock on a file, which a process gives up when it dies. A turn may be taken inside another."""

    path: Path
    held: bool = False
    waited: float = 0.0
    clock: Callable[[], float] = time.perf_counter

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with open(self.path, "w") as file:
            outer, asked, priority = self.held, self.clock(), os.getpriority(os.PRIO_PROCESS, 0)
            if not outer:
                fcntl.flock(file, fcntl.LOCK_EX)
            self.held, self.waited = True, self.waited + self.clock() - asked
            # Where that is allowed, the thread that measures does not queue for a core behind compilers.
            with contextlib.suppress(PermissionError):
                os.setpriority(os.PRIO_PROCESS, 0, -15)
            try:
                yield
            finally:
                os.setpriority(os.PRIO_PROCESS, 0, priority)
                self.held = outer

    def cover_tuners(self) -> None:
        """From now on, Inductor's, Triton's and Ingot's tuners in this process take a turn for each measurement."""

        def warmed(measure: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(measure)
            def warm_and_measure(function: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
                # The first call may compile, which need not keep the others waiting.
                function()
                torch.cuda.synchronize()
                with self.alone():
                    return measure(function, *args, **kwargs)

            return warm_and_measure

        benchmarker.benchmark_gpu = warmed(benchmarker.benchmark_gpu)
        triton.testing.do_bench = warmed(triton.testing.do_bench)
        timing.time_calls = self.alone()(timing.time_calls)
        timing.time_waits = self.alone()(timing.time_waits)


def share_inductors_assembler() -> None:
    """Inductor's workers take PyTorch's ptxas. A parent with Triton's misses their cache, and compiles all again."""
    compile_tasks._set_triton_ptxas_path()
