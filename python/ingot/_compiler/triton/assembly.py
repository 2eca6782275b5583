"""Adapter over Triton's last stage: a compiled kernel's PTX, and the way from an edited copy of it to a cubin."""

from __future__ import annotations

import dataclasses
import hashlib
import pathlib
from typing import Any

from triton.backends.compiler import Language
from triton.compiler.compiler import make_backend
from triton.runtime.cache import get_cache_manager

from ingot._torch import toolchain

_FILE = "ingot-edited.cubin"


@dataclasses.dataclass(frozen=True)
class Assembly:
    compiled: Any
    options: dict[str, Any]

    @property
    def ptx(self) -> str:
        return str(self.compiled.asm["ptx"])

    @property
    def may_forge_pointers(self) -> bool:
        """Whether an address can come from a number. Gluon's kernels have no such IR, and count as able to."""
        return "ttir" not in self.compiled.asm or "tt.int_to_ptr" in self.compiled.asm["ttir"]

    def assemble(self, ptx: str) -> bytes:
        cache = get_cache_manager(hashlib.sha256(f"{self.compiled.hash}{ptx}".encode()).hexdigest())
        if path := cache.get_file(_FILE):
            return pathlib.Path(path).read_bytes()
        backend, stages = make_backend(self.compiled.metadata.target), dict[str, Any]()
        backend.add_stages(stages, backend.parse_options(dict(self.options)), Language.TRITON)
        with toolchain.selected():
            cache.put(cubin := bytes(stages["cubin"](ptx, {})), _FILE)
        return cubin
