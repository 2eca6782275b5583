"""An object in a process of its own, which can be paused while another is timed."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# Workers are forked from a server that has done the slow imports, and that must not have opened the GPU.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
CONTEXT = multiprocessing.get_context("forkserver")
# `transformers` is not among them: it imports torchao where that is installed, which does open the GPU.
CONTEXT.set_forkserver_preload(["torch._inductor.compile_fx", "torchvision"])


class WorkerError(Exception):
    """One contender's failure. It is a line of the report, and does not end the run."""


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def cpu_seconds() -> float:
    """Of this worker and every process that it started, ended or not."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:15])) if int(fields[2]) == os.getpgrp() else 0
    return ticks / os.sysconf("SC_CLK_TCK")


def _serve(pipe: Connection, build: Callable[..., Any], args: tuple[Any, ...]) -> None:
    os.setpgrp()
    served = None
    while True:
        method, *arguments = pipe.recv()
        try:
            served = served or build(*args)
            pipe.send((getattr(served, method)(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, summary(error)))


class Worker:
    """Calls the methods of `build(*args)`."""

    def __init__(self, build: Callable[..., Any], *args: Any) -> None:
        self.pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_serve, args=(theirs, build, args))
        self._process.start()
        theirs.close()

    def ask(self, method: str, *args: Any) -> None:
        # A worker that has died is reported by `answer`.
        with contextlib.suppress(OSError):
            self.pipe.send((method, *args))

    def answer(self, seconds: float | None = None) -> Any:
        if not self.pipe.poll(seconds):
            self.close()
            raise WorkerError("it ran out of time")
        try:
            result, failure = self.pipe.recv()
        except (EOFError, OSError):
            raise WorkerError("its process died") from None
        if failure:
            raise WorkerError(failure)
        return result

    def call(self, method: str, *args: Any, seconds: float | None = None) -> Any:
        self.ask(method, *args)
        return self.answer(seconds)

    def signal(self, number: signal.Signals) -> None:
        """Reaches the compilers that it started too."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def close(self) -> None:
        if self._process.is_alive():
            self.signal(signal.SIGKILL)
            self._process.kill()
        self._process.join()
