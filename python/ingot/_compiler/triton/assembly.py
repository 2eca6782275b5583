"""Adapter over Triton's last stage: a compiled kernel's PTX, and the way from an edited copy of it to a cubin."""

from __future__ import annotations

import dataclasses
import hashlib
import pathlib
import re
from typing import Any

from triton.backends.compiler import Language
from triton.compiler.compiler import make_backend
from triton.runtime.cache import get_cache_manager

from ingot._torch import toolchain

_FILE = "ingot-edited.cubin"
_TO_FLOAT8 = re.compile(r"cvt\.\S*\.e[45]m[23]x2\.\S+\s+(%rs\d+),")
_PACKING = re.compile(r"mov\.b32\s+(%r\d+), \{(%rs\d+), (%rs\d+)\};")


def mended(ptx: str) -> str:
    """ptxas 12.8 and 12.9 merge a conversion to FP8 with the `mov` that packs its result, even if the other half is
    computed from that result. That half is then wrong. They leave a `prmt` alone.
    """
    converted = set(_TO_FLOAT8.findall(ptx))

    def packing(found: re.Match[str]) -> str:
        to, low, high = found.groups()
        widened = f".reg .b32 low, high; cvt.u32.u16 low, {low}; cvt.u32.u16 high, {high};"
        risky = (low in converted) != (high in converted)
        return f"{{ {widened} prmt.b32 {to}, low, high, 0x5410; }}" if risky else found[0]

    return _PACKING.sub(packing, ptx) if converted else ptx


@dataclasses.dataclass(frozen=True)
class Assembly:
    compiled: Any
    options: dict[str, Any]

    @property
    def ptx(self) -> str:
        return str(self.compiled.asm["ptx"])

    @property
    def may_forge_pointers(self) -> bool:
        """Whether an address can come from a number."""
        return "tt.int_to_ptr" in self.compiled.asm["ttgir"]

    def assemble(self, ptx: str) -> bytes:
        cache = get_cache_manager(hashlib.sha256(f"{self.compiled.hash}{ptx}".encode()).hexdigest())
        if path := cache.get_file(_FILE):
            return pathlib.Path(path).read_bytes()
        backend, stages = make_backend(self.compiled.metadata.target), dict[str, Any]()
        backend.add_stages(stages, backend.parse_options(dict(self.options)), Language.TRITON)
        with toolchain.selected():
            cache.put(cubin := bytes(stages["cubin"](ptx, {})), _FILE)
        return cubin
