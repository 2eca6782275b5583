"""The attributes that traced lines name, which stand in for the reads of objects that no hook can watch."""

from __future__ import annotations

import collections
import datetime
import os
import random
import time
import types
from collections.abc import Iterator
from typing import Any

from ingot._guards.uses import Site, Use, sites

_BY_NAME = frozenset({"getattr", "hasattr", "vars", "globals", "attrgetter", "__dict__"})
_CLOCKS = [getattr(time, name + unit) for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")]
_IMPURE = frozenset(map(id, (*_CLOCKS, os.urandom, random.SystemRandom)))


class Names:
    """`asked` has the strings that may be passed to `getattr` and its kin, and `computed` says that any is called."""

    def __init__(self, lines: dict[types.CodeType, set[tuple[int, bool]]]) -> None:
        self._lines = lines
        self.uses: dict[str, set[Use]] = collections.defaultdict(set)
        self.asked: set[str] = set()
        self.computed = False
        # The code of kernels, of which every line counts.
        self.static: set[types.CodeType] = set()
        for code in lines:
            self._learn(code, static=False)

    def add_kernel(self, code: types.CodeType) -> None:
        if code not in self.static:
            self.static.add(code)
            self._learn(code, static=True)

    def _learn(self, code: types.CodeType, *, static: bool) -> None:
        for site in self.sites(code, static):
            if site.scope == "attribute":
                self.uses[site.name].add(site.use)
            if site.name in _BY_NAME:
                self.computed = True
                for constant in (c for c in code.co_consts if isinstance(c, str) and c.isidentifier()):
                    self.uses[constant].add(Use(static=static))
                    self.asked.add(constant)

    def sites(self, code: types.CodeType, static: bool) -> Iterator[Site]:
        """Those that count: on lines that ran, or anywhere in a kernel."""
        lines = self._lines.get(code, ())
        for site in sites(code).values():
            if static:
                yield site._replace(use=site.use._replace(static=True))
            for late in (late for late in (False, True) if (site.line, late) in lines):
                yield site._replace(use=site.use._replace(late=late))

    def impure(self, value: Any) -> list[str]:
        """The clocks and sources of entropy that the code reaches through this function, class or module."""
        if any(value is module for module in (time, os, random, datetime)):
            return [
                found for name in self.uses.keys() & vars(value).keys() for found in self._impure(vars(value)[name])
            ]
        return self._impure(value)

    def _impure(self, value: Any) -> list[str]:
        if value is datetime.datetime:
            return ["now"] * ("now" in self.uses)
        return [value.__name__] if id(value) in _IMPURE else []
