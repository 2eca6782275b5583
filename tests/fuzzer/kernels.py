"""Statements that launch a random Triton kernel: one that can be lifted, or one that only just cannot."""

import torch

from fuzzer.operands import kind, like
from fuzzer.referee import Undefined

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64)
_INSIDE = "(row < rows) & (column < columns)"


def _coordinate(d, name, share):
    """Mostly the lane's own."""
    moved = ["{0}s - 1 - {0}", "{0} + 1", "{0} - 1", "{0} // 2", "{0} % 3", "{0} * 0", "{0} * 2", "{0} + {0}s // 2"]
    return (d.choice([*moved, "({0} + 1) % {0}s", "{0} * {0}"]) if d.chance(share) else "{0}").format(name)


def _mask(d, row, column):
    """Now and then it leaves out a bound, which the sizes may make needless."""
    bounds = [f"({row} < rows)", f"({column} < columns)"]
    bounds += [f"({x} >= 0)" for x in (row, column) if "-" in x]
    bounds += [d.choice(["(column <= row)", "(column >= 2)", "(row < 3)", "(column != 1)"])] * d.chance(0.1)
    return " & ".join(bounds[d.chance(0.05) :])


def _load(d, name, real, *, plain):
    if plain:
        text = f"load({name}, row, column, {_INSIDE}, None)"
    else:
        row, column = _coordinate(d, "row", 0.2), _coordinate(d, "column", 0.3)
        text = f"load({name}, {row}, {column}, {_mask(d, row, column)}, {d.choice([0, 0, 2, -1])})"
    return text + ".to(tl.float32)" * real


def _value(d, real, *, reduces):
    x, y = d.choice("pq"), d.choice("pq")
    own, zero = ("tl.float32", " + 0.0") if real else (f"{x}.dtype", "")
    forms = [f"{x} + {y}", f"{x} * {y}", f"{x} - {y} * 3", f"tl.where({x} > {y}, {x}, {y} * 2)", f"tl.abs({x})"]
    forms += [f"tl.maximum({x}, {y}){zero}", f"tl.where(column < row, {x}, {y})", f"{x} + (row - column).to({own})"]
    forms += [f"{x} + quotient(column - 3, 2).to({own})", f"{x} + (row * 1000000007 > 0).to({own})"]
    narrowed = [f"({x} * 1.25).to(tl.{name}).to(tl.float32)" for name in ("float16", "bfloat16")]
    forms += narrowed if real else [f"{x} ^ ({y} >> 2)", f"quotient({x}, 3)", f"{x} * 1103515245"]
    if reduces and d.chance(0.6):
        over = d.choice([y, f"{y} * {y}", f"tl.where({_INSIDE}, {y}, {y} * 0)", f"{y} + column.to({own})"])
        return (
            f"{x} - (tl.{d.choice(['sum', 'sum', 'max', 'min'])}({over}, {int(d.chance(0.9))}, keep_dims=True){zero})"
        )
    return d.choice(forms)


def _stores(d, real, *, plain):
    def store(row, column, value, mask=""):
        return f"store(out, {row}, {column}, {value}, {mask or _mask(d, row, column)})"

    if plain or d.chance(0.3):
        return [store("row", "column", "p", _INSIDE)]
    half, moved = "(row < rows) & (column < columns // 2)", (_coordinate(d, "row", 0.4), _coordinate(d, "column", 0.6))
    return d.choice(
        [
            [store("row", "column", "p", half), store("row", "column + columns // 2", "q", half)],
            [store("row", "column * 2", "p"), store("row", f"column * 2 + {d.choice([1, 1, 2])}", "q")],
            [store(*moved, "p")],
            [store(*moved, "p"), store(_coordinate(d, "row", 0.4), _coordinate(d, "column", 0.6), "q")],
            [store("row", "column", "p", f"{_INSIDE} & (q > 0)")],
            [store("row", "column", "p"), store("row", "column", _load(d, "out", real, plain=False) + " + q")],
        ]
    )


@kind(5)
def kernel(d):
    x = d.pick(lambda name: d.dtype(name) in _DTYPES)
    if d.rank(x) != 2 or d.chance(0.15):
        x = d.let(f"{x}.flatten(0, -2)" if d.rank(x) > 2 and d.chance(0.7) else f"{x}.flatten()[None]")
    y, real, (rows, columns) = like(d, x, whole=True), d.dtype(x).is_floating_point, d.shape(x)
    # The grid's second axis is short.
    axis = int(len(set(columns)) > 1 and max(columns) > max(rows))
    if max([columns, rows][axis]) > 200:
        raise Undefined("the grid is too high")
    plain = d.chance(0.25)
    reduces = not plain and d.chance(0.45)
    whole_rows = reduces and d.chance(0.8)
    covering = max(2, 1 << max(min(max(columns), 256) - 1, 0).bit_length())
    tile = d.choice([1, 1, 2, 4]), covering if whole_rows and d.chance(0.9) else d.choice([2, 4, 8, 32])
    body = [f"p = {_load(d, 'a', real, plain=plain)}", f"q = {_load(d, 'b', real, plain=plain)}"]
    body += [f"{name} = {_value(d, real, reduces=reduces)}" for name in d.choice(["p", "qp", "pqp"])]
    call = f"kernel({[*body, *_stores(d, real, plain=plain)]}, {tile}, {axis}, {whole_rows}, {x}, {y}"
    if d.chance(0.3):
        d.write(f"{call}, {d.choice([x, x, y, like(d, x, whole=True)])})")
    else:
        d.let(call + d.choice([")", ")", f", {x}.new_ones({x}.shape))", f", {y}.clone())"]))
