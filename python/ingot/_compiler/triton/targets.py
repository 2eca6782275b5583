"""The devices that a package can be built for, and the facts that kernels and their launchers ask about."""

from __future__ import annotations

import dataclasses
import functools

from ingot import _core
from ingot.errors import ExportError


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    arch: int
    sm_count: int
    shared_memory: int
    product: str
    total_memory: int = 80 << 30

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def capability(self) -> tuple[int, int]:
        """As PyTorch gives it: (9, 0) for sm_90, and (9, 4) for gfx942."""
        return divmod(int(self.name[3:-1]) if self.is_amd else self.arch, 10)


# The CPU device runs what is lowered for a plain GPU. Its few "SMs" keep persistent kernels' grids small.
CPU = Target("cpu", 80, 16, 163 << 10, "Ingot CPU device")

_KNOWN = {
    target.name: target
    for target in (
        CPU,
        Target("sm_80", 80, 108, 163 << 10, "NVIDIA A100"),
        Target("sm_86", 86, 72, 99 << 10, "NVIDIA A10"),
        Target("sm_89", 89, 142, 99 << 10, "NVIDIA L40S"),
        Target("sm_90", 90, 132, 227 << 10, "NVIDIA H100"),
        Target("sm_100", 100, 148, 227 << 10, "NVIDIA B200"),
        Target("sm_120", 120, 170, 99 << 10, "NVIDIA RTX 5090"),
        # Like the CPU device, it gets what is lowered for a plain GPU: no tensor maps, clusters or early launches.
        Target("gfx942", 80, 304, 64 << 10, "AMD Instinct MI300X", 192 << 30),
    )
}


@functools.cache
def attached() -> dict[str, Target]:
    """The GPUs in this machine that Ingot can build for, by device name ("cuda:0")."""
    return {
        device["name"]: Target(
            device["target"],
            int(device["target"].removeprefix("sm_")),
            device["sm_count"],
            device["shared_memory"],
            device["product"],
            device["total_memory"],
        )
        for device in _core.devices()
        if device["target"].startswith("sm_") and int(device["target"].removeprefix("sm_")) >= CPU.arch
    }


def device_for(target: Target) -> str | None:
    """The device here that runs this target, if there is one."""
    if target.is_cpu:
        return "cpu"
    return next((name for name, present in attached().items() if present.name == target.name), None)


def find(name: str) -> Target:
    """The attached card of that architecture, or else the best known one."""
    for target in attached().values():
        if target.name == name:
            return target
    if name not in _KNOWN:
        raise ExportError(f"unknown target {name!r}: expected one of {', '.join(_KNOWN)}")
    return _KNOWN[name]
