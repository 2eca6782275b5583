"""Checkpoints in compressed-tensors' forms. Left alone, such a model expands all its weights in its first call."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor

from ingot._export.packed.unpacking import is_unpacking, unpack_on_reading
from ingot._torch.tensors import tensor_tables
from ingot.errors import ExportError

_BYTES = ("naive-quantized", "int-quantized", "float-quantized")
_WORDS = "pack-quantized"
# The bits of 2^23, in which the lowest counts as 1. A GPU is slow to convert integers.
_UNIT = 0x4B000000


def _has_scheme(module: torch.nn.Module) -> bool:
    scheme = vars(module).get("quantization_scheme")
    return type(scheme).__module__.startswith("compressed_tensors.") and not is_unpacking(module)


def is_compressed(model: torch.nn.Module) -> bool:
    return any(map(_has_scheme, model.modules()))


def _from_words(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` numbers of each row. A word has them from its lowest bits up, each plus half its range."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    raised = (words[..., None] >> shifts & 2**bits - 1 | _UNIT).view(torch.float32)
    return (raised - (2**23 + 2 ** (bits - 1))).flatten(1)[:, :count]


def _spread(each: Tensor, sizes: tuple[int, int], block: tuple[int, int]) -> Tensor:
    """From one number for each block of a matrix to one for each element."""
    down, across = (-(-size // step) for size, step in zip(sizes, block, strict=True))
    whole = each.reshape(down, 1, across, 1).expand(down, block[0], across, block[1])
    return whole.reshape(down * block[0], across * block[1])[: sizes[0], : sizes[1]]


def _unpack(module: Any) -> Tensor:
    held, scheme, sizes = tensor_tables(module)[0], module.quantization_scheme, module.weight_sizes
    settings, scale, zero = scheme.weights, held["weight_scale"], held.get("weight_zero_point")
    blocks = {"tensor": sizes, "channel": (1, sizes[1]), "group": (1, settings.group_size)}
    block = blocks.get(settings.strategy) or tuple(settings.block_structure)
    in_words = "weight_packed" in held
    codes = _from_words(held["weight_packed"], settings.num_bits, sizes[1]) if in_words else held["weight"].float()
    if zero is not None and not settings.symmetric:
        zero = _from_words(zero.T, settings.num_bits, sizes[0]).T if zero.dtype == torch.int32 else zero.float()
        codes = codes - _spread(zero, sizes, block)
    return (codes * _spread(scale, sizes, block).float()).to(scale.dtype)


def _rounded(module: Any, value: Tensor, side: str) -> Tensor:
    settings = getattr(module.quantization_scheme, f"{side}_activations")
    library = importlib.import_module("compressed_tensors.quantization.lifecycle.forward")
    return library.forward_quantize(module, value, side, settings) if settings else value


def _check(name: str, module: Any) -> None:
    scheme = module.quantization_scheme
    if not isinstance(module, torch.nn.Linear | torch.nn.Embedding) or scheme.weights is None:
        raise ExportError(
            f"{name!r} has a quantised cache or activations alone; Ingot takes layers with quantised weights"
        )
    form, settings = str(getattr(scheme.format, "value", scheme.format)), scheme.weights
    known = form in _BYTES or (form == _WORDS and 32 % settings.num_bits == 0)
    if not known or settings.strategy not in ("tensor", "channel", "group", "block") or hasattr(module, "weight_g_idx"):
        raise ExportError(
            f"{name!r} is stored as {form} with {settings.num_bits} bits by {settings.strategy}; Ingot takes "
            "integers and FP8, scaled by tensor, channel, group or block, with their columns in order"
        )


def keep_packed(model: Any) -> None:
    """Changes a copy. Where a call has already expanded its weights, they are packed again, to the same codes."""
    if is_compressed(model):
        # That call also puts each module's tensors behind a table that moves them between devices.
        importlib.import_module("compressed_tensors.offload").remove_dispatch(model, onload_tensors=True)
    for name, module in model.named_modules():
        if hook := vars(module).pop("ct_decompress_hook", None):
            hook.remove()
        if not _has_scheme(module):
            continue
        if module.quantization_status != "compressed" and module.quantization_scheme.weights:
            importlib.import_module("compressed_tensors.compressors").compress_module(module)
        _check(name, module)
        linear = isinstance(module, torch.nn.Linear)
        module.weight_sizes = (
            (module.out_features, module.in_features) if linear else (module.num_embeddings, module.embedding_dim)
        )
        # The library's own forward writes to the weight.
        vars(module).pop("forward", None)
        unpack_on_reading(module, _unpack)
        module.register_forward_pre_hook(lambda layer, given: (_rounded(layer, given[0], "input"), *given[1:]))
        module.register_forward_hook(lambda layer, given, result: _rounded(layer, result, "output"))
