"""Loading a package and calling it. Needs neither PyTorch nor Triton."""

import operator
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ingot import _core
from ingot._host import HostFunctions
from ingot.errors import InputError

Path = str | os.PathLike[str]


class _Entry(_core.Entry):
    """A callable entry point. The call itself is C++."""

    def __init__(self, runtime: _core.Runtime, index: int, state: _core.State | None, host: HostFunctions) -> None:
        super().__init__(runtime, index, state)
        # The runtime refers to it weakly, as the garbage collector cannot see a cycle that passes through C++.
        self._host = host


class Model(_Entry):
    """A loaded package and one state of the buffers that it writes. `ingot.load` makes one.

    Calling it runs the entry named `forward`, or else the first, with the arguments and the result structure of the
    original. Each entry is also an attribute, unless this class has one of that name. Any thread may use it.
    """

    def __init__(self, runtime: _core.Runtime, state: _core.State | None, host: HostFunctions) -> None:
        names = runtime.entries()
        super().__init__(runtime, names.index("forward") if "forward" in names else 0, state, host)
        self._runtime = runtime
        self._state = state
        self._entries = {name: _Entry(runtime, index, state, host) for index, name in enumerate(names)}
        for name, entry in self._entries.items():
            if not name.startswith("_") and not hasattr(Model, name):
                setattr(self, name, entry)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def __repr__(self) -> str:
        return f"<ingot.Model on {self.device}, target {self._runtime.target()!r}, entries {list(self._entries)}>"

    @property
    def device(self) -> str:
        """Where the model runs: "cpu", or a name such as "cuda:0"."""
        return self._runtime.device()

    def entry(self, name: str) -> Callable[..., Any]:
        """The entry point of that name, on this model's state."""
        if name not in self._entries:
            raise InputError(f"there is no entry {name!r}, only {list(self._entries)}")
        return self._entries[name]

    def new_state(self) -> "Model":
        """A model that shares this one's weights, and has a fresh copy of the buffers that calls write."""
        return Model(self._runtime, self._runtime.new_state(), self._host)

    def reset_state(self) -> None:
        """Puts the buffers that calls write back to their first values."""
        self._runtime.reset_state(self._state)

    def state_dict(self) -> dict[str, Any]:
        """Host copies of the buffers that calls write: tensors if PyTorch has been imported, else NumPy arrays."""
        return self._runtime.read_state(self._state)

    def update_weights(self, weights: Mapping[str, Any] | Path | Sequence[Path]) -> None:
        """Replaces some or all weights, from arrays by name, a safetensors file, or a list of its shards.

        Each call, on any state, sees only old values or only new ones. A wrong name, shape or dtype changes nothing.
        """
        if isinstance(weights, Mapping):
            self._runtime.update_weights(dict(weights))
            return
        paths = weights if isinstance(weights, list | tuple) else [weights]
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise InputError(
                f"update_weights: expected a mapping, a path or a list of paths, got {type(weights).__name__}"
            )
        self._runtime.update_weights_from_files(paths)

    def manual_seed(self, seed: int) -> None:
        """Restarts the model's random numbers, for all its states. From now on PyTorch's generator plays no part."""
        self._runtime.seed(operator.index(seed) % 2**64)

    def stats(self) -> dict[str, int]:
        """Counts of calls, graph replays, patches and builds, and the bytes held, over all the model's states."""
        return self._runtime.stats()


def load(
    path: Path,
    device: Any = None,
    *,
    weights: Path | None = None,
    graphs: bool = True,
    host_ops: Mapping[str, Callable[..., Any]] | None = None,
) -> Model:
    """Loads a package.

    Args:
        path: the file that `ingot.export` wrote.
        device: "cpu", "cuda", "cuda:1" or a `torch.device`. By default the first GPU that the package has a plan for,
            and else the CPU.
        weights: a safetensors file of weights, in place of those in or beside the package.
        graphs: False launches each kernel by itself, not in CUDA graphs.
        host_ops: functions for the ops that were named in `host_ops` at export. The rest come from `torch.ops`.
    """
    host = HostFunctions(host_ops or {})
    runtime = _core.Runtime(path, None if device is None else str(device), weights, bool(graphs), weakref.ref(host))
    host.device = runtime.device()
    called = runtime.host_functions()
    for name, function in (host_ops or {}).items():
        if not any(name in (full, full.partition(".")[0]) for full in called):
            raise InputError(f"host_ops names {name!r}, but the package calls {called or 'no host function'}")
        if not callable(function):
            raise InputError(f"host_ops: expected a function for {name!r}, got {type(function).__name__}")
    return Model(runtime, None, host)
