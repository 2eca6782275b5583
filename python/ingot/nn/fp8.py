"""FP8 with delayed scaling: the recipe, the region that turns it on, and the state of each product."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ingot.nn.arguments import one_of, refuse
from ingot.nn.kernels.scaling import update_scales

_DEFAULT_HISTORY = 1024
# As in Transformer Engine: input, weight and output; then the output's gradient and the input's.
FORWARD_SLOTS, BACKWARD_SLOTS = 3, 2
INPUT, WEIGHT, GRADIENT = 0, 1, 0


class Format(enum.Enum):
    """HYBRID casts gradients to e5m2, and all else to e4m3. No GPU multiplies two e5m2 matrices."""

    E4M3 = "E4M3"
    E5M2 = "E5M2"
    HYBRID = "HYBRID"


@dataclasses.dataclass(frozen=True)
class DelayedScaling:
    """Scales each tensor by the largest magnitudes that it had in earlier steps.

    `amax_compute_algo` may be a function of the history, [length, tensors]. `scaling_factor_compute_algo` takes the
    amax, the old scale, the format's largest number and this recipe.
    """

    margin: float = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = _DEFAULT_HISTORY
    amax_compute_algo: str | Callable[[Tensor], Tensor] = "max"
    scaling_factor_compute_algo: Callable[[Tensor, Tensor, float, DelayedScaling], Tensor] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def __post_init__(self) -> None:
        attention = {"fp8_dpa": self.fp8_dpa, "fp8_mha": self.fp8_mha}
        refuse("DelayedScaling", attention, {"fp8_dpa": False, "fp8_mha": False})
        one_of("DelayedScaling", "fp8_format", self.fp8_format, (Format.HYBRID, Format.E4M3))
        if not callable(self.amax_compute_algo):
            one_of("DelayedScaling", "amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        if self.amax_history_len < 1:
            raise ValueError(f"DelayedScaling: expected a positive amax_history_len, got {self.amax_history_len}")


class Region:
    """An enabled `fp8_autocast`. `group` is None where no other rank's amax counts."""

    def __init__(self, recipe: DelayedScaling, group: Any) -> None:
        self.recipe = recipe
        self.group = group
        self.gradient_dtype = torch.float8_e5m2 if recipe.fp8_format is Format.HYBRID else torch.float8_e4m3fn


def _fresh(slots: int, capacity: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        state = torch.zeros(slots, 1 + capacity, dtype=torch.float32, device=device)
        state[:, 0] = 1
    # CUDA graphs may write only to tensors that are known to stay where they are.
    torch._dynamo.mark_static_address(state, guard=False)
    return state


class Scaling:
    """One product's scales and histories. They exist from the start, since a compiled graph can only write to them.

    They are not buffers, which a cast of the model would round and a distributed wrapper would broadcast.
    """

    def __init__(self, device: torch.device) -> None:
        self.forward = _fresh(FORWARD_SLOTS, _DEFAULT_HISTORY, device)
        self.backward = _fresh(BACKWARD_SLOTS, _DEFAULT_HISTORY, device)
        self.length = _DEFAULT_HISTORY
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


class _Current:
    """Shared by all threads, since backward passes run on threads of their own."""

    def __init__(self) -> None:
        self.region: Region | None = None
        self.inside = False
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
    return [module for module in _modules.values() if "_scalings" in module.__dict__]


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
    found = (scaling for module in _enrolled() for scaling in module._scalings if scaling.region is not None)
    return list(dict.fromkeys(found))


def _finish(used: list[Scaling], learn: bool) -> None:
    while used:
        region = used[0].region
        batch = [scaling for scaling in used if scaling.region is region]
        used = [scaling for scaling in used if scaling.region is not region]
        for scaling in batch:
            scaling.region = None
        if learn and region is not None:
            update([scaling.forward for scaling in batch], region, torch.float8_e4m3fn)


@contextlib.contextmanager
def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: DelayedScaling | None = None, fp8_group: Any = None
) -> Iterator[None]:
    """Inside, the layers' matrix products run in FP8. Their backward passes do too, wherever those are called.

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
    if outermost and torch.compiler.is_dynamo_compiling():
        current.traced = []
    try:
        yield
        completed = True
    finally:
        current.region = outer
        if outermost:
            used = _marked() if current.traced is None else current.traced
            current.inside, current.traced = False, None
            _finish(used, completed and torch.is_grad_enabled())
