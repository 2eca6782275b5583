"""The program that `helpers` starts. It closes the first socket in its arguments once it is ready. For each of the
others it forks, and compiles what comes there.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pathlib
import pickle
import sys
import types
from multiprocessing.connection import Connection

import triton
from triton.runtime.cache import triton_key


def _serve(pipe: Connection) -> None:
    from ingot._compiler.triton.checks import report_through

    while True:
        job = pipe.recv_bytes()
        # The caller compiles a kernel that has failed here, and so gets the error.
        with contextlib.suppress(Exception):
            kind, described, key, report, target, options, version = pickle.loads(job)
            # The cache's key must name the assembler as the caller does.
            triton.knobs.nvidia.mock_ptx_version = version
            source = kind(*described)
            source.hash = key.__str__
            triton.compile(report_through(source, report), target=target, options=options)
        pipe.send_bytes(b"")


def main() -> None:
    # These stand for the packages, whose own code would import PyTorch.
    for name in ("ingot", "ingot._compiler", "ingot._compiler.kernels", "ingot._compiler.triton"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(pathlib.Path(__file__).parents[3].joinpath(*name.split(".")))]
    # It reads all of Triton, and is kept.
    triton_key()
    importlib.import_module("ingot._compiler.templates.prelude")
    ready, *pipes = (Connection(int(number)) for number in sys.argv[1:])
    ready.close()
    while len(pipes) > 1 and os.fork():
        pipes.pop(0).close()
    del pipes[1:]
    with contextlib.suppress(EOFError, OSError):
        _serve(pipes[0])


if __name__ == "__main__":
    main()
