"""Reads the model's code for what it does with a value, where the value itself cannot tell."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
import logging
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

# These show text to people, and nothing that the model computes depends on it.
_SHOW = (
    print,
    warnings.warn,
    torch._assert,
    torch.profiler.record_function,
    torch.cuda.nvtx.range,
    torch.cuda.nvtx.range_push,
    torch.cuda.nvtx.mark,
    *(getattr(logging, name) for name in ("debug", "info", "warning", "error", "critical", "exception", "log")),
    *(getattr(torch, name) for name in ("_check", "_check_value", "_check_index", "_check_type")),
)
_PARTS = (ast.JoinedStr, ast.FormattedValue, ast.keyword, ast.Starred, ast.Tuple, ast.List)
_CACHE = type(functools.cache(print))
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@functools.lru_cache(maxsize=4096)
def has_identity_test(code: CodeType) -> bool:
    """Whether it has an `is True` or an `is False`, which no stand-in for a bool can pass."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(second.opname == "IS_OP" and isinstance(first.argval, bool) for first, second in pairs)


def tests_identity(frame: FrameType) -> bool:
    """Whether the function has such a test, or the one that it returns to."""
    return any(has_identity_test(f.f_code) for f in (frame, frame.f_back) if f is not None)


@functools.lru_cache(maxsize=16)
def _parents(source: str) -> dict[ast.AST, ast.AST]:
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def _resolve(node: ast.AST, frame: FrameType) -> Any:
    """The object that a dotted name means, found without running the model's code."""
    if isinstance(node, ast.Attribute):
        owner = _resolve(node.value, frame)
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


def _enclosing(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Iterator[ast.AST]:
    while node in parents:
        yield (node := parents[node])


def _only_shown(node: ast.AST, parents: dict[ast.AST, ast.AST], frame: FrameType, seen: frozenset[str]) -> bool:
    """Whether the text that `node` makes goes nowhere but into a message."""
    if isinstance(node, ast.Call):
        function = _resolve(node.func, frame)
        if any(function is known for known in _SHOW):
            return True
    parent = parents.get(node)
    if isinstance(parent, ast.Raise) or (isinstance(parent, ast.Assert) and node is parent.msg):
        return True
    if isinstance(parent, ast.Call):
        function = _resolve(parent.func, frame)
        passes = function is str or (isinstance(function, type) and issubclass(function, BaseException))
        formats = isinstance(parent.func, ast.Attribute) and isinstance(parent.func.value, ast.Constant)
        passes |= formats and getattr(parent.func, "attr", "") in ("format", "join")
        return (passes or any(function is known for known in _SHOW)) and _only_shown(parent, parents, frame, seen)
    if isinstance(parent, ast.Assign | ast.AugAssign):
        targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
        return all(_variable_only_shown(target, parents, frame, seen) for target in targets)
    joins = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add | ast.Mod)
    return parent is not None and (joins or isinstance(parent, _PARTS)) and _only_shown(parent, parents, frame, seen)


def _variable_only_shown(
    target: ast.AST, parents: dict[ast.AST, ast.AST], frame: FrameType, seen: frozenset[str]
) -> bool:
    if not isinstance(target, ast.Name) or target.id not in frame.f_code.co_varnames:
        return False
    function = next((node for node in _enclosing(target, parents) if isinstance(node, _FUNCTIONS)), None)
    if function is None or target.id in frame.f_code.co_cellvars or {"locals", "eval"} & set(frame.f_code.co_names):
        return False
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    uses = [name for name in names if name.id == target.id and target.id not in seen]
    return all(_only_shown(use, parents, frame, seen | {target.id}) for use in uses)


def _running(frame: FrameType) -> tuple[ast.AST | None, dict[ast.AST, ast.AST]]:
    """The call, operator or text that the frame is at, if its source is known, and the parents of all nodes."""
    code = frame.f_code
    line, last, column, end = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    parents = _parents("".join(linecache.getlines(code.co_filename, frame.f_globals)))
    spanning = [
        node
        for node in parents
        if isinstance(node, ast.Call | ast.BinOp | ast.FormattedValue | ast.JoinedStr)
        and (node.end_lineno, node.end_col_offset) == (last, end)
        and (node.lineno, node.col_offset) <= (line or 0, column or 0)
    ]
    # The instruction of a method call may start after its node does.
    return max(spanning, key=lambda node: (node.lineno, node.col_offset), default=None), parents


def calls_cache(frame: FrameType) -> bool:
    """Whether the frame is calling a function through `functools.lru_cache`."""
    node, _ = _running(frame)
    function = _resolve(node.func, frame) if isinstance(node, ast.Call) else None
    return isinstance(function.__func__ if isinstance(function, staticmethod | classmethod) else function, _CACHE)


def makes_message(frame: FrameType) -> bool:
    """Whether the text that the frame is making is only printed, logged or raised. Without its source, no."""
    node, parents = _running(frame)
    if isinstance(node, ast.Call):
        function = _resolve(node.func, frame)
        formats = isinstance(node.func, ast.Attribute) and node.func.attr == "format"
        if not (formats or any(function is known for known in (str, repr, format, *_SHOW))):
            return False
    return node is not None and _only_shown(node, parents, frame, frozenset())
