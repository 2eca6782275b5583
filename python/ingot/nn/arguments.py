"""Checks and defaults that the layers share."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

Device = torch.device | str | int | None
FLOATS = (torch.float32, torch.bfloat16, torch.float16)

# Transformer Engine's options that have no counterpart here, each with the value that asks for nothing.
TENSOR_PARALLEL = {"sequence_parallel": False, "tp_group": None, "tp_size": 1, "get_rng_state_tracker": None}
OVERLAP = dict.fromkeys(
    ("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad", "ub_bulk_dgrad", "ub_bulk_wgrad"), False
)
TRAINING = {"fuse_wgrad_accumulation": False, "delay_wgrad_compute": False, "symmetric_ar_type": None}
WARM_UP = {"seq_length": None, "micro_batch_size": None}


def refuse(owner: str, given: Mapping[str, Any], neutral: Mapping[str, Any]) -> None:
    """Lets an option of `neutral` through only with the value that it has there."""
    for name, value in given.items():
        if name not in neutral:
            raise TypeError(f"{owner} got an unexpected argument {name!r}")
        if value is not None and (neutral[name] is None or value != neutral[name]):
            raise NotImplementedError(f"{owner} does not support {name}: leave it at {neutral[name]!r}")


def one_of(owner: str, name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{owner}: expected {name} to be one of {list(choices)}, got {value!r}")


def probability(owner: str, name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{owner}: expected {name} between 0 and 1, got {value}")
    return value


def default_device(device: Device = None) -> torch.device:
    """The given device, else one that PyTorch was told to use, else the GPU if there is one."""
    if device is not None:
        return torch.device(device)
    chosen = torch.get_default_device()
    return torch.device("cuda") if chosen.type == "cpu" and torch.cuda.is_available() else chosen


def placement(owner: str, device: Device, dtype: torch.dtype | None, params_dtype: torch.dtype | None) -> Any:
    """The keywords that allocate a parameter. Transformer Engine's modules and its ops name the dtype differently."""
    if dtype is not None and params_dtype is not None:
        raise TypeError(f"{owner} takes dtype or params_dtype, not both")
    return {"device": default_device(device), "dtype": dtype or params_dtype}


def working_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that `torch.autocast` asks for on the device of `x`, if it is on."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else None


def autocast(x: Tensor) -> Tensor:
    dtype = working_dtype(x)
    return x if dtype is None else x.to(dtype)


def check_float(owner: str, name: str, x: Tensor) -> None:
    if x.dtype not in FLOATS:
        raise TypeError(f"{owner}: expected {name} of float32, bfloat16 or float16, got {x.dtype}")


def check_device(owner: str, name: str, x: Tensor | None, like: Tensor) -> None:
    if x is not None and x.device != like.device:
        raise ValueError(f"{owner}: expected {name} on {like.device}, with the input, got it on {x.device}")


def check_indices(owner: str, name: str, x: Tensor, like: Tensor) -> None:
    if x.dim() != 1 or x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{owner}: expected {name} to be a vector of int32 or int64, got {x.dtype} {list(x.shape)}")
    check_device(owner, name, x, like)
