"""Adapter over Triton's private launch path: routes `kernel[grid](...)` to a launcher of ours."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from ingot._base import locks
from ingot._compiler.triton import compiled, targets
from ingot._compiler.triton.binding import bind
from ingot._compiler.triton.call import KernelCall, Pointer, Request, Scalar, specialize
from ingot._compiler.triton.targets import Target
from ingot._torch import patches
from ingot._torch.dispatch import DisableTorchFunction
from ingot._torch.fake import FakeTensor
from ingot.errors import ExportError


class Launcher(abc.ABC):
    def accepts(self, arguments: list[Any]) -> bool:
        """False leaves the launch to Triton."""
        return True

    def take(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """True if the launcher has dealt with the whole of `kernel.run(*args, **kwargs)` itself."""
        return False

    def enclose(self, run: Callable[[], None]) -> None:
        """Runs one whole `kernel[grid](...)`: its heuristics, its autotuner and its hooks."""
        run()

    def records_for(self) -> Target | None:
        """The target, if launches are being recorded for a plan. Asking ties the trace to that target."""
        return None

    def see_grid(self, grid: Any) -> None:  # noqa: B027
        """Is shown each launch's grid as the user gave it."""

    def at_run_time(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> frozenset[str]:
        """The constexprs of a launch that are to be passed as arguments."""
        return frozenset()

    def compiles(self, call: KernelCall) -> Callable[[], tuple[Request, Target]]:
        """Gives what to compile, and for which target, should the caller look at what its launch returns."""
        return functools.partial(_as_triton_would, call)

    @abc.abstractmethod
    def choose(
        self, tuner: Autotuner, key: tuple[Any, ...], configs: list[Any], calls: Callable[[Any], list[KernelCall]]
    ) -> Any:
        """Picks one of an autotuner's configs. `calls(config)` gives what that config would launch."""

    @abc.abstractmethod
    def launch(self, call: KernelCall) -> None: ...


def _as_triton_would(call: KernelCall) -> tuple[Request, Target]:
    def aligned(leaf: Scalar | Pointer) -> bool:
        if isinstance(leaf, Scalar):
            return bool(leaf.value % 16 == 0)
        fake = isinstance(leaf.base, FakeTensor)
        return bool((leaf.base.storage_offset() * leaf.base.itemsize if fake else leaf.base.data_ptr()) % 16 == 0)

    # Validation tells the model that CPU tensors are on a GPU.
    with DisableTorchFunction():
        devices = [str(pointer.base.device) for pointer in call.pointers() if hasattr(pointer.base, "device")]
        device = next(iter([*devices, *targets.attached()]), "cpu")
        return specialize(call, aligned), targets.attached().get(device, targets.CPU)


class _Route(threading.local):
    launcher: Launcher | None = None
    inside = False
    collected: list[KernelCall] | None = None
    observer: Callable[[KernelCall], None] | None = None
    # While launches are only rehearsed: what to undo afterwards, and the autotuners that have been met.
    rehearsal: tuple[contextlib.ExitStack, set[Autotuner]] | None = None


_route = _Route()
_lock = locks.Lock()
_shared: list[Launcher] = []


@contextlib.contextmanager
def _routing(**fields: Any) -> Iterator[None]:
    previous = {name: getattr(_route, name) for name in fields}
    vars(_route).update(fields)
    try:
        yield
    finally:
        vars(_route).update(previous)


def _run_kernel(launcher: Launcher, kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if warmup:
        return compiled.Compiled(launcher.compiles(bind(kernel, (1,), args, kwargs)))
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    launcher.see_grid(grid)
    call = bind(kernel, grid, args, kwargs, launcher.at_run_time(kernel, args, kwargs))
    if _route.observer is not None:
        _route.observer(call)
    if _route.collected is None:
        launcher.launch(call)
    else:
        _route.collected.append(call)
    return compiled.Compiled(launcher.compiles(call))


def has_hooks(tuner: Autotuner) -> bool:
    """Whether trying one of its configs may do more than make a call."""
    kernel = tuner
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return bool(kernel.pre_run_hooks) or any(config.pre_hook is not None for config in tuner.configs)


@contextlib.contextmanager
def _choosing_apart(tuner: Autotuner) -> Iterator[None]:
    """Inside, this thread has a `best_config` of its own. It stays only if no real launch has set one."""
    with patches.own_best_config(tuner):
        yield
        chosen = tuner.best_config
    vars(tuner).setdefault("best_config", chosen)


def _run_autotuner(launcher: Launcher, tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
    positional = dict(zip(tuner.arg_names, args, strict=False))
    named = positional | kwargs

    def run(config: Any) -> Any:
        if config.pre_hook is not None:
            config.pre_hook(named | config.all_kwargs())
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    def calls(config: Any) -> list[KernelCall]:
        # Some hooks only set a descriptor's block shape, which the call needs; others write tensors.
        found: list[KernelCall] = []
        with _routing(collected=found):
            run(config)
        return found

    config = tuner.configs[0]
    if len(tuner.configs) > 1:
        # Triton keeps a launch's arguments in the autotuner, which another thread may be launching.
        (pruner := copy.copy(tuner)).nargs = positional
        configs = list(pruner.prune_configs(kwargs))
        dtypes = [str(value.dtype) for name, value in named.items() if isinstance(value, torch.Tensor)]
        config = launcher.choose(
            tuner, (*[named[name] for name in tuner.keys if name in named], *dtypes), configs, calls
        )
    if _route.rehearsal is not None and tuner not in _route.rehearsal[1]:
        _route.rehearsal[0].enter_context(_choosing_apart(tuner))
        _route.rehearsal[1].add(tuner)
    tuner.best_config = config
    return run(config)


def _of_taken(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Request, Target]:
    if not isinstance(kernel, JITFunction):
        raise ExportError(
            "the model looks at what the launch of an autotuner or of heuristics returns, but in a training step "
            "the kernel is chosen only when it runs; ask warmup() of the plain kernel"
        )
    return _as_triton_would(bind(kernel, (1,), args, {k: v for k, v in kwargs.items() if k not in ("grid", "warmup")}))


def _routed(original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        launcher = _route.launcher
        if launcher is None or not launcher.accepts([*args, *kwargs.values()]):
            return original(kernel, *args, **kwargs)
        if _route.inside:
            return ours(launcher, kernel, *args, **kwargs)
        with _routing(inside=True):
            if launcher.take(kernel, args, kwargs):
                return compiled.Compiled(functools.partial(_of_taken, kernel, args, kwargs))
            # A tracer runs the launch again at other sizes.
            results: list[Any] = []
            launcher.enclose(lambda: results.append(ours(launcher, kernel, *args, **kwargs)))
            return results[0]

    return run


@contextlib.contextmanager
def _sent_to(launcher: Launcher, rehearsal: Any = None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _route.launcher is None:
            heuristics = Heuristics.run
            for owner, ours in (
                (JITFunction, _run_kernel),
                (Autotuner, _run_autotuner),
                (Heuristics, lambda _, *args, **kwargs: heuristics(*args, **kwargs)),
            ):
                stack.enter_context(patches.launches(owner, _routed(owner.run, ours)))
        stack.enter_context(_routing(launcher=launcher, rehearsal=rehearsal))
        yield


def _subscript_in_any_thread(kernel: Any, grid: Any) -> Callable[..., Any]:
    def launch(*args: Any, **kwargs: Any) -> Any:
        shared = _shared[-1:] if _route.launcher is None else []
        wanted = shared and shared[0].accepts([*args, *kwargs.values()])
        with _sent_to(shared[0]) if wanted else contextlib.nullcontext():
            return kernel.run(*args, grid=grid, warmup=False, **kwargs)

    return patches.plain_subscript(kernel, grid) if _route.launcher is not None else launch


@contextlib.contextmanager
def intercept(launcher: Launcher, *, all_threads: bool = False) -> Iterator[None]:
    """Sends this thread's launches to `launcher`. Other threads see no change.

    With `all_threads`, it also gets what it accepts of the launches of threads that have no launcher.
    """
    if not all_threads:
        rerouted = patches.compiled_launches(compiled.REROUTED)
        with contextlib.ExitStack() as stack, _sent_to(launcher, (stack, set())), rerouted:
            yield
        return
    with _lock:
        _shared.append(launcher)
        patches.set_subscript(_subscript_in_any_thread)
    try:
        with _sent_to(launcher):
            yield
    finally:
        with _lock:
            _shared.remove(launcher)
            if not _shared:
                patches.set_subscript(patches.plain_subscript)


@contextlib.contextmanager
def observed(see: Callable[[KernelCall], None]) -> Iterator[None]:
    """Shows `see` each of this thread's launches before it is made, by a launcher or by Triton, and perhaps twice."""
    original = JITFunction.run

    def run(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup:
            see(bind(kernel, (1,), args, kwargs))
        return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with patches.launches(JITFunction, run), _routing(observer=see):
        yield


def taken_over_by(usual: Launcher) -> Launcher | None:
    """The launcher that gets this thread's launches, unless that is `usual`."""
    return None if _route.launcher is usual else _route.launcher


def is_taken_over(usual: Launcher) -> bool:
    return taken_over_by(usual) is not None


def has_launcher() -> bool:
    return _route.launcher is not None


def run_on(launcher: Launcher, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """One launch. A kernel with no autotuner or heuristics needs no patch of Triton."""
    if type(kernel) is JITFunction:
        _run_kernel(launcher, kernel, *args, grid=grid, warmup=False, **kwargs)
    else:
        with _sent_to(launcher):
            kernel[grid](*args, **kwargs)
