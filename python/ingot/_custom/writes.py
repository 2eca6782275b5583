"""Which tensors a Triton launch may write, from the IR of its kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ingot._compiler.capture.weights import memory_of
from ingot._compiler.triton import targets
from ingot._compiler.triton.call import KernelCall, specialize
from ingot._compiler.triton.compiler import UNFIT, accesses
from ingot._compiler.triton.intercept import Launcher, observed
from ingot._torch import pytree
from ingot._torch.dispatch import DisableTorchFunction, disable_current_modes
from ingot._torch.tensors import version_of

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def written_by(call: KernelCall) -> list[torch.Tensor]:
    pairs = zip(call.pointers(), accesses(specialize(call), targets.CPU), strict=True)
    return [pointer.base for pointer, access in pairs if "w" in access]


def _example(number: Any) -> Any:
    """Asking for its value in the usual way would tie the graph to that value."""
    if not isinstance(number, _SYMBOLIC):
        return number
    return number.node.pytype(2) if number.node.hint is None else number.node.hint


class EveryConfig(Launcher):
    """Makes no launch, but collects the calls that it comes to under each config. The first config's come last."""

    def __init__(self) -> None:
        self.calls: list[KernelCall] = []

    def choose(self, tuner: Any, key: Any, configs: list[Any], calls: Callable[[Any], list[KernelCall]]) -> Any:
        self.calls += [call for config in configs[1:] for call in calls(config)]
        return configs[0]

    def launch(self, call: KernelCall) -> None:
        self.calls.append(call)

    def written(self) -> list[torch.Tensor]:
        """What any of the calls may write. An autotuner skips a config that does not compile, but one of them must."""
        tensors, failures = [], []
        for call in self.calls:
            try:
                tensors += written_by(call)
            except UNFIT as error:
                failures.append(error)
        if failures and len(failures) == len(self.calls):
            raise failures[0]
        return tensors


class Rehearsal(EveryConfig):
    """Makes no launch on fake tensors, but notes the memory that each would write under any config.

    Without `written` it notes nothing, which spares compiling the kernels.
    """

    def __init__(self, written: set[int] | None) -> None:
        super().__init__()
        self._written = written

    def take(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._written is None:
            return True
        originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def double(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return _example(value)
            sizes, strides = (list(map(_example, numbers)) for numbers in (value.shape, value.stride()))
            made = torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
            originals[id(made)] = made, value
            return made

        self.calls = []
        # A launch that cannot be rehearsed is looked at when it is first made.
        with contextlib.suppress(Exception), disable_current_modes(), DisableTorchFunction():
            args, kwargs = pytree.tree_map(double, (args, kwargs | {"grid": (1,)}))
            kernel.run(*args, **kwargs)
        for call in self.calls:
            with contextlib.suppress(Exception):
                self._written.update(memory_of(originals[id(tensor)][1]) for tensor in written_by(call))
        return True


@contextlib.contextmanager
def noted(tensors: list[torch.Tensor]) -> Iterator[set[int]]:
    """Afterwards the set has the memory that real launches inside may have written, and ops of these tensors."""
    written: set[int] = set()
    versions = [(tensor, version_of(tensor)) for tensor in tensors if not tensor.is_inference()]

    def see(call: KernelCall) -> None:
        # An autotuner also tries configs that do not compile.
        with contextlib.suppress(Exception):
            written.update(map(memory_of, written_by(call)))

    with observed(see):
        yield written
    written.update(memory_of(tensor) for tensor, version in versions if version_of(tensor) != version)
