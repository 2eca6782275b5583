"""Adapter over Triton's private launch path: routes `kernel[grid](...)` to a launcher of ours."""

from __future__ import annotations

import abc
import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from triton._utils import canonicalize_dtype
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITCallable, JITFunction, KernelInterface, TensorWrapper

from ingot._patches import in_this_thread
from ingot.launch.call import Constant, Descriptor, KernelCall, Pointer, Scalar, rebuild
from ingot.launch.targets import Target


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

    @abc.abstractmethod
    def choose(
        self, tuner: Autotuner, key: tuple[Any, ...], configs: list[Any], calls: Callable[[Any], list[KernelCall]]
    ) -> Any:
        """Picks one of an autotuner's configs. `calls(config)` gives what that config would launch."""

    @abc.abstractmethod
    def launch(self, call: KernelCall) -> None: ...


class _Route(threading.local):
    launcher: Launcher | None = None
    inside = False
    collected: list[KernelCall] | None = None
    observer: Callable[[KernelCall], None] | None = None
    # While launches are only rehearsed: what to undo afterwards, and the autotuners that have been met.
    rehearsal: tuple[contextlib.ExitStack, set[Autotuner]] | None = None


_route = _Route()
_lock = threading.Lock()
_shared: list[Launcher] = []
_subscript = KernelInterface.__getitem__


@contextlib.contextmanager
def _routing(**fields: Any) -> Iterator[None]:
    previous = {name: getattr(_route, name) for name in fields}
    vars(_route).update(fields)
    try:
        yield
    finally:
        vars(_route).update(previous)


def _fixed(value: Any) -> Any:
    """A compile-time value. Reading a symbolic one makes the tracer record what was assumed."""
    if isinstance(value, tuple):
        return rebuild(value, [_fixed(item) for item in value])
    if isinstance(value, tl.constexpr):
        return _fixed(value.value)
    plain: Any = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}.get(type(value))
    return plain(value) if plain else value


def _leaf(value: Any, param: Any) -> Any:
    specialize = not param.do_not_specialize
    align = specialize and not param.do_not_specialize_on_alignment
    declared = param.annotation_type
    if value is None or isinstance(value, tl.constexpr | JITCallable | str | tl.dtype):
        return Constant(_fixed(value))
    if isinstance(value, tuple):
        return rebuild(value, [_leaf(item, param) for item in value])
    if isinstance(value, torch.Tensor | TensorWrapper):
        inferred = ("*k" if param.is_const else "*") + canonicalize_dtype(value.dtype)
        return Pointer(value.base if isinstance(value, TensorWrapper) else value, declared or inferred, 0, align)
    if isinstance(value, bool | torch.SymBool):
        return Scalar(value, declared or "u1", False, False)
    if isinstance(value, float | torch.SymFloat) or declared.startswith(("fp", "bf")):
        return Scalar(value, declared or "fp32", False, False)
    if isinstance(value, int | torch.SymInt) and not declared.startswith("*"):
        return Scalar(value, declared, specialize, align)
    if hasattr(value, "block_shape"):
        if getattr(value, "mode", "tiled") != "tiled":
            raise TypeError(f"kernel parameter {param.name!r} takes a tiled descriptor, not one of mode {value.mode}")
        layout = f",{value.layout!r}" if hasattr(value, "layout") else ""
        block = list(_fixed(tuple(value.block_shape)))
        kind = f"tensordesc<{canonicalize_dtype(value.base.dtype)}{block}{layout}>"
        flags = value.padding == "nan", getattr(value, "round_f32_to_tf32", False)
        return Descriptor(_leaf(value.base, param), kind, tuple(value.shape), tuple(value.strides), *flags)
    raise TypeError(
        f"kernel parameter {param.name!r} takes a tensor, number, tuple or None, not {type(value).__name__}"
    )


def bind(kernel: JITFunction, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelCall:
    options = {name: _fixed(value) for name, value in kwargs.items() if name not in kernel.arg_names}
    if options.get("debug", kernel.debug) or triton.knobs.runtime.debug:
        options["debug"] = True
    if kernel.module.startswith("ingot.kernels."):
        options |= {"debug": True, "sanitize_overflow": False}
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in kernel.arg_names})
    bound.apply_defaults()
    values = {
        p.name: _fixed(bound.arguments[p.name]) if p.is_constexpr else bound.arguments[p.name] for p in kernel.params
    }
    # A kernel may name an option, such as num_warps, as a parameter too.
    options |= {
        name: values[name] for name in ("num_warps", "num_stages", "num_ctas") if name in values and name in kwargs
    }
    leaves = tuple(Constant(values[p.name]) if p.is_constexpr else _leaf(values[p.name], p) for p in kernel.params)
    extents = [
        extent.value if isinstance(extent, tl.constexpr) else extent
        for extent in (grid(values) if callable(grid) else grid)
    ]
    extents = [extent.item() if isinstance(extent, torch.Tensor) else extent for extent in extents]
    return KernelCall(kernel, leaves, {k: v for k, v in options.items() if v is not None}, (*extents, 1, 1)[:3])


def _run_kernel(launcher: Launcher, kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    launcher.see_grid(grid)
    call = bind(kernel, grid, args, kwargs)
    if _route.observer is not None:
        _route.observer(call)
    if _route.collected is None:
        launcher.launch(call)
    else:
        _route.collected.append(call)


def has_hooks(tuner: Autotuner) -> bool:
    """Whether trying one of its configs may do more than make a call."""
    kernel = tuner
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return bool(kernel.pre_run_hooks) or any(config.pre_hook is not None for config in tuner.configs)


@contextlib.contextmanager
def _choosing_apart(tuner: Autotuner) -> Iterator[None]:
    """Inside, this thread has a `best_config` of its own. It stays only if no real launch has set one."""
    with in_this_thread(tuner, best_config=None):
        yield
        chosen = tuner.best_config
    vars(tuner).setdefault("best_config", chosen)


def _run_autotuner(launcher: Launcher, tuner: Autotuner, *args: Any, **kwargs: Any) -> None:
    positional = dict(zip(tuner.arg_names, args, strict=False))
    named = positional | kwargs

    def run(config: Any) -> None:
        if config.pre_hook is not None:
            config.pre_hook(named | config.all_kwargs())
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())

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
    run(config)


def _routed(original: Callable[..., Any], ours: Callable[..., None]) -> Callable[..., Any]:
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        launcher = _route.launcher
        if launcher is None or not launcher.accepts([*args, *kwargs.values()]):
            return original(kernel, *args, **kwargs)
        if _route.inside:
            return ours(launcher, kernel, *args, **kwargs)
        with _routing(inside=True):
            if launcher.take(kernel, args, kwargs):
                return None
            return launcher.enclose(lambda: ours(launcher, kernel, *args, **kwargs))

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
                stack.enter_context(in_this_thread(owner, run=_routed(owner.run, ours)))
        stack.enter_context(_routing(launcher=launcher, rehearsal=rehearsal))
        yield


def _subscript_in_any_thread(kernel: Any, grid: Any) -> Callable[..., Any]:
    def launch(*args: Any, **kwargs: Any) -> Any:
        shared = _shared[-1:] if _route.launcher is None else []
        wanted = shared and shared[0].accepts([*args, *kwargs.values()])
        with _sent_to(shared[0]) if wanted else contextlib.nullcontext():
            return kernel.run(*args, grid=grid, warmup=False, **kwargs)

    return _subscript(kernel, grid) if _route.launcher is not None else launch


@contextlib.contextmanager
def intercept(launcher: Launcher, *, all_threads: bool = False) -> Iterator[None]:
    """Sends this thread's launches to `launcher`. Other threads see no change.

    With `all_threads`, it also gets what it accepts of the launches of threads that have no launcher.
    """
    if not all_threads:
        with contextlib.ExitStack() as stack, _sent_to(launcher, (stack, set())):
            yield
        return
    with _lock:
        _shared.append(launcher)
        KernelInterface.__getitem__ = _subscript_in_any_thread
    try:
        with _sent_to(launcher):
            yield
    finally:
        with _lock:
            _shared.remove(launcher)
            if not _shared:
                KernelInterface.__getitem__ = _subscript


@contextlib.contextmanager
def observed(see: Callable[[KernelCall], None]) -> Iterator[None]:
    """Shows `see` each of this thread's launches before it is made, by a launcher or by Triton, and perhaps twice."""
    original = JITFunction.run

    def run(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup:
            see(bind(kernel, (1,), args, kwargs))
        return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with in_this_thread(JITFunction, run=run), _routing(observer=see):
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
