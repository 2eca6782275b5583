"""Reads bytecode for where a variable's value goes: which outlive a loop's turn, and what becomes of its lists."""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import CodeType

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
# A comprehension keeps its result on the stack, and the others reach variables by their names.
_HIDDEN = {"LIST_APPEND", "SET_ADD", "MAP_ADD"}
_BY_NAME = {"locals", "vars", "eval", "exec"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# The first and last lines, and the first and last columns.
Span = tuple[int | None, int | None, int | None, int | None]


@dataclasses.dataclass(frozen=True)
class ForLoop:
    """`live` has the variables whose values at the start of a turn may be read.

    `collecting` has those that are only appended to, and after the loop given to `stack` or `cat` of some globals.
    """

    live: frozenset[str]
    collecting: dict[str, frozenset[str]]
    is_comprehension: bool = False


class _Flow:
    """Instructions go by their numbers."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.steps = list(bytecode)
        self._numbers = {step.offset: number for number, step in enumerate(self.steps)}
        self._handlers = bytecode.exception_entries  # type: ignore[attr-defined]

    def _next(self, number: int) -> Iterable[int]:
        step = self.steps[number]
        if step.opname not in (*_ENDS, *_GOTOS) and number + 1 < len(self.steps):
            yield number + 1
        if step.opcode in dis.hasjrel:
            yield self._numbers[step.argval]
        yield from (self._numbers[entry.target] for entry in self._handlers if entry.start <= step.offset < entry.end)

    def reached(self, start: int, stops: Callable[[int], bool]) -> set[int]:
        found, pending = set(), [start]
        while pending:
            if (number := pending.pop()) not in found and not stops(number):
                found.add(number)
                pending += self._next(number)
        return found

    def after(self, number: int) -> set[int]:
        return self.reached(number + 1, lambda _: False)

    def reads(self, start: int, name: str) -> list[int]:
        """Where the value that the variable has at `start` may be read."""
        named = {n for n, step in enumerate(self.steps) if step.opcode in dis.haslocal and step.argval == name}
        stores = {number for number in named if self.steps[number].opname == "STORE_FAST"}
        return sorted(named & self.reached(start, stores.__contains__))

    def appends(self, read: int) -> bool:
        return _loads_method(self.steps[read + 1]) and self.steps[read + 1].argval == "append"

    def joiner(self, read: int) -> str:
        """The `x` of `x.stack(variable` or `x.cat(variable`, where the variable is the whole argument."""
        owner, method, variable = self.steps[read - 2 : read + 1]
        called = _loads_method(method) or (method.opname == "LOAD_ATTR" and "NULL" in owner.argrepr)
        if owner.opname != "LOAD_GLOBAL" or not called or method.argval not in ("stack", "cat"):
            return ""
        # Any operation on the variable, such as an index, would start inside the call's brackets and not after it.
        wider = (step for step in self.steps[read + 1 :] if _end(method) < _start(step) <= _start(variable))
        return "" if any(wider) else owner.argval


def _loads_method(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL|self" in step.argrepr)


def _start(step: dis.Instruction) -> tuple[int, int]:
    return (step.positions.lineno or 0, step.positions.col_offset or 0) if step.positions else (0, 0)


def _end(step: dis.Instruction) -> tuple[int, int]:
    return (step.positions.end_lineno or 0, step.positions.end_col_offset or 0) if step.positions else (0, 0)


def is_plain(code: CodeType) -> bool:
    """Whether it is a function's that runs to its end, and reaches its variables only as its instructions show."""
    # Later releases have instructions that name two variables, and another way to reach a frame's.
    if sys.version_info >= (3, 13) or _BY_NAME & set(code.co_names):
        return False
    return bool(code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _SUSPENDS)


@functools.lru_cache(maxsize=256)
def reads_of(code: CodeType, name: str, store: Span) -> frozenset[dis.Positions | None] | None:
    """Where the value that the variable is given at `store` may be read, unless another function could read it."""
    flow = _Flow(code)
    stores = [n for n, step in enumerate(flow.steps) if step.opname == "STORE_FAST" and step.positions == store]
    if not stores or name in code.co_cellvars or not is_plain(code):
        return None
    return frozenset(flow.steps[read].positions for number in stores for read in flow.reads(number + 1, name))


def is_set_once(code: CodeType, name: str) -> bool:
    """Whether it is an argument that is never assigned, or a variable with one assignment outside any loop."""
    flow = _Flow(code)
    stores = [n for n, step in enumerate(flow.steps) if step.opname == "STORE_FAST" and step.argval == name]
    if name not in code.co_varnames or name in code.co_cellvars or any(n in flow.after(n) for n in stores):
        return False
    return len(stores) == (code.co_varnames.index(name) >= code.co_argcount + code.co_kwonlyargcount)


@functools.lru_cache(maxsize=256)
def is_iterated(code: CodeType, offset: int) -> bool:
    """Whether the result of the call at `offset` goes straight to a `for`, of a statement or of a comprehension."""
    steps = list(dis.get_instructions(code))
    call = max(number for number, step in enumerate(steps) if step.offset <= offset)
    callees = (step.argval for step in steps if _start(step) == _start(steps[call]))
    return steps[call + 1].opname == "GET_ITER" and "range" in callees


@functools.lru_cache(maxsize=256)
def loop_at(code: CodeType, offset: int, callee: str) -> ForLoop | None:
    """The loop, if the instruction at `offset` is the call in a function's plain `for ... in callee(...)`. With no
    callee, it is the instruction that asks for the iterator.
    """
    if not is_plain(code):
        return None
    flow = _Flow(code)
    call = max(number for number, step in enumerate(flow.steps) if step.offset <= offset)
    after = [
        number for number in range(call + bool(callee), len(flow.steps)) if flow.steps[number].opname != "EXTENDED_ARG"
    ][:2]
    callees = (step.argval for step in flow.steps if _start(step) == _start(flow.steps[call]))
    if [flow.steps[number].opname for number in after] != ["GET_ITER", "FOR_ITER"] or (
        callee and callee not in callees
    ):
        return None
    head = after[1]
    body = flow.reached(head + 1, lambda number: number == head)
    # Python can be told to keep no columns.
    if not _start(flow.steps[call])[1] or _HIDDEN & {flow.steps[number].opname for number in body}:
        return None
    cells = {*code.co_cellvars, *code.co_freevars}
    reads = {name: found for name in code.co_varnames if name not in cells and (found := flow.reads(head, name))}
    uses = {name: [number for number in found if not flow.appends(number)] for name, found in reads.items()}
    collecting = {
        name: frozenset(map(flow.joiner, found))
        for name, found in uses.items()
        if body.isdisjoint(found) and all(map(flow.joiner, found))
    }
    return ForLoop(frozenset(reads.keys() | cells), collecting)
