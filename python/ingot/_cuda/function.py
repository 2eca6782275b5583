"""A CUDA kernel in the shape that export's stages expect of a Triton one."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from ingot._compiler.triton import resources, targets
from ingot._compiler.triton.call import Pointer, Request
from ingot._compiler.triton.compiler import PARAMS, Binary, Foreign
from ingot._compiler.triton.targets import Target
from ingot._cuda import nvrtc, signature, stores
from ingot._torch import toolchain
from ingot.errors import ExportError

_HOPPER = 90


class Function(Foreign):
    def __init__(self, source: str, name: str, options: Sequence[str], writes: Collection[int] | None) -> None:
        self.__name__, self._source, self._options = name, source, tuple(options)
        self._compiled: dict[int, nvrtc.Compiled] = {}
        for arch in [t.arch for t in targets.attached().values() if t.is_nvidia] or [_HOPPER]:
            self._compiled[arch] = self._compiled.get(arch) or self._compile(arch)
        first = next(iter(self._compiled.values()))
        self.parameters = signature.parameters(name, first.symbols[1])
        open_to_writes = [i for i, p in enumerate(self.parameters) if p.is_pointer and not p.is_constant]
        if wrong := sorted(set(writes or ()) - set(open_to_writes)):
            raise ExportError(
                f"CUDA kernel {name}: expected writes to hold positions of pointers that are not const, "
                f"{open_to_writes}, got {wrong[0]}"
            )
        found = (self._stores(compiled) for compiled in self._compiled.values())
        self.written = tuple(sorted(set(open_to_writes if writes is None else writes).union(*found)))
        self.arg_names = [f"argument{index}" for index in range(len(self.parameters))]
        # The PTX stands for the headers that the source includes.
        facts = source, name, options, self.written, *(compiled.ptx for compiled in self._compiled.values())
        self._key = hashlib.sha256(repr(facts).encode()).hexdigest()

    @property
    def cache_key(self) -> str:
        return self._key

    def __repr__(self) -> str:
        return f"<CUDA kernel {self.__name__} {self.cache_key}>"

    def _compile(self, arch: int) -> nvrtc.Compiled:
        name, source = self.__name__, self._source + signature.PROBE
        return nvrtc.compile_source(source, name, (name, signature.probe_of(name)), arch, self._options)

    def _stores(self, compiled: nvrtc.Compiled) -> set[int]:
        pointers = [index for index, parameter in enumerate(self.parameters) if parameter.is_pointer]
        return stores.written(compiled.ptx.decode(), compiled.symbols[0], pointers)

    def _for(self, arch: int) -> nvrtc.Compiled:
        if arch not in self._compiled:
            first, compiled = next(iter(self._compiled.items()))
            if "include" in f"{self._source}{self._options}" and self._compile(first).ptx != compiled.ptx:
                raise ExportError(
                    f"a header of CUDA kernel {self.__name__} has changed since the kernel was made, so its code for "
                    f"sm_{arch} would differ from that for sm_{first}; call ingot.cuda_kernel again"
                )
            if more := sorted(self._stores(compiled := self._compile(arch)) - set(self.written)):
                raise ExportError(
                    f"CUDA kernel {self.__name__} may write its argument {more[0]} on sm_{arch}, unlike on sm_{first}; "
                    "declare that pointer without const, and name it in any writes="
                )
            self._compiled[arch] = compiled
        return self._compiled[arch]

    def ptx(self, target: Target) -> str:
        compiled = self._for(target.arch)
        return stores.own_part(compiled.ptx.decode(), compiled.symbols[0])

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
        ptx = compiled.ptx if target.arch < _HOPPER else None
        fields |= toolchain.driver_needs(nvrtc.major_version(), target.arch, ptx.decode() if ptx else None)
        return Binary(fields, compiled.cubin, ptx)

    def _check_fit(self, binary: Binary, threads: int, target: Target) -> None:
        usage = resources.usage(binary.code, binary.fields["name"], target.arch)
        resources.require("shared memory", usage.static_shared + binary.fields["shared"], target.shared_memory)
        resources.require("threads", threads, usage.most_threads)
        for bounds in re.findall(r"^\.maxntid ([\d, ]+)", self.ptx(target), re.MULTILINE):
            resources.require("threads", threads, math.prod(map(int, bounds.split(","))))

    def compile(self, request: Request, target: Target) -> Binary:
        binary = self.binary(request.options["block"], request.options["shared"], target)
        self._check_fit(binary, math.prod(request.options["block"]), target)
        # A null pointer is passed as the number 0.
        pairs = zip(binary.fields["params"], request.arguments, strict=True)
        binary.fields["params"] = ["u64" if kind == "ptr" and not isinstance(a, Pointer) else kind for kind, a in pairs]
        return binary

    def accesses(self, request: Request) -> list[str]:
        pointers = [index for index, argument in enumerate(request.arguments) if isinstance(argument, Pointer)]
        return ["rw" if index in self.written else "r" for index in pointers]
