"""A CUDA kernel in the shape that export's stages expect of a Triton one."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Sequence
from typing import Any

from ingot.cuda import nvrtc, signature
from ingot.errors import ExportError
from ingot.launch import targets
from ingot.launch.call import Pointer, Request
from ingot.launch.compiler import PARAMS, Binary, Foreign
from ingot.launch.targets import Target

_HOPPER = 90


class Function(Foreign):
    def __init__(self, source: str, name: str, options: Sequence[str], writes: Collection[int] | None) -> None:
        self.__name__, self._source, self._options = name, source, tuple(options)
        self._compiled: dict[int, nvrtc.Compiled] = {}
        first = self._for(next((t.arch for t in targets.attached().values() if t.is_nvidia), _HOPPER))
        self.parameters = signature.parameters(name, first.symbols[1])
        open_to_writes = [i for i, p in enumerate(self.parameters) if p.is_pointer and not p.is_constant]
        if wrong := sorted(set(writes or ()) - set(open_to_writes)):
            raise ExportError(
                f"CUDA kernel {name}: expected writes to hold positions of pointers that are not const, "
                f"{open_to_writes}, got {wrong[0]}"
            )
        self.written = tuple(open_to_writes if writes is None else sorted(writes))
        self.arg_names = [f"argument{index}" for index in range(len(self.parameters))]
        # The PTX stands for the headers that the source includes.
        self.cache_key = hashlib.sha256(repr((source, name, options, self.written, first.ptx)).encode()).hexdigest()

    def __repr__(self) -> str:
        return f"<CUDA kernel {self.__name__} {self.cache_key}>"

    def _for(self, arch: int) -> nvrtc.Compiled:
        if arch not in self._compiled:
            name, source = self.__name__, self._source + signature.PROBE
            expressions = (name, signature.probe_of(name))
            self._compiled[arch] = nvrtc.compile_source(source, name, expressions, arch, self._options)
        return self._compiled[arch]

    def binary(self, block: tuple[int, ...], shared: int, target: Target) -> Binary:
        if not target.is_nvidia:
            raise ExportError(f"CUDA kernel {self.__name__} has no form for {target.name}")
        compiled = self._for(target.arch)
        fields: dict[str, Any] = {
            "name": compiled.symbols[0],
            "params": ["ptr" if p.is_pointer else PARAMS.get(p.type, p.type) for p in self.parameters],
            "threads": block[0] if block[0] == math.prod(block) else list(block),
            "shared": shared,
            "config": f"block={'x'.join(map(str, block))}",
        }
        return Binary(fields, compiled.cubin, compiled.ptx if target.arch < _HOPPER else None)

    def compile(self, request: Request, target: Target) -> Binary:
        binary = self.binary(request.options["block"], request.options["shared"], target)
        # A null pointer is passed as the number 0.
        pairs = zip(binary.fields["params"], request.arguments, strict=True)
        binary.fields["params"] = ["u64" if kind == "ptr" and not isinstance(a, Pointer) else kind for kind, a in pairs]
        return binary

    def accesses(self, request: Request) -> list[str]:
        pointers = [index for index, argument in enumerate(request.arguments) if isinstance(argument, Pointer)]
        return ["rw" if index in self.written else "r" for index in pointers]
