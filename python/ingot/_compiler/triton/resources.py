"""What a compiled kernel takes of an NVIDIA GPU. Triton and the driver check these only when the kernel is launched."""

from __future__ import annotations

import dataclasses
import re
import subprocess
import tempfile
from typing import Any

from triton import knobs
from triton.runtime.errors import OutOfResources

from ingot._compiler.triton.targets import Target

_HOPPER = 90
_REGISTERS, _THREADS, _TENSOR_COLUMNS = 65536, 1024, 512
# So many threads fit whatever each takes, which is at most 255 registers.
_FEW_THREADS = 256
# From sm_90 on, a cubin counts the driver's own shared memory too, which the limit leaves out.
_RESERVED_SHARED = 1024


@dataclasses.dataclass(frozen=True)
class Usage:
    """`registers` and `local_bytes` are each thread's."""

    registers: int
    local_bytes: int
    static_shared: int

    @property
    def most_threads(self) -> int:
        """Registers are handed out in eights, and warps in fours."""
        return min(_THREADS, _REGISTERS // (-(-max(self.registers, 1) // 8) * 8) // 128 * 128)


def usage(cubin: bytes, name: str, arch: int) -> Usage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    line = listing.partition(f"Function {name}:")[2].strip().partition("\n")[0]
    found = {what: int(amount) for what, amount in re.findall(r"(\w+):(\d+)", line)}
    reserved = _RESERVED_SHARED if arch >= _HOPPER else 0
    return Usage(found["REG"], found["STACK"] + found["LOCAL"], max(found["SHARED"] - reserved, 0))


def require(what: str, needed: int, most: int) -> None:
    if needed > most:
        raise OutOfResources(needed, most, what)


def check_options(options: dict[str, Any], target: Target) -> None:
    require("threads", 32 * options.get("num_warps", 1), _THREADS)
    require("blocks in a cluster", options.get("num_ctas", 1), 16 if target.arch >= _HOPPER else 1)


def check(compiled: Any, target: Target) -> None:
    """Raises what Triton would at the launch, so that an autotuner passes over the config."""
    meta = compiled.metadata
    require("shared memory", meta.shared, target.shared_memory)
    require("tensor memory", getattr(meta, "tmem_size", None) or 0, _TENSOR_COLUMNS)
    # Warp specialisation adds warps to those that were asked for.
    if (threads := 32 * meta.num_warps) > _FEW_THREADS:
        require("threads", threads, usage(compiled.asm["cubin"], meta.name, target.arch).most_threads)
