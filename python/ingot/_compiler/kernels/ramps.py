"""`linspace` for a count that varies, which PyTorch's op would fix: it takes a plain int."""

from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.sizes import Size, require

_library = torch.library.Library("ingot", "FRAGMENT")
_library.define("linspace(Scalar start, Scalar end, SymInt steps, *, ScalarType dtype, Device device) -> Tensor")
_library.impl("linspace", torch.linspace, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ingot::linspace", lambda start, end, steps, **options: torch.empty(steps, **options), lib=_library
)


def linspace(start: Any, end: Any, steps: Size, **options: Any) -> Tensor:
    plain = all(type(number) in (int, float, torch.SymInt, torch.SymFloat) for number in (start, end))
    if type(steps) is not torch.SymInt or not plain or options.keys() - {"dtype", "device"}:
        return torch.linspace(start, end, steps, **options)
    require(steps >= 0, "linspace: expected a number of steps that is not negative")
    dtype, device = options.get("dtype") or torch.get_default_dtype(), torch.device(options.get("device") or "cpu")
    return torch.ops.ingot.linspace(start, end, steps, dtype=dtype, device=device)
