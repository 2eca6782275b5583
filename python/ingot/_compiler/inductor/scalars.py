"""Has the runtime compute the numbers that a generated kernel would get wrong, and pass them in as arguments.

Inductor would print such an expression into the kernel, where floats have 32 bits and integers wrap.
"""

from __future__ import annotations

import contextlib
from typing import Any

import sympy
from torch._inductor.codegen.common import Kernel
from torch._inductor.virtualized import V
from torch.utils._sympy.symbol import SymT, make_symbol

from ingot._compiler.inductor import generated
from ingot._compiler.sizes.exprs import symbols_of
from ingot._compiler.sizes.opaque import HIGHEST, LOWEST, Opaque
from ingot._torch.patching import in_this_thread

# Far above the numbers of the symbols that tracing makes.
_FIRST_SYMBOL = 1_000_000
_rename_indexing = Kernel.rename_indexing


def _belongs_on_host(expr: sympy.Expr) -> bool:
    env = V.graph.sizevars.shape_env
    if expr.is_Atom or not symbols_of(expr) <= env.var_to_range.keys():
        return False
    if not expr.is_integer or expr.has(Opaque) or any(not part.is_integer for part in expr.atoms(sympy.Function)):
        return True
    # A product in an address cannot overflow. One that is then divided may be a hash, and a power may be anything.
    risky = expr.has(sympy.Pow) or (expr.is_Function and expr.has(sympy.Mul))
    parts = (part for part in sympy.preorder_traversal(expr) if part.is_Mul or part.is_Pow)
    ends = [end for part in parts for end in env.bounds(part)]
    return any(risky if end is None else not LOWEST <= end <= HIGHEST for end in ends)


def _hoisted(expr: Any) -> Any:
    if not isinstance(expr, sympy.Basic) or expr.is_Atom:
        return expr
    if not isinstance(expr, sympy.Expr) or not _belongs_on_host(expr):
        args = tuple(map(_hoisted, expr.args))
        return expr if args == expr.args else expr.func(*args)
    known = generated.computed_arguments()
    if expr not in known:
        kind, facts = (
            (SymT.UNBACKED_INT, {"integer": True}) if expr.is_integer else (SymT.UNBACKED_FLOAT, {"real": True})
        )
        known[expr] = make_symbol(kind, _FIRST_SYMBOL + len(known), **facts)
    return known[expr]


def _renamed(kernel: Any, index: Any) -> Any:
    return _rename_indexing(kernel, index if isinstance(index, list | tuple) else _hoisted(index))


def computed_on_host() -> contextlib.AbstractContextManager[None]:
    return in_this_thread(Kernel, rename_indexing=_renamed)
