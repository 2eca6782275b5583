"""Finds the tensors that were computed from a weight before export, and that an update of the weight would leave stale.

No record of that computation is left, so it is inferred: from memory, autograd, the values and the module's code.
"""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ingot._compiler.capture.holders import is_own
from ingot._compiler.capture.reach import Reach, leaves
from ingot._compiler.capture.weights import Weight, Weights, identity, overlap

# So many values in a row, most of them different, do not recur by chance.
_RUN = 8


def _ancestors(tensor: torch.Tensor) -> set[Any]:
    nodes, seen = [tensor.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return {identity(node.variable) for node in seen if hasattr(node, "variable")}


def _runs(weight: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its first values along its last axis and along its first, which a transposed copy keeps together."""
    for axis in {0, weight.ndim - 1} if weight.ndim and weight.numel() else ():
        run = weight.movedim(axis, -1)[(0,) * (weight.ndim - 1)][:_RUN].cpu()
        if len(set(run.tolist())) > max(len(run) // 2, 2):
            yield run


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def _strings(steps: list[dis.Instruction]) -> Iterator[str]:
    """Those that could name something to assign, which one that `hasattr` or `getattr` takes does not."""
    loads = [step for step in steps if step.opname.startswith("LOAD_")]
    for index, step in enumerate(loads):
        asks = index >= 2 and loads[index - 2].argval in ("hasattr", "getattr")
        if step.opname == "LOAD_CONST" and isinstance(step.argval, str) and not asks:
            yield step.argval


@functools.cache
def _named_beside(kind: type, attribute: str) -> set[str]:
    """The names in each method, other than the constructor, that assigns the attribute or one of its items."""
    found: set[str] = set()
    members = (item for base in kind.__mro__ if is_own(base) for item in vars(base).items() if item[0] != "__init__")
    for _, member in members:
        function = getattr(member, "func", getattr(member, "__wrapped__", member))
        if isinstance(function, types.FunctionType):
            code = function.__code__
            listed = list(dis.Bytecode(code))
            steps = {(step.opname, step.argval if step.opname == "STORE_ATTR" else None) for step in listed}
            by_item = ("STORE_SUBSCR", None) in steps and attribute in code.co_names
            by_name = code.co_name == attribute or attribute in _strings(listed)
            found |= set(code.co_names) if ("STORE_ATTR", attribute) in steps or by_item or by_name else set()
    return found


def _owner(modules: dict[str, torch.nn.Module], path: str) -> tuple[str, torch.nn.Module | None]:
    """The innermost module on the path, and the prefix of its names."""
    prefix = max((prefix for prefix in modules if path.startswith(prefix)), key=len, default=None)
    return prefix or "", None if prefix is None else modules[prefix]


def mark(weights: Weights, reach: Reach, used: Collection[Weight]) -> None:
    """Fills each named weight's `copies`."""
    constants = [w for w in used if not (w.named or w.state or weights.is_literal(w))]
    named = [w for w in weights if w.named and w.tensor.is_floating_point() and w.tensor.layout == torch.strided]
    if not constants or not named:
        return
    modules = {
        f"{name}." if name else "": module
        for prefix, root in weights.modules.items()
        for name, module in root.named_modules(prefix=prefix.rstrip("."))
    }
    tensors = (value for _, value in leaves(reach.snapshot()) if type(value) is torch.Tensor and value.grad_fn)
    ancestors = {identity(tensor): _ancestors(tensor) for tensor in tensors}
    for copy in (weight for weight in constants if weight.tensor.dtype != torch.bool):
        prefix, module = _owner(modules, copy.name)
        kind: Any = type(module)
        beside = _named_beside(kind, copy.name.removeprefix(prefix).partition(".")[0]) if module else set()
        values = functools.cache(functools.partial(_bytes, copy.tensor))
        for weight in named:
            near = next((n.removeprefix(prefix) for n in (weight.name, *weight.aliases) if n.startswith(prefix)), None)
            runs: Any = _runs(weight.tensor) if near and copy.tensor.is_floating_point() else ()
            if (
                overlap(copy.tensor, weight.tensor)
                or identity(weight.tensor) in ancestors.get(identity(copy.tensor), ())
                # The model does without the weight, and has something else in its place.
                or (near and weight not in used and copy not in weights.registered)
                or (near and near.partition(".")[0] in beside)
                or any(_bytes(run.to(copy.tensor.dtype)) in values() for run in runs)
            ):
                weight.copies = list(dict.fromkeys([*weight.copies, copy.name]))
