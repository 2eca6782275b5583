"""Compiles generated kernels in other processes. A third of Triton's work is Python, which threads do in turns.

A helper only fills Triton's cache. It is a new process without PyTorch, since a fork of the user's could hang.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import io
import itertools
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import triton

from ingot._compiler.triton import helper, written
from ingot._torch import patches, toolchain

# Threads compile so many kernels in the time that the helpers take to start.
_WITHOUT_HELP = 8
_FEWEST_CORES = 4


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, triton.JITFunction):
            return NotImplemented
        if not hasattr(value, "recipe"):
            raise pickle.PicklingError("only the user's process can make the user's kernel")
        return written.kernel_from, value.recipe


class _Helpers:
    """One for each core. They start with the first job, unless `start` has been called."""

    def __init__(self) -> None:
        self.cores = len(os.sched_getaffinity(0))
        self._starting = threading.Lock()
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._program: subprocess.Popen[bytes] | None = None
        self._signal: Connection | None = None

    def start(self) -> None:
        with self._starting:
            if self._program is not None or self.cores < _FEWEST_CORES:
                return
            (self._signal, *ours), theirs = zip(*(multiprocessing.Pipe() for _ in range(1 + self.cores)), strict=True)
            numbers = [pipe.fileno() for pipe in theirs]
            settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_PTXAS_PATH": toolchain.assembler(0).path}
            command = [sys.executable, "-P", helper.__file__, *map(str, numbers)]
            # Ctrl-C is for this process. Helpers end when their sockets close.
            self._program = subprocess.Popen(
                command, env=os.environ | settings, pass_fds=numbers, start_new_session=True
            )
            for pipe in ours:
                self._idle.put(pipe)

    def are_ready(self) -> bool:
        return self._signal is not None and self._signal.poll()

    def run(self, job: bytes) -> None:
        self.start()
        pipe = self._idle.get()
        with contextlib.suppress(EOFError, OSError):
            pipe.send_bytes(job)
            pipe.recv_bytes()
        self._idle.put(pipe)

    def close(self) -> None:
        if self._program is not None:
            os.killpg(self._program.pid, signal.SIGKILL)
            self._program.wait()
        self._program = self._signal = None
        while not self._idle.empty():
            self._idle.get().close()


_shared = contextvars.ContextVar[_Helpers | None]("helpers", default=None)


@contextlib.contextmanager
def started() -> Iterator[None]:
    """Helpers start now, beside the trace, and serve every pool that is made inside."""
    with contextlib.closing(_Helpers()) as helpers:
        helpers.start()
        token = _shared.set(helpers)
        try:
            yield
        finally:
            _shared.reset(token)


class Pool(concurrent.futures.ThreadPoolExecutor):
    """A thread for each core. They hand their work to helpers once those are ready, or there is enough for them."""

    def __init__(self) -> None:
        self._helpers, self._owns = _shared.get() or _Helpers(), _shared.get() is None
        super().__init__(self._helpers.cores, initializer=patches.for_workers())
        self._jobs, self.run = itertools.count(), self._helpers.run

    def job_of(self, *parts: Any) -> bytes | None:
        """For a kernel that is not in the cache; or None, if this process is to compile it."""
        try:
            _Pickler(job := io.BytesIO()).dump(parts)
        except (pickle.PicklingError, TypeError, AttributeError):
            return None
        pays = self._helpers.are_ready() or next(self._jobs) >= _WITHOUT_HELP
        return job.getvalue() if self._helpers.cores >= _FEWEST_CORES and pays else None

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        if self._owns:
            self._helpers.close()
