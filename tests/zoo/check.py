"""Exports one model with dynamic sizes, and compares the package with eager."""

from __future__ import annotations

import copy
import dataclasses
import pathlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import ingot

# A result may differ from eager's by this share of its largest element.
TOLERANCE = 1e-3
_MOST_PARAMETERS = 150_000_000
# A near tie falls as it did about half of the time.
_NUDGES = 8


@dataclasses.dataclass
class Case:
    """`inputs` makes the arguments for each of `sizes`, of which the first is the example's."""

    model: torch.nn.Module
    inputs: Callable[..., dict[str, Any]]
    shapes: dict[str, Any]
    sizes: Sequence[tuple[int, ...]]
    tolerance: float = TOLERANCE


def built(make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """The model, with noise in each parameter that starts as a constant, since a gate of 0 would hide its branch."""
    with torch.device("meta"):
        try:
            count = sum(parameter.numel() for parameter in make().parameters())
        except (NotImplementedError, RuntimeError):
            count = 0  # Its constructor reads values.
    if count > _MOST_PARAMETERS:
        raise MemoryError(f"it still has {count:,} parameters")
    model = make().float().eval()
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel() and parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.ndim < 2 else 0.02)
    return model


def spread(case: Case) -> Case:
    """Scales each convolution to results of unit variance. Otherwise the image fades, and a detector's scores tie."""

    def scale(module: Any, inputs: Any, result: torch.Tensor) -> torch.Tensor:
        hooks.pop(module).remove()
        bias = 0 if module.bias is None else module.bias[:, None, None]
        module.weight /= float((result - bias).std().nan_to_num()) or 1
        return module.forward(*inputs)

    convolutions = (module for module in case.model.modules() if isinstance(module, torch.nn.Conv2d))
    hooks = {module: module.register_forward_hook(scale) for module in convolutions}
    case.model(**case.inputs(*case.sizes[0]))
    for hook in hooks.values():
        hook.remove()
    return case


def _tensors(result: Any) -> list[torch.Tensor]:
    if isinstance(result, Mapping | list | tuple):
        items = result.values() if isinstance(result, Mapping) else result
        return [tensor for item in items for tensor in _tensors(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def difference(got: Any, expected: Any, tolerance: float = TOLERANCE) -> str:
    """How the results differ, or nothing if they agree."""
    ours, theirs = _tensors(got), _tensors(expected)
    if len(ours) != len(theirs):
        return f"{len(ours)} results, not {len(theirs)}"
    for index, (a, b) in enumerate(zip(ours, theirs)):
        largest = float(b.nan_to_num(0, 0, 0).abs().max()) if b.is_floating_point() and b.numel() else 0
        try:
            torch.testing.assert_close(a.cpu(), b.cpu(), rtol=0, atol=tolerance * largest)
        except AssertionError as error:
            return f"result {index}: {' '.join(str(error).split())}"
    return ""


def _eager(case: Case, device: str) -> list[tuple[dict[str, Any], Any]]:
    calls = []
    for sizes in case.sizes:
        given = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in case.inputs(*sizes).items()}
        calls.append((given, case.model.to(device)(**given)))
    found = _tensors([result for _, result in calls])
    if not any(tensor.count_nonzero() for tensor in found) or any(tensor.isnan().any() for tensor in found):
        raise ValueError("its results are empty, zero or NaN")
    if difference(case.model(**calls[0][0]), calls[0][1], case.tolerance):
        raise ValueError("its results differ from call to call")
    return calls


def _matches_float32(case: Case, given: dict[str, Any], got: Any) -> bool:
    """Eager rounds each bfloat16 between two ops, which in `1 - exp(x)` can cost it more than the tolerance."""
    wide = {k: v.float() if isinstance(v, torch.Tensor) and v.is_floating_point() else v for k, v in given.items()}
    try:
        exact = copy.deepcopy(case.model).float()(**wide)
    except (AssertionError, RuntimeError):
        return False
    return not difference([x.float() if x.is_floating_point() else x for x in _tensors(got)], exact, case.tolerance)


def _is_unstable(case: Case, given: dict[str, Any], expected: Any) -> bool:
    """Random weights can give scores so nearly equal that their last bits decide what is picked."""
    weights = [(weight, weight.clone()) for weight in case.model.parameters() if weight.is_floating_point()]
    for _ in range(_NUDGES):
        for weight, first in weights:
            weight.copy_(first * (1 + torch.randn_like(first) * max(torch.finfo(first.dtype).eps / 2, 1e-6)))
        if difference(case.model(**given), expected, case.tolerance):
            return True
    return False


@torch.no_grad()
def verdict(make: Callable[[], Case], device: str, began: Callable[[], None] = lambda: None) -> tuple[str, str]:
    """A status and its cause. `began` is called once the model has run in eager."""
    torch.manual_seed(0)
    try:
        case = make()
        calls = _eager(case, device)
    except Exception as error:
        return "skipped", f"{type(error).__name__}: {error}"
    began()
    target = "cpu" if device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())
    shapes = {name: case.shapes.get(name) for name in calls[0][0]}
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.ingot")
        try:
            # Validation would turn a wrong result into a refusal.
            ingot.export(case.model, calls[0][0], path, shapes, [target], tune=False, validate=False)
        except ingot.ExportError as error:
            return "refused", str(error)
        package = ingot.load(path, device)
        for sizes, (given, expected) in zip(case.sizes, calls):
            try:
                got = package(**given)
            except ingot.InputError as error:
                return "rejected", str(error)
            if (found := difference(got, expected, case.tolerance)) and not _matches_float32(case, given, got):
                if _is_unstable(case, given, expected):
                    return "skipped", "rounding alone changes eager's results"
                return "wrong", f"at sizes {sizes}, {found}"
    return "right", ""
