"""The UNet, DiT and VAE of diffusers, small."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch.export import Dim

from zoo.check import Case, built

_BATCH = {0: Dim("batch", min=1, max=4)}
_IMAGE = _BATCH | {2: 2 * Dim("height", min=2, max=32), 3: 2 * Dim("width", min=2, max=32)}
_SIZES = ((2, 8, 12), (3, 16, 10), (1, 4, 6))
_BLOCKS: dict[str, Any] = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}


def _unet() -> Case:
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = built(
        lambda: diffusers.UNet2DConditionModel(**_BLOCKS, **blocks, cross_attention_dim=16, attention_head_dim=2)
    )

    def inputs(batch: int, *image: int) -> dict[str, Any]:
        text, step = torch.randn(batch, 7, 16), torch.randint(1000, (batch,))
        return {"sample": torch.randn(batch, 4, *image), "timestep": step, "encoder_hidden_states": text}

    return Case(model, inputs, {"sample": _IMAGE, "timestep": _BATCH, "encoder_hidden_states": _BATCH}, _SIZES)


def _dit() -> Case:
    small = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}

    def inputs(batch: int) -> dict[str, Any]:
        step, label = torch.randint(1000, (2, batch))
        return {"hidden_states": torch.randn(batch, 4, 8, 8), "timestep": step.clone(), "class_labels": label.clone()}

    model = built(lambda: diffusers.DiTTransformer2DModel(**small))
    return Case(model, inputs, dict.fromkeys(inputs(1), _BATCH), [sizes[:1] for sizes in _SIZES])


def _vae() -> Case:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    model = built(lambda: diffusers.AutoencoderKL(**_BLOCKS, **blocks))
    return Case(model, lambda batch, *image: {"sample": torch.randn(batch, 3, *image)}, {"sample": _IMAGE}, _SIZES)


def models() -> dict[str, Callable[[], Case]]:
    return {"unet": _unet, "dit": _dit, "vae": _vae}
