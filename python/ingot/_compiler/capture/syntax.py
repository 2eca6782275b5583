"""Finds where a frame is in its source, and where the value that it is making goes."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import logging
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ingot._compiler.capture import liveness

Parents = dict[ast.AST, ast.AST]


@functools.lru_cache(maxsize=16)
def _parents(source: str) -> Parents:
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def parents_in(frame: FrameType) -> Parents:
    """Each node of the frame's file, with its parent. Without the source there are none."""
    return _parents("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


def span(node: ast.expr) -> liveness.Span:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def position(frame: FrameType) -> liveness.Span:
    return next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))


def running(frame: FrameType) -> tuple[ast.AST | None, Parents]:
    """The call, operator or text that the frame is at, if its source is known, and the parents of all nodes."""
    (line, last, column, end), parents = position(frame), parents_in(frame)
    spanning = [
        node
        for node in parents
        if isinstance(node, ast.Call | ast.BinOp | ast.FormattedValue | ast.JoinedStr)
        and (node.end_lineno, node.end_col_offset) == (last, end)
        and (node.lineno, node.col_offset) <= (line or 0, column or 0)
    ]
    # The instruction of a method call may start after its node does.
    return max(spanning, key=lambda node: (node.lineno, node.col_offset), default=None), parents


def resolve(node: ast.AST, frame: FrameType) -> Any:
    """The object that a dotted name means, found without running the model's code."""
    if isinstance(node, ast.Attribute):
        owner = resolve(node.value, frame)
        if isinstance(owner, logging.Logger | logging.LoggerAdapter) and not node.attr.startswith(("get", "is")):
            return logging.log
        return (
            getattr(owner, node.attr, None)
            if inspect.ismodule(owner)
            else inspect.getattr_static(owner, node.attr, None)
        )
    if isinstance(node, ast.Name):
        scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
        return next((scope[node.id] for scope in scopes if node.id in scope), None)
    return None


def enclosing(node: ast.AST, parents: Parents) -> Iterator[ast.AST]:
    while node in parents:
        yield (node := parents[node])


def uses(node: ast.AST, parents: Parents, frame: FrameType) -> list[ast.AST] | None:
    """Where the node's value is used: there, or wherever the variable that it is given to is read. None if unknown."""
    parent = parents.get(node)
    if not isinstance(parent, ast.Assign) or node is not parent.value:
        return [node]
    target, *more = parent.targets
    reads = liveness.reads_of(frame.f_code, target.id, span(target)) if isinstance(target, ast.Name) else None
    if more or reads is None:
        return None
    names: list[ast.AST] = [name for name in parents if isinstance(name, ast.Name) and span(name) in reads]
    return names if len(names) == len(reads) else None
