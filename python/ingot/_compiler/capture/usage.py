"""Reads the model's code for what it does with a value, where the value itself cannot tell."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import logging
import warnings
from types import CodeType, FrameType
from typing import Any

import torch

from ingot._compiler.capture import liveness
from ingot._compiler.capture.syntax import Parents, enclosing, resolve, running, uses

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


def _only_shown(node: ast.AST, parents: Parents, frame: FrameType, seen: frozenset[str]) -> bool:
    """Whether the text that `node` makes goes nowhere but into a message."""
    if isinstance(node, ast.Call):
        function = resolve(node.func, frame)
        if any(function is known for known in _SHOW):
            return True
    parent = parents.get(node)
    if isinstance(parent, ast.Raise) or (isinstance(parent, ast.Assert) and node is parent.msg):
        return True
    if isinstance(parent, ast.Call):
        function = resolve(parent.func, frame)
        passes = function is str or (isinstance(function, type) and issubclass(function, BaseException))
        formats = isinstance(parent.func, ast.Attribute) and isinstance(parent.func.value, ast.Constant)
        passes |= formats and getattr(parent.func, "attr", "") in ("format", "join")
        return (passes or any(function is known for known in _SHOW)) and _only_shown(parent, parents, frame, seen)
    if isinstance(parent, ast.Assign | ast.AugAssign):
        targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
        return all(_variable_only_shown(target, parents, frame, seen) for target in targets)
    joins = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add | ast.Mod)
    return parent is not None and (joins or isinstance(parent, _PARTS)) and _only_shown(parent, parents, frame, seen)


def _variable_only_shown(target: ast.AST, parents: Parents, frame: FrameType, seen: frozenset[str]) -> bool:
    if not isinstance(target, ast.Name) or target.id not in frame.f_code.co_varnames:
        return False
    function = next((node for node in enclosing(target, parents) if isinstance(node, _FUNCTIONS)), None)
    if function is None or target.id in frame.f_code.co_cellvars or {"locals", "eval"} & set(frame.f_code.co_names):
        return False
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    uses = [name for name in names if name.id == target.id and target.id not in seen]
    return all(_only_shown(use, parents, frame, seen | {target.id}) for use in uses)


def calls_cache(frame: FrameType) -> bool:
    """Whether the frame is calling a function through `functools.lru_cache`."""
    node, _ = running(frame)
    function = resolve(node.func, frame) if isinstance(node, ast.Call) else None
    return isinstance(function.__func__ if isinstance(function, staticmethod | classmethod) else function, _CACHE)


def makes_message(frame: FrameType) -> bool:
    """Whether the text that the frame is making is only printed, logged or raised. Without its source, no."""
    node, parents = running(frame)
    if isinstance(node, ast.Call):
        function = resolve(node.func, frame)
        formats = isinstance(node.func, ast.Attribute) and node.func.attr == "format"
        if not (formats or any(function is known for known in (str, repr, format, *_SHOW))):
            return False
    return node is not None and _only_shown(node, parents, frame, frozenset())


def is_long(value: Any) -> bool:
    """Whether it is an int or a tensor of int64, whose sums are the same either way."""
    return type(value) in (int, torch.SymInt) or (isinstance(value, torch.Tensor) and value.dtype == torch.int64)


def _stays_long(node: ast.AST, frame: FrameType) -> bool:
    if isinstance(node, ast.Constant):
        return is_long(node.value)
    if isinstance(node, ast.Subscript):
        return isinstance(resolve(node.value, frame), torch.Tensor) and _stays_long(node.value, frame)
    name = node.id if isinstance(node, ast.Name) else ""
    return liveness.is_set_once(frame.f_code, name) and is_long(frame.f_locals.get(name))


def _only_bounds(node: ast.AST, parents: Parents, frame: FrameType) -> bool:
    found = uses(node, parents, frame)
    if found != [node]:
        return found is not None and all(
            not isinstance(parents[use], ast.Assign) and _only_bounds(use, parents, frame) for use in found
        )
    parent = parents[node]
    if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add | ast.Sub):
        other = parent.right if node is parent.left else parent.left
        is_stored = isinstance(parents[parent], ast.Assign)
        return not is_stored and _stays_long(other, frame) and _only_bounds(parent, parents, frame)
    return isinstance(parent, ast.Slice) or (isinstance(parent, ast.Call) and resolve(parent.func, frame) is int)


def makes_bound(frame: FrameType, function: Any) -> bool:
    """Whether the frame calls the function only for a bound of slices or for `int`, so that no type can show."""
    node, parents = running(frame)
    return isinstance(node, ast.Call) and resolve(node.func, frame) is function and _only_bounds(node, parents, frame)
