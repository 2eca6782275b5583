"""`ingot::triton_launch`: a bare Triton launch as one opaque op, which makes it again with its autotuner and hooks.

The op takes the launch's operands: its tensors, and the numbers that the graph computes. The rest is kept in a table.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.fx import Node
from triton.tools.tensor_descriptor import TensorDescriptor

from ingot._compiler.triton import anywhere
from ingot._compiler.triton.call import KernelCall, rebuild
from ingot._guards import watch

Group = Literal["reads", "writes", "integers", "flags", "reals"]


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for an element of one of the op's lists. Flags are among the integers, since a `bool[]` cannot vary."""

    group: Group
    index: int


_OPERANDS = (torch.Tensor, Node, Slot)


def map_operands(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Reaches into containers, and into descriptors and reinterpreted tensors, which hold their tensor as `base`."""
    if isinstance(value, _OPERANDS):
        return convert(value)
    if isinstance(value, tuple | list):
        items = [map_operands(item, convert) for item in value]
        return rebuild(value, items) if isinstance(value, tuple) else items
    if isinstance(value, dict):
        return {key: map_operands(item, convert) for key, item in value.items()}
    if isinstance(getattr(value, "base", None), _OPERANDS):
        value = copy.copy(value)
        value.base = convert(value.base)
        vars(value).pop("data", None)
    return value


def unwrapped(value: Any) -> Any:
    """The value inside a `tl.constexpr`, or any other value itself."""
    return getattr(value, "value", value)


@dataclasses.dataclass
class BareLaunch:
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Each grid, after the values of the tuned parameters that it is for. The caller's grid function may not last.
    grids: list[tuple[dict[str, Any], Any]]
    # The block shape of each keyword argument that is to become a descriptor of the whole tensor.
    blocks: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    # Whether the graph's own guards cover the Python that the launch runs: heuristics, hooks, the kernel's constants.
    guarded: bool = False
    # What it came to under the first config, for a repro script.
    first: KernelCall | None = None

    def __post_init__(self) -> None:
        # The graph may have put another launch before it than eager mode did.
        self.kwargs = {name: value for name, value in self.kwargs.items() if name != "launch_pdl"}

    def arguments(self, convert: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = map_operands((self.args, self.kwargs), convert)
        for name, block in self.blocks.items():
            kwargs[name] = TensorDescriptor.from_tensor(kwargs[name], list(block))
        return args, kwargs

    def run(self, convert: Callable[[Any], Any] = lambda operand: operand) -> None:
        def grid(values: dict[str, Any]) -> Any:
            for choice, extents in self.grids:
                chosen = [values.get(name, value) for name, value in choice.items()]
                if list(map(unwrapped, chosen)) == list(map(unwrapped, choice.values())):
                    return map_operands(extents, convert)
            raise LookupError(f"the autotuner of {self.kernel} chose a config that it did not have when it was traced")

        watch.note_kernel(self.kernel)
        args, kwargs = self.arguments(convert)
        anywhere.launch(self.kernel, grid, *args, **kwargs)


TABLE: dict[int, BareLaunch] = {}
_indices = itertools.count()


@torch.library.custom_op("ingot::triton_launch", mutates_args=("writes",), tags=(torch.Tag.needs_exact_strides,))
def _triton_launch(
    index: int, reads: list[torch.Tensor], writes: list[torch.Tensor], integers: list[int], reals: list[float]
) -> None:
    lists: dict[str, Any] = {"reads": reads, "writes": writes, "integers": integers, "reals": reals}
    TABLE[index].run(lambda s: bool(integers[s.index]) if s.group == "flags" else lists[s.group][s.index])


TRITON_LAUNCH = torch.ops.ingot.triton_launch.default


def register(launch: BareLaunch) -> int:
    """Enters a launch whose operands are slots, and gives the op's `index` for it."""
    TABLE[index := next(_indices)] = launch
    return index


def op_arguments(launch: BareLaunch, group_of: Callable[[Any], Group]) -> tuple[Any, ...]:
    """Enters the launch, and gives what to call the op with.

    `group_of` must put a view that is only read among the writes if its memory is written, or it would not see them.
    """
    lists: dict[str, list[Any]] = {"reads": [], "writes": [], "integers": [], "reals": []}
    slots: dict[int, Slot] = {}

    def slot(operand: Any) -> Slot:
        if id(operand) not in slots:
            group = group_of(operand)
            items = lists["integers" if group == "flags" else group]
            slots[id(operand)] = Slot(group, len(items))
            items.append(operand)
        return slots[id(operand)]

    args, kwargs = map_operands((launch.args, launch.kwargs), slot)
    grids = [(choice, map_operands(extents, slot)) for choice, extents in launch.grids]
    return register(dataclasses.replace(launch, args=args, kwargs=kwargs, grids=grids)), *lists.values()


def launch_at(node: Node) -> BareLaunch:
    """The launch that a node of the op makes. A functional form of the op takes each argument by name."""
    index: Any = node.kwargs["index"] if "index" in node.kwargs else node.args[0]
    return TABLE[index]
