"""FP8 with delayed scaling: the region that turns it on, and the state of each matmul."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from ingot._torch import patches
from ingot._torch.graphs import mark_static_address
from ingot.nn.arguments import refuse
from ingot.nn.kernels.scaling import update_scales
from ingot.nn.recipe import DEFAULT_HISTORY, DelayedScaling, Format

# As in Transformer Engine: input, weight and output; then the output's gradient and the input's.
FORWARD_SLOTS, BACKWARD_SLOTS = 3, 2
INPUT, WEIGHT, GRADIENT = 0, 1, 0


class Region:
    """An enabled `fp8_autocast`. `group` is None where no other rank's amax counts."""

    def __init__(self, recipe: DelayedScaling, group: Any) -> None:
        self.recipe = recipe
        self.group = group
        self.thread = current.thread
        self.gradient_dtype = torch.float8_e5m2 if recipe.fp8_format is Format.HYBRID else torch.float8_e4m3fn


def _fresh(slots: int, capacity: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        state = torch.zeros(slots, 1 + capacity, dtype=torch.float32, device=device)
        state[:, 0] = 1
    # CUDA graphs may write only to tensors that are known to stay where they are.
    mark_static_address(state, guard=False)
    return state


class Scaling:
    """One matmul's scales and histories. They exist from the start, since a compiled graph can only write to them.

    They are not buffers, which a cast of the model would round and a distributed wrapper would broadcast.
    """

    def __init__(self, device: torch.device) -> None:
        self.forward = _fresh(FORWARD_SLOTS, DEFAULT_HISTORY, device)
        self.backward = _fresh(BACKWARD_SLOTS, DEFAULT_HISTORY, device)
        self.length = DEFAULT_HISTORY
        # Set from a forward pass until the outermost region ends.
        self.region: Region | None = None

    def fit(self, device: torch.device, length: int = 0) -> None:
        """Moves the state to `device`, and makes room for a history of `length`."""
        if self.forward.device == device and self.forward.shape[1] > length:
            return
        old = self.forward, self.backward
        self.forward, self.backward = (_fresh(len(state), max(length, state.shape[1] - 1), device) for state in old)
        for new, state in zip((self.forward, self.backward), old):
            if not state.is_meta:
                new[:, : state.shape[1]] = state


class Scales(NamedTuple):
    scale: Tensor
    amax_history: Tensor


class _Current(threading.local):
    def __init__(self) -> None:
        self.thread = object()
        self.region: Region | None = None
        self.inside = False
        # Whether a checkpoint is repeating what it first ran in a region that has ended.
        self.recomputing = False
        # The states in use, where Dynamo traces the outermost region too. Otherwise a graph would depend on what ran
        # before it, so each state is only marked, and the end of the region looks for the marks.
        self.traced: list[Scaling] | None = None


current = _Current()
# In the order of their creation, which is the same on every rank.
_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serial = itertools.count()


def enrol(module: torch.nn.Module) -> None:
    _modules[next(_serial)] = module


def _enrolled() -> list[Any]:
    # Another thread may be making a layer, so this walks a copy.
    modules = (reference() for reference in _modules.valuerefs())
    return [module for module in modules if module is not None and "_scalings" in module.__dict__]


@torch.compiler.assume_constant_result
def fit_all(length: int) -> bool:
    """Runs while Dynamo traces. Layers share compiled code, so the states of all must fit it, not just this one's."""
    for module in _enrolled():
        module._fit_scalings(length, idle=True)
    return True


def use(scaling: Scaling, region: Region) -> None:
    if current.traced is not None and not any(scaling is other for other in current.traced):
        current.traced.append(scaling)
    scaling.region, scaling.length = region, region.recipe.amax_history_len


def update(states: list[Tensor], region: Region, dtype: torch.dtype) -> None:
    """Turns the amax that the states have recorded into new scales."""
    recipe, limit = region.recipe, torch.finfo(dtype).max
    if region.group is not None:
        newest = torch.stack([state[:, 1] for state in states])
        dist.all_reduce(newest, dist.ReduceOp.MAX, region.group)
        for index, state in enumerate(states):
            state[:, 1] = newest[index]
    choose, rescale = recipe.amax_compute_algo, recipe.scaling_factor_compute_algo
    for state in states:
        amax = scale = None
        if callable(choose) or rescale is not None:
            history = state[:, 1 : 1 + recipe.amax_history_len].t()
            amax = choose(history) if callable(choose) else history.amax(0) if choose == "max" else history[0]
            amax = amax.reshape(state.shape[0]).float().clone(memory_format=torch.contiguous_format)
            scale = None if rescale is None else rescale(amax, state[:, 0].clone(), limit, recipe)
        most_recent = amax is None and choose == "most_recent"
        update_scales(state, amax, recipe.amax_history_len, limit, float(recipe.margin), most_recent)
        if scale is not None:
            state[:, 0] = scale


@torch.compiler.disable
def _marked() -> list[Scaling]:
    scalings = dict.fromkeys(scaling for module in _enrolled() for scaling in module._scalings)
    return [scaling for scaling in scalings if (region := scaling.region) and region.thread is current.thread]


def _finish(used: list[Scaling], learn: bool) -> None:
    while used:
        region = used[0].region
        batch = [scaling for scaling in used if scaling.region is region]
        used = [scaling for scaling in used if scaling.region is not region]
        for scaling in batch:
            scaling.region = None
        if learn and region is not None:
            update([scaling.forward for scaling in batch], region, torch.float8_e4m3fn)


def check_not_recomputing() -> None:
    """For a layer that is about to run without FP8."""
    if current.recomputing and not current.inside:
        raise RuntimeError(
            "fp8_autocast: a checkpoint would recompute a layer without FP8 that first ran with it. Call backward "
            "inside the region"
        )


def _recompute(function: Callable[..., Any], region: Region | None, *args: Any) -> Any:
    outer = current.region, current.recomputing
    if current.inside:
        current.region = region
    else:
        current.recomputing = region is not None
    try:
        return function(*args)
    finally:
        current.region, current.recomputing = outer


def _checkpoint(context: Any, *args: Any, forward: Callable[..., Any] = CheckpointFunction.forward) -> Any:
    """Unlike the other kind, a reentrant checkpoint does not notice when its second run differs from its first."""
    result = forward(context, *args)
    context.run_function = functools.partial(_recompute, context.run_function, current.region)
    return result


@torch.compiler.disable
def _watch_checkpoints() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    # Autograd would recompute on a GPU's own thread, which is in no region.
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
    stack.enter_context(patches.reentrant_checkpoints(_checkpoint))
    return stack


@contextlib.contextmanager
def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: DelayedScaling | None = None, fp8_group: Any = None
) -> Iterator[None]:
    """Inside, and in this thread, the layers' matmuls run in FP8. So do their backward passes, anywhere.

    The forward scales are updated on leaving the outermost region with gradients enabled. Ranks of `fp8_group`, by
    default all, share their amax, and so must run the same layers.
    """
    refuse("fp8_autocast", {"calibrating": calibrating}, {"calibrating": False})
    recipe = DelayedScaling() if fp8_recipe is None else fp8_recipe
    if not isinstance(recipe, DelayedScaling):
        raise TypeError(f"fp8_autocast: expected fp8_recipe to be a DelayedScaling, got {type(recipe).__name__}")
    group = None
    if recipe.reduce_amax and dist.is_available() and dist.is_initialized() and dist.get_world_size(fp8_group) > 1:
        group = dist.group.WORLD if fp8_group is None else fp8_group
    outer, outermost, completed = current.region, not current.inside, False
    current.region, current.inside = Region(recipe, group) if enabled else None, True
    watching = None
    if outermost and torch.compiler.is_dynamo_compiling():
        current.traced = []
    elif outermost:
        watching = _watch_checkpoints()
    try:
        yield
        completed = True
    finally:
        current.region = outer
        if watching is not None:
            watching.close()
        if outermost:
            used = _marked() if current.traced is None else current.traced
            current.inside, current.traced = False, None
            _finish(used, completed and torch.is_grad_enabled())
