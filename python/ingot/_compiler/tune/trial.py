"""Runs one launch's own call and its candidates on the same values, and times those that give the same result."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import sympy
import torch

from ingot._compiler.plan.steps import Buffer, Copy, Launch, Library, Operand, Path, Step
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import value_at
from ingot._compiler.triton.call import KernelCall, specialize
from ingot._compiler.triton.compiler import accesses
from ingot._compiler.triton.targets import Target
from ingot._compiler.tune import timing
from ingot.errors import Error

Point = dict[sympy.Symbol, Any]

# The label of the call that the launch makes untuned.
OWN = ""
_REPEATS = 8
_DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
# By the bytes of a float. Another order of summation must pass, and another layout of the result must not.
_TOLERANCE = {1: 0.1, 2: 0.01, 4: 0.002, 8: 1e-9}
# Results that cancel to nearly nothing keep the rounding error of terms of about this size.
_SMALLEST_SCALE = 0.01
_CHUNK = 1 << 24


def label(call: KernelCall | Library) -> str:
    if isinstance(call, Library):
        return call.library
    request = specialize(call)
    others = (f"{name}={call.options[name]}" for name in ("num_ctas", "maxnreg") if name in call.options)
    return ", ".join((request.describe(), *others))


def _identity(buffer: Buffer) -> Any:
    return buffer if buffer.kind == "temp" else (buffer.kind, buffer.origin)


def buffers_of(step: Step) -> list[Buffer]:
    return list({_identity(operand.buffer): operand.buffer for operand in step.operands}.values())


def _near(got: torch.Tensor, expected: torch.Tensor, allowed: float) -> bool:
    """A buffer has no rows and no higher precision to go by, so it is judged as a whole, and its worst element."""
    error = (got - expected).masked_fill((got == expected) | (got.isnan() & expected.isnan()), 0).abs()
    size = expected.nan_to_num(0, 0, 0).abs().clamp(min=_SMALLEST_SCALE)
    return not len(got) or bool(error.norm() <= allowed * size.norm() and error.max() <= 5 * allowed * size.max())


def same(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype | None) -> bool:
    if (equal := torch.equal(got, expected)) or dtype is None:
        return equal
    whole = len(got) // dtype.itemsize * dtype.itemsize
    pairs = zip(*(x[:whole].view(dtype).split(_CHUNK) for x in (got, expected)))
    return all(_near(a.double(), b.double(), _TOLERANCE[dtype.itemsize]) for a, b in pairs)


@dataclasses.dataclass
class Trial:
    """Path `index` of the step, at the sizes of `point`."""

    step: Launch
    index: int
    point: Point
    env: SizeEnv
    target: Target

    @property
    def call(self) -> KernelCall:
        call = self.step.paths[self.index][1]
        assert isinstance(call, KernelCall)
        return call

    @functools.cached_property
    def candidates(self) -> dict[str, Path]:
        """The ways to run that hold at these sizes, by label."""
        assert self.step.candidates is not None
        found: dict[str, Path] = {OWN: (True, self.call)}
        own = label(self.call)
        for when, call in self.step.candidates(self.index, self.point):
            if call is not None and value_at(when, self.point) and (name := label(call)) != own:
                found.setdefault(name, (when, call))
        return found

    @functools.cached_property
    def _numbers(self) -> list[int]:
        """For each operand, the number of its buffer."""
        order = [_identity(buffer) for buffer in buffers_of(self.step)]
        return [order.index(_identity(operand.buffer)) for operand in self.step.operands]

    def _touched(self, call: KernelCall) -> dict[int, set[str]]:
        found: dict[int, set[str]] = {number: set() for number in self._numbers}
        for pointer, access in zip(call.pointers(), accesses(specialize(call), self.target), strict=True):
            found[self._numbers[pointer.base]].update(access)
        return found

    @functools.cached_property
    def _floats(self) -> dict[int, torch.dtype | None]:
        """For each buffer, the type of float that the kernel takes it for, if it takes it for nothing else."""
        kinds: dict[int, set[str]] = {number: set() for number in self._numbers}
        for pointer in self.call.pointers():
            kinds[self._numbers[pointer.base]].add(pointer.type.lstrip("*k"))
        return {number: _DTYPES.get(found.pop()) if len(found) == 1 else None for number, found in kinds.items()}

    def made_up(self, device: str) -> list[torch.Tensor]:
        """Random contents for each buffer, for a kernel that no value steers."""
        random, found = torch.Generator(device).manual_seed(0), []
        for number, buffer in enumerate(buffers_of(self.step)):
            count = value_at(buffer.bytes, self.point)
            if dtype := self._floats[number]:
                drawn = dtype if dtype.itemsize > 1 else torch.float16
                values = torch.randn(-(-count // dtype.itemsize), generator=random, device=device, dtype=drawn)
                found.append(values.to(dtype).view(torch.uint8)[:count])
            else:
                found.append(torch.randint(2, (count,), generator=random, device=device, dtype=torch.uint8))
        return found

    def launch(self, call: KernelCall | Library | None) -> Launch:
        """The step with this call alone, over inputs in place of its buffers."""
        inputs = [Buffer("input", buffer.bytes, number) for number, buffer in enumerate(buffers_of(self.step))]
        operands = [dataclasses.replace(o, buffer=inputs[n]) for o, n in zip(self.step.operands, self._numbers)]
        # Where the library turns out to be missing, it is the kernel that gets measured, and so it does not win.
        paths: list[Path] = [(True, call), (True, self.call)] if isinstance(call, Library) else [(True, call)]
        return dataclasses.replace(self.step, operands=operands, paths=paths)

    def _within_bounds(self, call: KernelCall | Library | None) -> bool:
        """The schedule trusts the step's record of what it reads and writes."""
        if not isinstance(call, KernelCall) or self.step.generated:
            return True
        try:
            found = zip(call.pointers(), accesses(specialize(call), self.target), strict=True)
        except Exception:
            return False
        return all(set(access) <= set(self.step.operands[pointer.base].access) for pointer, access in found)

    def measure(self, values: list[torch.Tensor], *, steered: bool) -> dict[str, float]:
        """Microseconds for each candidate that agrees with the launch's own call. `values` are left as they are."""
        calls = {name: call for name, (_, call) in self.candidates.items() if self._within_bounds(call)}
        written = sorted({n for o, n in zip(self.step.operands, self._numbers) if "w" in o.access})
        # A kernel that moves its own indices on could run off the end if it were simply repeated.
        renewed = [n for n, access in self._touched(self.call).items() if steered and access == {"r", "w"}]
        inputs = [value.clone() if number in written else value for number, value in enumerate(values)]
        inputs += [values[number] for number in renewed]
        chains: list[list[Step]] = []
        for launch in map(self.launch, calls.values()):
            own = {operand.buffer.origin: operand.buffer for operand in launch.operands}
            copies = [
                Copy("renew", "", [Operand(Buffer("input", size, i)), Operand(own[n], access="w")], size)
                for i, n in enumerate(renewed, len(values))
                for size in [len(values[n])]
            ]
            chains += [[launch], [*copies, launch] * _REPEATS]
        functions = timing.load_steps(chains, inputs, self.target, self.env, self.point)
        times: dict[str, float] = {}
        expected: dict[int, torch.Tensor] = {}
        for name, once, repeated in zip(calls, functions[::2], functions[1::2]):
            if once is None or repeated is None or (name != OWN and OWN not in times):
                continue
            for number in written:
                inputs[number].copy_(values[number])
            with contextlib.suppress(Error):
                once()
                expected = expected or {number: inputs[number].clone() for number in written}
                if all(same(inputs[number], value, self._floats[number]) for number, value in expected.items()):
                    times[name] = round(timing.time_calls(repeated, str(inputs[0].device)) / _REPEATS, 3)
        return times
