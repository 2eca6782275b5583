"""Inputs for any architecture of `transformers`, by the names of its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim

from zoo import shrink

_BATCH = Dim("batch", min=1, max=4)
# Makes an argument for a batch and a length.
Maker = Callable[[int, int], torch.Tensor]
# A maker, and the axes that vary.
Form = tuple[Maker, dict[int, Any]]


def _field(config: Any, names: str, default: Any) -> Any:
    configs = [config, *(part for part in vars(config).values() if hasattr(part, "sub_configs"))]
    return next((getattr(c, name) for c in configs for name in names.split() if getattr(c, name, None)), default)


def _square(side: Any) -> tuple[int, ...]:
    return (side, side) if isinstance(side, int) else tuple(side)


def _text(both: dict[int, Any]) -> dict[str, list[Form]]:
    ids: Form = lambda b, n: torch.randint(3, shrink.VOCABULARY - 6, (b, n)), both
    boxes: Form = lambda b, n: torch.randint(0, 500, (b, n, 4)).sort().values, both
    return {"input_ids": [ids], "decoder_input_ids": [ids], "qformer_input_ids": [ids], "bbox": [boxes]}


def _images(config: Any) -> dict[str, list[Form]]:
    channels, frames = _field(config, "num_channels", 3), _field(config, "num_frames frames_per_clip", 2)
    sizes = _square(_field(config, "image_size", 64)), (256, 256)
    video: Form = lambda b, n: torch.randn(b, frames, channels, *sizes[0]), {0: _BATCH}
    still = [(lambda b, n, size=size: torch.randn(b, channels, *size), {0: _BATCH}) for size in sizes]
    return {"pixel_values": [still[0], video, still[1]], "pixel_values_videos": [video]}


def _patches(config: Any) -> dict[str, list[Form]]:
    """Two images of any size, cut into patches. `grid_thw` says how many frames, rows and columns of them each has."""
    merged, side = _field(config, "spatial_merge_size", 2), _square(_field(config, "patch_size", 14))
    rows = {0: Dim("groups", min=2, max=256) * merged**2}
    frames = _field(config, "temporal_patch_size", 1)
    shapes = (3 * frames * math.prod(side),), (3 * math.prod(side),), (3, *side)
    patches = [(lambda b, n, shape=shape: torch.randn((b + n) * merged**2, *shape), rows) for shape in shapes]
    grid: Form = lambda b, n: torch.tensor([[1, merged, n * merged], [1, b * merged, merged]]), {}
    return {"hidden_states": patches, "pixel_values": patches, "grid_thw": [grid]}


def _sound(config: Any, both: dict[int, Any]) -> dict[str, list[Form]]:
    bins, frames = _field(config, "num_mel_bins input_feat_per_channel feature_size", 80), Dim("frames", min=5, max=64)
    waves: list[Form] = []
    for samples in (160, 1280):
        waves.append((lambda b, n, k=samples: torch.randn(b, n * k), {0: _BATCH, 1: frames * samples}))
        waves.append((lambda b, n, k=samples: torch.randn(b, 1, n * k), {0: _BATCH, 2: frames * samples}))
    longer = [
        (lambda b, n, width=width: torch.randn(b, 8 * n, width), {0: _BATCH, 1: frames * 8})
        for width in (bins, 128, 160, 320)
    ]
    return {
        "input_values": [*waves, (lambda b, n: torch.randn(b, _field(config, "max_length", 1), bins), {0: _BATCH})],
        "input_features": [
            (lambda b, n: torch.randn(b, n, bins), both),
            (lambda b, n: torch.randn(b, bins, 2 * _field(config, "max_source_positions", 1)), {0: _BATCH}),
            *longer,
        ],
    }


def forms(config: Any, names: Any, shortest: int) -> dict[str, list[Form]]:
    """The forms that each of the named arguments may have."""
    both, past = {0: _BATCH, 1: Dim("length", min=shortest, max=64)}, _field(config, "context_length", 32)
    series = [(lambda b, n, rest=rest: torch.randn(b, past, *rest), {0: _BATCH}) for rest in ((1,), ())]
    pictures = _patches(config) if "grid_thw" in names else _images(config)
    every = _text(both) | pictures | _sound(config, both) | {"past_values": series}
    return {name: found for name, found in every.items() if name in names}


def has_cache(config: Any) -> bool:
    return bool(_field(config, "use_cache", False))
