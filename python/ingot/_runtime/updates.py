"""New weights in the forms that a package stores."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from ingot.errors import InputError

# The package's file that has the form of each weight that export quantised, by its name.
PACKED = "packed.json"


def _packed(name: str, value: Any, fields: dict[str, Any]) -> dict[str, Any]:
    try:
        import torch

        from ingot._runtime.packing import Form
    except ModuleNotFoundError:
        raise InputError(f"{name!r} is quantised in the package, and to quantise it again needs PyTorch") from None
    form, weight = Form(**fields), torch.as_tensor(value)
    if list(weight.shape) != list(form.sizes) or not weight.is_floating_point() or weight.itemsize < 2:
        got = f"{weight.dtype} {list(weight.shape)}"
        raise InputError(f"{name!r}: expected floats of shape {list(form.sizes)} to quantise, got {got}")
    if not weight.isfinite().all():
        raise InputError(f"{name!r}: expected finite values to quantise")
    return {name + suffix: part for suffix, part in form.pack(weight).items()}


def as_stored(weights: Mapping[str, Any], record: bytes) -> dict[str, Any]:
    """A tensor subclass gives the tensors inside it, and a weight that export quantised is quantised again."""
    forms = json.loads(record or "{}")
    found: dict[str, Any] = {}
    for name, value in weights.items():
        if "torch" in sys.modules and hasattr(value, "__tensor_flatten__"):
            from ingot._torch.subclasses import plain_parts

            found |= dict(plain_parts(name, value))
        else:
            found |= _packed(name, value, forms[name]) if name in forms else {name: value}
    return found
