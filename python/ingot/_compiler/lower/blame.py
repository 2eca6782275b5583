"""Gives a failure of the compiler the line of the model that it comes from."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator

from ingot._base.source import labelled
from ingot._compiler.capture.tape import Op, Step, Tape, Value
from ingot._torch import pytree
from ingot.errors import ExportError

_HAS_LINE = re.compile(r"\S+:\d+: ")


def _explained(error: Exception, line: str, what: str) -> ExportError:
    # An error from PyTorch's C++ ends with a dump of the native stack.
    reason = str(error).partition("\nException raised from")[0].removeprefix(": ")
    reason = reason if isinstance(error, ExportError) else f"{type(error).__name__}: {reason}"
    return ExportError(f"{line or 'the model'}: cannot compile {what}: {reason}")


def _names_a_line(error: Exception) -> bool:
    return isinstance(error, ExportError) and bool(_HAS_LINE.match(str(error)))


@contextlib.contextmanager
def blamed_on(line: str, what: str) -> Iterator[None]:
    """What is assumed of sizes inside has that line too."""
    try:
        with labelled(line):
            yield
    except Exception as error:
        if _names_a_line(error):
            raise
        raise _explained(error, line, what) from error


def _first_records(recorded: Tape, count: int) -> Tape:
    """They give whatever the later records would read."""
    storages, needed = recorded.storages, set()
    for record in recorded.records[count:]:
        leaves = pytree.tree_leaves((record.args, record.kwargs)) if isinstance(record, Op) else ()
        needed |= {storages[leaf] for leaf in leaves if isinstance(leaf, Value)}
        needed |= set(record.storages if isinstance(record, Step) else ())
    needed |= {storages[value] for value in recorded.outputs}
    records = recorded.records[:count]
    made = [value for record in records if isinstance(record, Op) for value in record.results if value]
    outputs = [value for value in made if storages[value] in needed and storages[value].owner is value]
    return dataclasses.replace(recorded, records=records, outputs=outputs)


@contextlib.contextmanager
def blamed_by_bisection(recorded: Tape, attempt: Callable[[Tape], object]) -> Iterator[None]:
    """A pass works on the whole program, so its failure goes to the record with which `attempt` begins to fail."""

    def fails(last: int) -> bool:
        try:
            attempt(_first_records(recorded, last + 1))
        except Exception:
            return True
        return False

    try:
        yield
    except Exception as error:
        if _names_a_line(error) or not recorded.records:
            raise
        record = recorded.records[bisect.bisect_left(range(len(recorded.records) - 1), True, key=fails)]
        raise _explained(error, record.source, str(record.op) if isinstance(record, Op) else "this step") from error
