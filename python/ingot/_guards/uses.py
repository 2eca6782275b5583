"""Reads from bytecode what is done with a variable or an attribute, so that a guard covers no more than was read."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

_PADDING = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")
_SCOPES = {"GLOBAL": "global", "DEREF": "cell", "ATTR": "attribute", "METHOD": "attribute", "FROM": "attribute"}


class Use(NamedTuple):
    """What happens to a value after the constant subscripts `keys`. `late` is in backward, and `static` in a kernel.

    To "count" is to add to a number in place. Like "append" and "store", it tells the code nothing about the value.
    A "member" is an attribute of the value that the code names.
    """

    keys: tuple[Any, ...] = ()
    kind: Literal["read", "member", "count", "append", "store"] = "read"
    late: bool = False
    static: bool = False


class Site(NamedTuple):
    scope: str
    name: str
    line: int | None
    use: Use


def _is_key(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) in (str, int)


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _use(following: list[dis.Instruction], counted: set[Any]) -> Use:
    """Of the value that is on top of the stack when these instructions begin."""
    keys: tuple[Any, ...] = ()
    while len(following) > 2 and _is_key(following[0]) and _is_subscript(following[1]):
        keys, following = (*keys, following[0].argval), following[2:]
    names = [step.opname for step in following[:4]]
    if len(names) > 1 and _is_key(following[0]):
        if names[1] == "STORE_SUBSCR":
            return Use((*keys, following[0].argval), "store")
        if names[1:3] == ["COPY", "COPY"] and _is_subscript(following[3]) and following[3].positions in counted:
            return Use((*keys, following[0].argval), "count")
    if names[0] in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
        is_call = names[2:3] == ["CALL"] or (names[3:] == ["CALL"] and names[2].startswith("LOAD_"))
        if following[0].argval == "get" and is_call and _is_key(following[1]):
            return Use((*keys, following[1].argval))
        return Use(keys, "append" if following[0].argval in ("append", "extend") else "member")
    return Use(keys)


@functools.lru_cache(maxsize=8192)
def sites(code: types.CodeType) -> dict[int, Site]:
    """Each load and store of a name that is not local, by its offset."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    kept = [step for step in steps if step.opname != "SWAP"]
    # Both halves of `x += 1` have the position of `x`.
    counted = {
        store.positions
        for step, store in itertools.pairwise(kept)
        if step.argrepr in ("+=", "-=") and store.positions and store.positions.col_offset is not None
    }
    found = {}
    for index, step in enumerate(steps):
        action, scope = step.opname.partition("_")[0], _SCOPES.get(step.opname.rpartition("_")[2])
        line = step.positions.lineno if step.positions else None
        if step.opname == "IMPORT_NAME":
            found[step.offset] = Site("import", "." * steps[index - 2].argval + step.argval, line, Use(kind="member"))
        elif scope is not None and isinstance(step.argval, str):
            use = _use(steps[index + 1 : index + 24], counted) if action in ("LOAD", "IMPORT") else Use(kind="store")
            use = Use(kind="count") if step.positions in counted else use
            found[step.offset] = Site(scope, step.argval, line, use)
    return found


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of each function that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)
