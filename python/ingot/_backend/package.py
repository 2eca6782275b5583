"""Puts builds in a package, to be loaded at once or kept as a file."""

from __future__ import annotations

import contextlib
import json
import logging
import pathlib
import tempfile
from typing import Any

from triton.runtime.cache import get_cache_manager

from ingot._backend import build
from ingot._backend.interpret import Outside
from ingot._backend.packed import PackedArguments, pack
from ingot._compiler.capture import loopback
from ingot._compiler.capture.weights import Weights
from ingot._compiler.pipeline import write
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.plan.emit import Contents
from ingot._compiler.plan.program import Program
from ingot._compiler.tune.plan import tuned_plan
from ingot._compiler.tune.records import Records
from ingot._compiler.validation.examples import Examples
from ingot._runtime import connect
from ingot._runtime.host import EVERY_OP
from ingot.errors import PackageError
from ingot.model import Model, load

_log = logging.getLogger("ingot.backend")
_PACKAGE, _OUTSIDE = "graph.ingot", "ingot-outside.json"


class PackageWriter:
    """Has an entry for each build. Use it inside `build.compiling`. Several builds must share its `weights`."""

    def __init__(self) -> None:
        self.weights = Weights({})
        self._programs: list[tuple[Entry, list[Program]]] = []
        self._packed: dict[str, PackedArguments] = {}
        self._last: build.Build | None = None

    def add(self, builds: list[build.Build]) -> None:
        """Adds all of the builds, or none if one raises `Outside`."""
        self._programs += [(each.entry, [each.lowered()]) for each in builds]
        self._packed |= {each.entry.name: each.packed for each in builds if each.packed}
        self._last = builds[0]

    def write(self, path: pathlib.Path, more: dict[str, Any] | None = None) -> None:
        """For the device and the options of the last builds. `more` adds to the manifest."""
        assert self._last is not None
        target, options = self._last.target, self._last.options
        contents, settings = Contents(), options.settings()

        def progress(text: str) -> None:
            _log.debug("%s", text)

        if options.tune and not target.is_cpu:
            records = Records(target, str(self._last.device))
            # Ranks whose caches differ would not all take part in a trial run.
            with connect.locally(loopback.perform):
                full = options.tune == "full"
                plan = tuned_plan(self._programs, records, contents, settings, progress, Examples(), full=full)
        else:
            plan = write.plan(self._programs, target, contents, settings, progress)
        for kernel in plan["kernels"]:
            # The graph may have put another launch before it than eager mode did.
            kernel.pop("pdl_follows", None)
        for entry in plan["entries"]:
            if entry["name"] in self._packed:
                pack(entry, self._packed[entry["name"]])
        write.package(str(path), [plan], contents, [], more=more, flush=True)

    def loaded(self, builds: list[build.Build]) -> Model:
        """Loads a package of these builds alone, from the cache on disk if it is there."""
        first, options = builds[0], builds[0].options
        cache = get_cache_manager(build.key_of(builds)) if options.cache else None
        if cache and (path := cache.get_file(_OUTSIDE)):
            with contextlib.suppress(ValueError):
                raise Outside(*json.loads(pathlib.Path(path).read_text()))
        if cache and (path := cache.get_file(_PACKAGE)):
            with contextlib.suppress(PackageError):
                return load(path, first.device, graphs=options.graphs, host_ops=EVERY_OP)
        try:
            self.add(builds)
        except Outside as outside:
            if cache:
                cache.put(json.dumps([outside.reasons, outside.entry]), _OUTSIDE, binary=False)
            raise
        with tempfile.TemporaryDirectory(".tmp", "ingot") as folder:
            self.write(written := pathlib.Path(folder, _PACKAGE))
            if cache:
                cache.put(written.read_bytes(), _PACKAGE)
            return load(written, first.device, graphs=options.graphs, host_ops=EVERY_OP)
