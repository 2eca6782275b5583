"""Shows what an export is doing: as a spinner on a terminal, and anywhere else as a line now and then."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.markup

# The seconds between two lines of a log. A quicker export writes none.
PERIOD = 30.0


@contextlib.contextmanager
def _logged() -> Iterator[Callable[[str], None]]:
    """A thread writes the lines, since one stage may take minutes."""
    began, stream, done, latest = time.monotonic(), sys.stderr, threading.Event(), ["starting"]

    def write() -> None:
        with contextlib.suppress(OSError, ValueError):
            while not done.wait(PERIOD):
                stream.write(f"ingot: {time.monotonic() - began:.0f} s: {latest[0]}\n")
                stream.flush()

    (writer := threading.Thread(target=write, name="ingot-progress", daemon=True)).start()
    try:
        yield lambda text: latest.__setitem__(0, text)
    finally:
        done.set()
        writer.join()


@contextlib.contextmanager
def shown() -> Iterator[Callable[[str], None]]:
    """Gives the function that is told of each stage."""
    console = rich.console.Console(stderr=True)
    if sys.stderr is None:
        yield lambda text: None
    elif console.is_terminal:
        with console.status("ingot") as status:
            yield lambda text: status.update(rich.markup.escape(f"ingot: {text}"))
    else:
        with _logged() as tell:
            yield tell
