"""Finds what the user asked of a `torch.autocast("cuda")` that was made where there is no GPU.

PyTorch disables it there, and keeps nothing that tells it from one made with `enabled=False`. So the expression that
made it is found in the source and evaluated again. Where that cannot be done, export refuses.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import itertools
import linecache
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from ingot._base.source import user_line
from ingot._torch.patching import in_this_thread
from ingot.errors import ExportError

_HAS_GPU = torch.cuda.is_available


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []


def _nodes(filename: str, scope: dict[str, Any]) -> list[ast.AST]:
    return _parsed("".join(linecache.getlines(filename, scope)))


def _remade(node: ast.expr, scope: dict[str, Any]) -> Any:
    """The autocast that the expression makes beside a GPU, or None if it makes something else. No other call runs."""
    if not isinstance(node, ast.Call) or any(isinstance(inner, ast.Call) for inner in ast.walk(node.func)):
        return None

    def value(expression: ast.expr) -> Any:
        return eval(compile(ast.Expression(expression), "<autocast>", "eval"), scope)

    with contextlib.suppress(NameError, AttributeError, LookupError):
        if inspect.isclass(kind := value(node.func)) and issubclass(kind, torch.autocast):
            if any(isinstance(inner, ast.Call | ast.NamedExpr) for inner in ast.walk(node) if inner is not node):
                return None
            beside_gpu = in_this_thread(torch.cuda, is_available=lambda: True, is_bf16_supported=lambda: True)
            with beside_gpu, warnings.catch_warnings(action="ignore"):
                return value(node)
    return None


def _decorators(function: Any) -> Iterator[Any]:
    function = inspect.unwrap(function)
    if (code := getattr(function, "__code__", None)) is None:
        return
    for node in _nodes(code.co_filename, function.__globals__):
        if isinstance(node, ast.FunctionDef) and [d.lineno for d in node.decorator_list[:1]] == [code.co_firstlineno]:
            yield from filter(None, (_remade(d, dict(function.__globals__)) for d in node.decorator_list[::-1]))


def _is_decorator(frame: FrameType) -> bool:
    return frame.f_code.co_name == "decorate_autocast" and frame.f_globals is vars(torch.amp.autocast_mode)


def _around(frame: FrameType) -> Iterator[Any]:
    """The autocasts that this frame is inside, innermost first, as far as its source shows them."""
    if _is_decorator(frame):
        yield from _decorators(frame.f_locals["func"])
    else:
        first, scope = frame.f_code.co_firstlineno, frame.f_globals | dict(frame.f_locals)
        blocks = (node for node in _nodes(frame.f_code.co_filename, frame.f_globals) if isinstance(node, ast.With))
        inside = [b for b in blocks if first <= b.lineno <= frame.f_lineno <= (b.end_lineno or 0)]
        yield from filter(None, (_remade(item.context_expr, scope) for b in inside[::-1] for item in b.items[::-1]))


def _refusal(what: str) -> ExportError:
    return ExportError(
        f"{user_line()}: with no GPU, PyTorch disables a torch.autocast('cuda'), and the source does not show whether "
        f"{what} was meant to be on. Open the block inside forward, or put torch.autocast('cpu', dtype) around export"
    )


def surrounds_caller() -> bool:
    """Whether the innermost "cuda" block around the caller was asked to be on, and PyTorch disabled it."""
    torch.autocast_increment_nesting()
    if (depth := torch.autocast_decrement_nesting()) == 0 or _HAS_GPU():
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    found = list(itertools.islice(itertools.chain.from_iterable(map(_around, frames)), depth))
    if len(found) < depth:
        raise _refusal("the one around export")
    return next((bool(block._enabled) for block in found if block.device == "cuda"), False)


def was_asked_for(block: Any) -> bool:
    """Of an autocast that was made before export, and that the model is now entering."""
    if block._enabled or block.device != "cuda" or _HAS_GPU():
        return bool(block._enabled)
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if _is_decorator(frame) and frame.f_locals["autocast_instance"] is block:
            found = [made for made in _decorators(frame.f_locals["func"]) if made.device == "cuda"]
            if len(found) == 1:
                return bool(found[0]._enabled)
    raise _refusal("one that was made before the model's call")
