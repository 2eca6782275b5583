"""Guards the ops that copy a tensor at most sizes, but give a view of it where some of its sizes are 1.

A trace takes the general answer for a size of 1 too. That is wrong if the model writes one and then sees the other.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import Any

import sympy
import torch

from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.capture.tape import Layout, Storage
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, expr_of, symbols_of


@dataclasses.dataclass
class Copy:
    """`at` is how long the tape then was. One that `reshapes` is needless wherever a view has its sizes, and any other
    only where the source has its strides too.
    """

    source: Storage
    result: Storage
    layouts: tuple[Layout, Layout]
    reshapes: bool
    at: int

    def _is_view(self, env: SizeEnv, ones: Collection[Expr]) -> bool:
        def now(numbers: tuple[Any, ...]) -> list[int]:
            given = dict.fromkeys(ones, sympy.Integer(1))
            return [int(env.current_value(expr_of(sympy.sympify(expr_of(n)).xreplace(given)))) for n in numbers]

        (sizes, strides), (wanted, steps) = ((now(each.sizes), now(each.strides)) for each in self.layouts)
        if not self.reshapes:
            return all(size == 1 or stride == step for size, stride, step in zip(sizes, strides, steps, strict=True))
        try:
            torch.empty_strided(sizes, strides, device="meta").view(wanted)
        except (RuntimeError, ValueError):
            return math.prod(sizes) != math.prod(wanted)
        return True

    def guard(self, recorder: Recorder) -> None:
        """Call it once the tape has its outputs."""
        pairs = (self.source, self.result), (self.result, self.source)
        if not any(recorder.last_writes.get(a, -1) >= self.at and recorder.is_seen(b, self.at) for a, b in pairs):
            return
        varying = list(dict.fromkeys(size for size in map(expr_of, self.layouts[0].sizes) if symbols_of(size)))
        found: list[set[Expr]] = []
        for ones in (each for count in range(len(varying)) for each in itertools.combinations(varying, count + 1)):
            if not any(fewer <= set(ones) for fewer in found) and self._is_view(recorder.env, ones):
                found.append(set(ones))
                recorder.env.assume(sympy.Or(*(sympy.Ne(size, 1) for size in ones)))
