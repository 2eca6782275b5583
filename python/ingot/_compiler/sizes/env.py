"""Adapter over PyTorch's `ShapeEnv`: makes size symbols, and keeps every assumption that is made about them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, ValueRangesSLoc

from ingot._base.source import user_line
from ingot._compiler.sizes.exprs import Expr, symbols_of, value_at
from ingot._compiler.sizes.space import Point
from ingot._torch.symbols import ConstantSource, ValueRanges, int_oo
from ingot._torch.tensors import either


@dataclasses.dataclass(frozen=True)
class Condition:
    """`failure` says what is wrong where it does not hold, if that is known."""

    expr: Expr
    source: str
    failure: str = ""


@dataclasses.dataclass
class Fork:
    """One path through a launch's own Python: the point that steers it, and what it asked on the way."""

    point: Callable[[sympy.Symbol], Any]
    taken: list[Expr] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Turns:
    """One symbol stands for the turns from 0 to `last`. `differ` is told why they cannot be traced as one."""

    last: Expr
    differ: Callable[[str], NoReturn]


# Functions of PyTorch's that only work out strides or broadcasts, by module.
_LAYOUT_CODE = {
    "torch._prims_common": {"__lt__", "ge", "should_swap", "check_contiguous_sizes_strides", "eval_eager"},
    "torch._prims": {"_collapse_view_helper", "_broadcast_in_dim_meta"},
    "torch._refs": {
        "should_expand",
        "_broadcast_shapes",
        "_reshape_view_helper",
        "_reshape_view_helper_core_alg",
        "expand",
    },
    "torch._subclasses.fake_impls": {"_compute_stride", "infer_size"},
    "torch._meta_registrations": {"meta_copy_"},
    "torch._decomp.decompositions": {"should_fold"},
}
_ELEMENTWISE = {"fast_binary_impl", "compute_elementwise_output_logical_to_physical_perm"}
# Stands for a value that a turn reads: no special count, such as 0 or 1. Each call checks what follows from it.
_GUESS = 17
_MESSENGERS = ("torch.fx.experimental.", "ingot._compiler.sizes.")


def _askers() -> Iterator[tuple[str, str]]:
    """The module and name of each function through which a question has come, the innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        if module != "torch" and not module.startswith(_MESSENGERS):
            yield module, frame.f_code.co_name


def _asked_by_layout_code() -> bool:
    module, name = next(_askers(), ("", ""))
    return name in _LAYOUT_CODE.get(module, ())


def _asked_for_a_short_cut() -> bool:
    """Whether an elementwise op asks if its operand is contiguous. Its longer way gives the same strides if it is."""
    names = [name for _, name in itertools.takewhile(lambda asker: asker[0].startswith("torch."), _askers())]
    callers = [name for name in names if "contiguous" not in name and name != "<genexpr>"]
    return names[:1] == ["check_contiguous_sizes_strides"] and not _ELEMENTWISE.isdisjoint(callers[:1])


@functools.lru_cache(maxsize=256)
def _from(least: int, known: ValueRanges[Any]) -> ValueRanges[Any]:
    return known & ValueRanges(least, int_oo)


def _holding(expr: Expr, value: Any) -> Expr:
    if isinstance(value, bool):
        return expr if value else sympy.Not(expr)
    return sympy.Eq(expr, value, evaluate=False)


class SizeEnv(ShapeEnv):
    """A size may be 1 without a guard to say so. A value read from a tensor follows the example, and is checked."""

    def __init__(self) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)
        self.point: Point = {}
        # The sizes of each example that this trace serves, which tuning favours.
        self.examples: list[dict[sympy.Symbol, int]] = []
        self.conditions: list[Condition] = []
        # What the sizes must meet for those conditions on values to hold at all.
        self.limits: list[Condition] = []
        # How many bodies of branches and loops are being traced.
        self.bodies = 0
        # Gives the example's value of a symbol that is read at run time.
        self.oracle: Callable[[sympy.Symbol], Any] | None = None
        # The symbols that count the turns of loops.
        self.counters: set[sympy.Symbol] = set()
        # Each number that code needed as a plain one, with its line, and how many conditions came before.
        self.fixed: list[tuple[Expr, str, int]] = []
        # Each value that a turn reads and that was guessed, with what to tell if the guess is bad.
        self.guessed: dict[sympy.Symbol, Callable[[str], NoReturn]] = {}
        # For each open turn: the symbols that came before it, and the same function.
        self._open: list[tuple[set[sympy.Symbol], Callable[[str], NoReturn]]] = []
        self._turns: dict[sympy.Symbol, Turns] = {}
        self._fork: Fork | None = None
        self._bounds: dict[tuple[Any, ...], ValueRanges[Any]] = {}

    def declare(self, name: str, hint: int, low: int | None, high: int | None) -> torch.SymInt:
        signs = {} if low is None or low < 0 else {"positive": True} if low > 0 else {"nonnegative": True}
        symbol = sympy.Symbol(name, integer=True, **signs)
        self.point[symbol] = hint
        either(self, "add_backed_var_to_val", "add_var_to_val")(symbol, hint)
        self.var_to_range[symbol] = ValueRanges(-int_oo if low is None else low, int_oo if high is None else high)
        self.var_to_range_sloc[symbol] = ValueRangesSLoc(self._get_sloc(), self._get_sloc())
        self.var_to_sources[symbol] = [ConstantSource(name)]
        made: torch.SymInt = self.create_symintnode(symbol, hint=hint)
        return made

    def _get_user_frame(self) -> FrameType:
        """Conditions have their own lines. PyTorch's search for one imports a part of Inductor."""
        return sys._getframe(1)

    def unknown(self, *, real: bool) -> Any:
        """A number that only the run will know."""
        with self.ignore_fresh_unbacked_symbols():
            return self.create_unbacked_symfloat() if real else self.create_unbacked_symint()

    def bounds(self, expr: Expr) -> tuple[int | None, int | None]:
        known = self.var_to_range[expr] if expr in self.var_to_range else self._bounded(sympy.sympify(expr))
        low, high = (int(end) if isinstance(end, sympy.Integer) else None for end in (known.lower, known.upper))
        return low, high

    def _bounded(self, expr: sympy.Basic) -> ValueRanges[Any]:
        key = expr, *(self.var_to_range.get(symbol) for symbol in symbols_of(expr))
        if key not in self._bounds:
            self._bounds[key] = self.bound_sympy(expr)
        return self._bounds[key]

    def decided(self, expr: Expr) -> Any:
        """The value that the expression has whatever the sizes are, or None."""
        if not isinstance(expr, sympy.Basic):
            return expr
        value = self._maybe_evaluate_static(expr)
        return None if value is None else value_at(value, {})

    def equal(self, a: Expr, b: Expr) -> bool:
        return bool(a == b or self.decided(sympy.Eq(a, b)))

    def example_value(self, symbol: sympy.Symbol) -> Any:
        if symbol in self.point:
            return self.point[symbol]
        if symbol in self._turns:
            self._turns[symbol].differ(f"{user_line()} needs the turn's number")
        if differ := next((differ for outside, differ in reversed(self._open) if symbol not in outside), None):
            self.guessed[symbol] = differ
            low, high = self.bounds(symbol)
            guess = min(max(_GUESS, _GUESS if low is None else low), math.inf if high is None else high)
            return guess if symbol.is_integer else float(guess)
        assert self.oracle is not None
        return self.oracle(symbol)

    def current_value(self, expr: Expr) -> Any:
        """The value at the point that is being traced. It assumes nothing."""
        ask = self.example_value if self._fork is None else self._fork.point
        return value_at(expr, {symbol: ask(symbol) for symbol in symbols_of(expr)})

    @contextlib.contextmanager
    def forked(self, fork: Fork) -> Iterator[None]:
        """Inside, questions are answered at the fork's point, and assume nothing about the model as a whole."""
        outer, self._fork = self._fork, fork
        try:
            yield
        finally:
            self._fork = outer

    @property
    def is_forked(self) -> bool:
        return self._fork is not None

    @contextlib.contextmanager
    def guessing(self, differ: Callable[[str], NoReturn]) -> Iterator[None]:
        """Inside is a turn that the example may take many times or never, so it has no one value for what is read."""
        self._open.append((set(self.var_to_range), differ))
        try:
            yield
        finally:
            self._open.pop()

    @contextlib.contextmanager
    def turning(self, turn: sympy.Symbol, last: Expr, differ: Callable[[str], NoReturn]) -> Iterator[None]:
        """Inside, a question about `turn` is answered only if every turn would get that answer."""
        high = self.bounds(last)[1]
        self.var_to_range[turn] = ValueRanges(0, int_oo if high is None else max(high, 0))
        self._turns[turn] = Turns(last, differ)
        try:
            with self.guessing(differ):
                yield
        finally:
            del self._turns[turn]

    def in_every_turn(self, condition: Expr) -> bool | None:
        """What a comparison that is linear in a turn's number gives, if the first and the last turn show that."""
        symbols = symbols_of(condition)
        turn = next((symbol for symbol in reversed(self._turns) if symbol in symbols), None)
        if turn is not None and isinstance(condition, sympy.And):
            parts = [self.in_every_turn(p) if self.decided(p) is None else self.decided(p) for p in condition.args]
            return False if False in parts else None if None in parts else True
        if turn is None or not condition.is_Relational:
            return None
        if not symbols <= {*self.point, *self._turns, *symbols_of(self._turns[turn].last)}:
            return None
        gap = sympy.expand(condition.lhs - condition.rhs)
        if any(term.as_independent(turn, as_Add=False)[1] not in (1, turn) for term in sympy.Add.make_args(gap)):
            return None
        ends = [gap.xreplace({turn: sympy.sympify(end)}) for end in (0, self._turns[turn].last)]
        if isinstance(condition, sympy.Eq | sympy.Ne):
            apart = any(all(self._in_loop(side(end, 0), turn) for end in ends) for side in (sympy.Gt, sympy.Lt))
            return isinstance(condition, sympy.Ne) if apart else None
        first, last = (self._in_loop(type(condition)(end, 0), turn) for end in ends)
        return first if first == last else None

    def _in_loop(self, condition: Expr, turn: sympy.Symbol) -> bool:
        """A count that is read has no guard to say that the loop has a turn, but inside a turn it does."""
        last, symbols = sympy.sympify(self._turns[turn].last), symbols_of(condition)
        offset, count = last.as_coeff_Add()
        read = {*(count.args if type(count).__name__ == "Min" else [count])} - self.point.keys()
        if symbols & read:
            ranges = {s: self.var_to_range[s] for s in symbols}
            ranges |= {s: _from(int(-offset), ranges[s]) for s in symbols & read}
            if (answer := self._maybe_evaluate_static(condition, var_to_range=tuple(ranges.items()))) is not None:
                return bool(answer)
        if symbols <= self.point.keys() or symbols & self._turns.keys() or self.decided(condition) is not None:
            return bool(self.evaluate_expr(condition))
        # This is checked ahead of the loop, so also in a call that takes no turn.
        answer = bool(self.current_value(condition))
        self.guard_or_defer_runtime_assert(sympy.Or(last < 0, _holding(condition, answer)), "")
        return answer

    def assume(self, condition: Expr) -> None:
        if symbols_of(condition) <= self.point.keys():
            self.evaluate_expr(condition)
        else:
            self.guard_or_defer_runtime_assert(condition, "")

    def require(self, condition: torch.SymBool, failure: str) -> None:
        known = len(self.conditions)
        torch._check(condition, lambda: failure)
        self.conditions[known:] = [dataclasses.replace(added, failure=failure) for added in self.conditions[known:]]

    def evaluate_expr(
        self,
        orig_expr: sympy.Basic,
        hint: Any = None,
        fx_node: Any = None,
        size_oblivious: bool = False,
        fallback_value: bool | None = None,
        **kwargs: Any,
    ) -> sympy.Basic:
        symbols = symbols_of(orig_expr)
        backed = symbols <= self.point.keys()
        if (always := self.in_every_turn(orig_expr)) is not None:
            return sympy.sympify(always)
        if symbols and backed and self._fork is None and orig_expr.is_integer:
            self.fixed.append((orig_expr, user_line(), len(self.conditions)))
        if symbols and backed and (answer := self._as_if_larger(orig_expr, fallback_value)) is not None:
            return answer
        ours = symbols and (self._fork is not None if backed else fallback_value is None and self.oracle is not None)
        if ours and self.decided(orig_expr) is None:
            value = self.current_value(orig_expr)
            if self._fork is None:
                self.guard_or_defer_runtime_assert(_holding(orig_expr, value), "")
            else:
                self._fork.taken.append(_holding(orig_expr, value))
            return sympy.sympify(value)
        with self._noting():
            return super().evaluate_expr(orig_expr, hint, fx_node, False, fallback_value, **kwargs)

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:  # type: ignore[override]
        if self._turns.keys() & symbols_of(orig_expr):
            return bool(self.evaluate_expr(orig_expr))
        before, ranges = self.num_deferred_runtime_asserts, {size: self.var_to_range[size] for size in self.point}
        with self._noting():
            result: bool = super().guard_or_defer_runtime_assert(orig_expr, msg, fx_node)
        if self.num_deferred_runtime_asserts > before:
            self.conditions.append(Condition(orig_expr, user_line()))
            self._settle_narrowed(ranges)
        return result

    def _settle_narrowed(self, ranges: dict[sympy.Symbol, ValueRanges[Any]]) -> None:
        """A check of a value has narrowed these ranges of sizes, but it runs late, and in a body perhaps never."""
        for size, known in ranges.items():
            # A size that is left with one value has been replaced by it, for good.
            if self.bodies and not self.var_to_range[size].is_singleton():
                self.var_to_range[size] = known
            elif self.var_to_range[size] != known:
                self.limits += [Condition(end, user_line()) for end in self.ends(size)]

    def ends(self, symbol: sympy.Symbol) -> list[Expr]:
        """The conditions that put the symbol in its range."""
        return [rel(symbol, end) for end, rel in zip(self.bounds(symbol), (sympy.Ge, sympy.Le)) if end is not None]

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        known = len(self.guards)
        try:
            yield
        finally:
            if len(self.guards) > known:
                noted = {condition.expr for condition in self.conditions}
                fresh = [expr for guard in self.guards[known:] for expr in (*self._divisors(guard.expr), guard.expr)]
                self.conditions += [Condition(expr, user_line()) for expr in dict.fromkeys(fresh) if expr not in noted]

    def _divisors(self, guard: sympy.Basic) -> Iterator[sympy.Basic]:
        """That none is 0, inner ones first. PyTorch's reshape takes remainders by sizes that it has not asked about."""
        for part in sympy.postorder_traversal(guard):
            if type(part).__name__ in ("Mod", "PythonMod", "FloorDiv", "CleanDiv"):
                low, _ = self.bounds(divisor := part.args[1])
                if (low is None or low <= 0) and symbols_of(divisor) and symbols_of(divisor) <= self.point.keys():
                    yield sympy.Ne(divisor, 0)

    def _as_if_larger(self, expr: sympy.Basic, general: bool | None) -> sympy.Basic | None:
        """The answer for sizes of 2 and more, where the code that follows it is right for 1 too. That saves a variant.

        PyTorch offers a `general` answer where its code is right either way, and its layout code always is.
        """
        if (not expr.is_Boolean and not expr.is_Relational) or expr.is_Symbol:
            return None
        if any(self.point[symbol] < 2 for symbol in expr.free_symbols):
            return None
        if value_at(expr, self.point) != general and not _asked_by_layout_code():
            return None
        # Code that is told of two equal sizes uses one for the other, so they must be equal at 1 too.
        pairs = (sympy.Eq(*part.args, evaluate=False) for part in expr.atoms(sympy.Eq, sympy.Ne))
        if any(
            value_at(pair, self.point) and self._from_size(2, pair) and not self._from_size(1, pair) for pair in pairs
        ):
            return None
        if (answer := self._from_size(2, expr)) is None and self._fork is None and expr.is_Relational:
            return self._without_guard(expr)
        return answer

    def _without_guard(self, expr: sympy.Basic) -> sympy.Basic | None:
        """The same for a size that is an expression, such as `n // 4`, and for strides that happen to differ."""
        answer, (size, bound) = value_at(expr, self.point), expr.args
        is_equality = isinstance(expr, sympy.Eq | sympy.Ne)
        if is_equality and answer == isinstance(expr, sympy.Ne) and _asked_for_a_short_cut():
            return sympy.sympify(answer)
        about_one = bound == 2 if isinstance(expr, sympy.Ge | sympy.Lt) else bound == 1
        if not about_one or not size.is_integer or value_at(size, self.point) < 2 or not _asked_by_layout_code():
            return None
        self.assume(sympy.Ge(size, 1))
        return sympy.sympify(answer)

    def _from_size(self, least: int, expr: sympy.Basic) -> sympy.Basic | None:
        ranges = tuple((s, _from(least, self.var_to_range[s])) for s in expr.free_symbols)
        return self._maybe_evaluate_static(expr, var_to_range=ranges)
