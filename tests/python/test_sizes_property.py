"""Random Python on sizes gives what plain Python gives, to the last bit and in the same type."""

import math
import os
import random

import numpy as np
import pytest
import torch
from exporting import compiled, dim

from ingot._compiler.capture import builtins
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import evaluate, expr_of

SEEDS = int(os.environ.get("INGOT_SIZE_SEEDS", "0"))
HIGH = 300
CONSTANTS = {
    "i": [0, 1, 2, 3, 4, 7, 10, 16, 100, 1000003, -1, -2, -5],
    "f": [0.1, 0.5, 0.9, 1.0, 2.0, 1 / 3, 70.0, 1e-3, 1e17, -0.0, -0.7],
    "b": [True, False],
}
# By the type of the result. Each of {i}, {f} and {b} is an int, a float or a bool, and {x} is any of them.
FORMS = {
    "i": [
        *(f"{{i}} {op} {{i}}" for op in ("+", "-", "*", "//", "%", "&", "|", "^")),
        *(f"{name}({{x}})" for name in ("int", "round", "math.floor", "math.ceil", "math.trunc")),
        *("-{i}", "~{i}", "abs({i})", "min({i}, {i})", "max({i}, {i}, {i})", "divmod({i}, {i})[1]", "{b} + {i}"),
        *("{i} << {i} % 9", "{i} >> {i} % 80", "{i} ** 2", "{i} ** 3", "({i} % 5 - 2) ** ({i} % 9)", "{i} // 3 % 7"),
        *("round({i}, -1)", "round({i}, -2)", "{i}.bit_length()", "math.isqrt(abs({i}))", "sum([{i}, {b}, {i}])"),
    ],
    "f": [
        *(f"{{f}} {op} {{x}}" for op in ("+", "-", "*", "/", "//", "%")),
        *(f"{{x}} {op} {{f}}" for op in ("+", "-", "*", "/", "//", "%")),
        *(f"math.{name}({{x}})" for name in ("sin", "cos", "tan", "tanh", "atan", "erf", "fabs", "radians", "degrees")),
        *(f"math.{name}(abs({{x}}) + 1)" for name in ("sqrt", "log", "log2", "log10", "log1p")),
        *(f"math.{name}({{f}} % 1)" for name in ("exp", "expm1", "asin", "acos", "sinh", "cosh")),
        *("{i} / {i}", "float({x})", "-{f}", "abs({f})", "min({f}, {f})", "max({f}, {f})", "round({f}, 2)"),
        *("{f} ** 2", "abs({x}) ** 0.3", "{i} ** -1", "math.pow({x}, 3)", "math.log(abs({i}) + 1, 10)"),
        *("math.copysign({x}, {x})", "math.atan2({x}, {x})", "sum([{f}, {x}, {f}, {x}])", "divmod({f}, {x})[0]"),
    ],
    "b": [
        *(f"{{x}} {op} {{x}}" for op in ("<", "<=", "==", "!=", ">", ">=")),
        *(f"{{b}} {op} {{b}}" for op in ("&", "|", "^")),
        *("{f}.is_integer()", "math.isfinite({x})", "isinstance({x}, int)", "type({x}) is float"),
    ],
}
# These take another course at each value, or at some, so a trace of one holds only under guards.
GUARDED = {
    "i": ["len(str({x}))", "int(f'{{{i}:o}}')", "hash({x})", "math.gcd({i}, {i})", "pow({i}, 5, 7)", "{i}.bit_count()"],
    "f": ["max({i}, {f}) * 1.0", "float('%.2f' % {x})", "float(np.log1p({x}))", "math.sqrt({x})", "math.exp({x})"],
    "b": ["not {x}", "{b} and {b}", "{x} in {{1, 2.0}}", "{x} < {x} < {x}", "'5' in repr([{x}])", "{b} is True"],
}


class Filler:
    def __init__(self, chance, depth, guarded):
        self.chance, self.depth, self.guarded = chance, depth, guarded

    def __getitem__(self, kind):
        chance = self.chance
        kind = chance.choice("iiiffb") if kind == "x" else kind
        if self.depth > 0 and chance.random() < 0.8:
            forms = GUARDED[kind] if self.guarded and chance.random() < 0.1 else FORMS[kind]
            return f"({chance.choice(forms).format_map(Filler(chance, self.depth - 1, self.guarded))})"
        if chance.random() < 0.4:
            return f"({chance.choice(CONSTANTS[kind])})"
        return chance.choice({"i": ["n", "n", "k"], "f": ["(n / 100)", "(k * 0.1)"], "b": ["(n > k)"]}[kind])


def function_of(source):
    return eval(f"lambda n, k: {source}", {"math": math, "np": np})


def outcome(function, *sizes):
    """As text, in which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    try:
        return repr(function(*sizes))
    except (ArithmeticError, ValueError, TypeError) as error:
        return type(error).__name__


def points(chance, count):
    special = [1, 2, 3, 8, 10, 70, 100, 125, 243, HIGH]
    return [(n, chance.randint(-20, 20)) for n in (*special, *(chance.randint(1, HIGH) for _ in range(count)))]


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::SyntaxWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(SEEDS or 2))
def test_a_trace_is_right_wherever_its_guards_hold(seed):
    chance, compared = random.Random(seed), 0
    for _ in range(150):
        source = Filler(chance, 3, guarded=True)["x"]
        function, sizes, env = function_of(source), points(chance, 100), SizeEnv()
        sizes.insert(0, example := chance.choice(sizes))
        symbols = env.declare("s0", example[0], 1, HIGH), env.declare("s1", example[1], -20, 20)
        with builtins.symbolic():
            try:
                traced = function(*symbols)
            except (ArithmeticError, ValueError, TypeError) as error:
                traced = error
        columns = dict(zip(env.point, np.array(sizes).T, strict=True))
        served = np.ones(len(sizes), dtype=bool)
        for guard in env.guards:
            served &= evaluate(guard.expr, columns) != 0
        assert served[0], source
        kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(traced))
        values = kind and np.broadcast_to(evaluate(expr_of(traced), columns), len(sizes))
        for index in np.flatnonzero(served):
            got = repr(kind(values[index])) if kind else repr(traced)
            got = type(traced).__name__ if isinstance(traced, Exception) else got
            if fits_64_bits(source, sizes[index]):
                assert got == outcome(function, *sizes[index]), (source, example, sizes[index])
                compared += 1
    assert compared > 8000


def fits_64_bits(source, point):
    """A package refuses a larger integer. Only the large constants can lead to one."""
    if "1000003" not in source and "e+17" not in source and "hash" not in source and "**" not in source:
        return True
    starts, parts = [], []
    for index, letter in enumerate(source):
        if letter == "(":
            starts.append(index)
        elif letter == ")":
            parts.append(source[starts.pop() : index + 1])
    values = (outcome(function_of(part), *point).lstrip("-") for part in parts)
    return not any(value.isdigit() and int(value) >= 2**60 for value in values)


def total_sources(chance, count):
    """Expressions for which Python gives a number at every size, so that export may refuse none."""
    found = []
    while len(found) < count:
        source = Filler(chance, 3, guarded=False)["x"].replace("k", "(20 - n % 41)")
        function = function_of(source)
        if "n" in source and not any(outcome(function, n, 0).endswith("Error") for n in range(1, HIGH + 1)):
            found += [source] if all(fits_64_bits(source, (n, 0)) for n in (1, 41, 82, 286, HIGH)) else []
    return found


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(SEEDS or 2))
def test_a_package_computes_what_python_does(tmp_path, device, seed):
    """Each number is returned as it is, and some also pass through a generated kernel."""
    sources = total_sources(random.Random(seed), 40)
    every = function_of(f"[{', '.join(sources)}]")

    def model(x):
        values = every(len(x), None)
        return values, torch.stack([x[0] * value for value in values[:12]])

    example = torch.ones(57, dtype=torch.float64, device=device)
    package = compiled(model, (example,), tmp_path, device, ({0: dim("n", 1, HIGH)},))
    for n in range(1, HIGH + 1):
        x = torch.ones(n, dtype=torch.float64, device=device)
        (got, scaled), (expected, products) = package(x), model(x)
        for source, a, b in zip(sources, got, expected, strict=True):
            assert repr(a) == repr(b), (source, n)
        torch.testing.assert_close(scaled, products, rtol=0, atol=0, equal_nan=True, msg=f"{n}: {sources[:12]}")
