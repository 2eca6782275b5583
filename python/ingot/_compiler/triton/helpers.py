"""Compiles generated kernels in other processes. A third of Triton's work is Python, which threads do in turns.

A helper only fills Triton's cache. It is a new process without PyTorch, since a fork of the user's could hang.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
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


class Pool(concurrent.futures.ThreadPoolExecutor):
    """A thread for each core, and as many helpers once there is enough for them to do."""

    def __init__(self) -> None:
        self._cores = len(os.sched_getaffinity(0))
        super().__init__(self._cores, initializer=patches.for_workers())
        self._jobs, self._starting = itertools.count(), threading.Lock()
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._program: subprocess.Popen[bytes] | None = None

    def job_of(self, *parts: Any) -> bytes | None:
        """For a kernel that is not in the cache; or None, if this process is to compile it."""
        try:
            _Pickler(job := io.BytesIO()).dump(parts)
        except (pickle.PicklingError, TypeError, AttributeError):
            return None
        return job.getvalue() if self._cores >= _FEWEST_CORES and next(self._jobs) >= _WITHOUT_HELP else None

    def _start(self) -> None:
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(self._cores)), strict=True)
        numbers = [pipe.fileno() for pipe in theirs]
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_PTXAS_PATH": toolchain.assembler(0).path}
        command = [sys.executable, "-P", helper.__file__, *map(str, numbers)]
        # Ctrl-C is for this process. Helpers end when their sockets close.
        self._program = subprocess.Popen(command, env=os.environ | settings, pass_fds=numbers, start_new_session=True)
        for pipe in ours:
            self._idle.put(pipe)

    def run(self, job: bytes) -> None:
        with self._starting:
            if self._program is None:
                self._start()
        pipe = self._idle.get()
        with contextlib.suppress(EOFError, OSError):
            pipe.send_bytes(job)
            pipe.recv_bytes()
        self._idle.put(pipe)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        if self._program is not None:
            os.killpg(self._program.pid, signal.SIGKILL)
            self._program.wait()
            self._program = None
            while not self._idle.empty():
                self._idle.get().close()
