"""Tells a list comprehension that can be a loop of the plan, and finds the list that it is filling."""

from __future__ import annotations

import ast
import dis
import gc
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ingot._compiler.capture import builtins, liveness, syntax

# Each of these gives a variable a value that outlives the turn, or leaves the turn half-way.
_ESCAPES = (ast.NamedExpr, ast.Await)


def _running(frame: FrameType, callee: str) -> ast.AST | None:
    """The comprehension whose first iterable the frame is making with `callee`, or with none is asking for items."""
    call, parents = syntax.running(frame)
    clause = parents.get(call) if call else None
    if callee:
        function = call.func if isinstance(call, ast.Call) else None
        named = callee in (getattr(function, "id", None), getattr(function, "attr", None))
        return parents[clause] if named and isinstance(clause, ast.comprehension) and clause.iter is call else None
    if dis.opname[frame.f_code.co_code[frame.f_lasti]] != "GET_ITER":
        return None
    # Python's releases differ in which of the two they give as the instruction's place.
    at, found = syntax.position(frame), (node for node in parents if isinstance(node, ast.ListComp))
    plain = (node for node in found if not isinstance(node.generators[0].iter, ast.ListComp))
    return next((node for node in plain if at in (syntax.span(node), syntax.span(node.generators[0].iter))), None)


def _is_joined_or_counted(use: ast.AST, parents: syntax.Parents, frame: FrameType) -> bool:
    call = parents[use]
    if not isinstance(call, ast.Call) or call.args[:1] != [use]:
        return False
    function = syntax.resolve(call.func, frame)
    is_counted = isinstance(call.func, ast.Name) and function is len and builtins.is_lent(call.func.id, frame)
    return is_counted or function is torch.stack or function is torch.cat


def loop_at(frame: FrameType, callee: str) -> liveness.ForLoop | None:
    """The loop, if it has one `for` and no `if`, and its list is only stacked, concatenated or counted."""
    node, parents = _running(frame, callee), syntax.parents_in(frame)
    if not isinstance(node, ast.ListComp) or not liveness.is_plain(frame.f_code):
        return None
    clause, *more = node.generators
    if more or clause.ifs or any(isinstance(part, _ESCAPES) for part in ast.walk(node)):
        return None
    targets = list(ast.walk(clause.target))
    if any(isinstance(part, ast.Attribute | ast.Subscript) for part in targets):
        return None
    uses = syntax.uses(node, parents, frame)
    if uses is None or not all(_is_joined_or_counted(use, parents, frame) for use in uses):
        return None
    # A turn may change any variable's object, and through a function also which object a cell has.
    own = {part.id for part in targets if isinstance(part, ast.Name)}
    read = {part.id for part in ast.walk(node.elt) if isinstance(part, ast.Name)}
    code = frame.f_code
    cells = {*code.co_cellvars, *code.co_freevars}
    return liveness.ForLoop(frozenset((read & set(code.co_varnames) | cells) - own), {}, is_comprehension=True)


def watch_for_list() -> Callable[[], list[Any] | None]:
    """Python keeps the list where no name reaches it. So this is called before the first turn, and its result after.

    That gives the one list which was empty and now has a tensor, or None.
    """
    with builtins.suspended():
        empty = [each for each in gc.get_objects() if type(each) is list and not each]

    def filled() -> list[Any] | None:
        found = [each for each in empty if len(each) == 1 and isinstance(each[0], torch.Tensor)]
        empty.clear()
        return found[0] if len(found) == 1 else None

    return filled
