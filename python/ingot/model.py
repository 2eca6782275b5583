"""Loading a package and calling it. Needs neither PyTorch nor Triton."""

import operator
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ingot import _core
from ingot._runtime.host import HostFunctions, HostOps
from ingot._runtime.updates import PACKED, as_stored
from ingot.errors import InputError

Path = str | os.PathLike[str]


class _Entry(_core.Entry):
    """A callable entry point. The call itself is C++."""

    def __init__(self, runtime: _core.Runtime, index: int, state: _core.State | None, host: HostFunctions) -> None:
        super().__init__(runtime, index, state)
        # The runtime refers to it weakly, as the garbage collector cannot see a cycle that passes through C++.
        self._host = host

    def call_into(self, out: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the entry, and writes its results into the caller's arrays, which the returned structure then holds.

        `out` is an array, or a sequence with one for each leaf of the result in order; None has one allocated as usual.
        Each must be contiguous, on the model's device, of the result's dtype and sizes, and apart from the arguments.
        """
        return self._call_into(list(out) if isinstance(out, list | tuple) else [out], *args, **kwargs)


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
        """Replaces some or all weights, from arrays by name, a safetensors file, or a list or an index of its shards.

        Each call, on any state, sees only old values or only new ones. A wrong name, shape or dtype changes nothing,
        and neither do two values for one tied weight, or a weight without the tensors that were computed from it.
        A buffer that calls write gets the value in this state, and in any state that is made or reset later.
        Among arrays, a weight that export quantised is quantised again, and a tensor subclass stands for its parts.
        """
        if isinstance(weights, Mapping):
            self._runtime.update_weights(as_stored(weights, self.data(PACKED)), self._state)
        else:
            paths = _paths(weights, "update_weights: expected a mapping, a path")
            self._runtime.update_weights_from_files(paths, self._state)

    def manual_seed(self, seed: int) -> None:
        """Restarts the model's random numbers, for all its states. From now on PyTorch's generator plays no part."""
        self._runtime.seed(operator.index(seed) % 2**64)

    def data(self, name: str) -> bytes:
        """The file that export's `data` gave the package under that name; empty if there is none."""
        return _core.data_of(self._runtime, name)

    def stats(self) -> dict[str, int]:
        """Counts of calls, graph replays, patches and builds, and the bytes held, over all the model's states."""
        return self._runtime.stats()


class Batcher(_core.Batcher):
    """Combines the requests that threads make to one entry at the same time.

    Call it like the entry, with arrays in host memory. It returns when that request is answered, with arrays in host
    memory. Requests share a call if the export declared `batching`, and otherwise run at the same time but apart.

    Args:
        max_batch: rows of a batch; by default as many as the entry was exported for.
        max_tokens: elements along a batch's padded and jagged axes, padding included; 65,536 by default.
        max_delay: the seconds that a batch may wait for company while another runs. Nothing waits while none runs.
        streams: calls in flight; 2 by default, or 4 for requests that run apart.
        sole_thread: as for `load`.
    """

    def __init__(
        self,
        model: Model,
        entry: str | None = None,
        *,
        max_batch: int | None = None,
        max_tokens: int | None = None,
        max_delay: float = 250e-6,
        streams: int | None = None,
        sole_thread: bool = False,
    ) -> None:
        if not 0 <= max_delay <= 3600:
            raise InputError(f"max_delay: expected seconds from 0 to 3600, got {max_delay!r}")
        names = list(model._entries)
        chosen = entry or ("forward" if "forward" in names else names[0])
        model.entry(chosen)
        limits = _bound("max_batch", max_batch), _bound("max_tokens", max_tokens), max(round(max_delay * 1e6), 1)
        super().__init__(model._runtime, names.index(chosen), *limits, _bound("streams", streams), bool(sole_thread))
        self._model = model


def _paths(given: Any, expected: str) -> list[Path]:
    paths = list(given) if isinstance(given, list | tuple) else [given]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(f"{expected} or a list of paths, got {type(given).__name__ if paths else 'an empty list'}")
    return paths


def _bound(name: str, value: Any) -> int:
    """The runtime takes 0 for its default."""
    if value is None:
        return 0
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise InputError(f"{name}: expected a positive integer or None, got {value!r}")
    return min(operator.index(value), 2**63 - 1)


def _device_name(device: Any) -> str | None:
    if device is None:
        return None
    # PyTorch for ROCm calls AMD's GPUs "cuda".
    rocm = getattr(sys.modules.get("torch.version"), "hip", None)
    return str(device).replace("cuda", "hip") if rocm else str(device)


def load(
    path: Path,
    device: Any = None,
    *,
    weights: Path | Sequence[Path] | None = None,
    graphs: bool = True,
    host_ops: HostOps | None = None,
    max_memory: int | None = None,
    max_contexts: int | None = None,
    max_graphs: int | None = None,
    groups: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    nccl: bool = True,
    sole_thread: bool | None = None,
    map_weights: bool = False,
) -> Model:
    """Loads a package.

    Args:
        path: the file that `ingot.export` wrote.
        device: "cpu", "cuda", "cuda:1", "hip:0" or a `torch.device`. By default the first GPU that the package has a
            plan for, and else the CPU.
        weights: a safetensors file, or a list or an index of its shards, in place of those in or beside the package.
        graphs: False launches each kernel by itself, not in CUDA graphs.
        host_ops: the ops that the package may call in `torch.ops`, named as at export; or a mapping from their names
            to functions or ops. A package that calls any other is refused.
        max_memory: bytes for the temporaries and graphs of all calls. Calls that do not fit together take turns.
        max_contexts: how many calls may be in flight on different streams or threads; 16 by default.
        max_graphs: how many graphs a context keeps for one stretch of steps; 64 by default.
        groups: for a package with collectives, process groups by the name of their communicator. By default each is
            the existing group with the right ranks.
        timeout: the seconds that a collective may wait for other ranks.
        nccl: False sends collectives through an NCCL process group too, where the runtime would call NCCL itself.
        sole_thread: True promises that no other thread synchronises the whole GPU during a call, which lets graphs
            hold cuBLASLt's and cuDNN's calls. By default that is assumed while Python has no other thread that could.
        map_weights: True has the CPU device read large weights in the system's cache of their file, and make no copy.
            That file must then be neither written nor truncated while the model lives.
    """
    host = HostFunctions()
    runtime = _core.Runtime(
        path,
        _device_name(device),
        None if weights is None else _paths(weights, "weights: expected a path"),
        bool(graphs),
        weakref.ref(host),
        _bound("max_memory", max_memory),
        _bound("max_contexts", max_contexts),
        _bound("max_graphs", max_graphs),
        bool(map_weights),
    )
    if sole_thread is not None:
        runtime.set_sole_thread(bool(sole_thread))
    host.serve(runtime.host_functions(), () if host_ops is None else host_ops, runtime.device())
    if _core.communicators(runtime):
        from ingot._runtime.connect import connect

        connect(runtime, groups, timeout, nccl)
    elif groups:
        raise InputError(f"groups names {list(groups)}, but the package has no collectives")
    return Model(runtime, None, host)
