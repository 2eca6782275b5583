"""Image models at their real sizes: the smallest of each family in torchvision and in timm."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

import torch
from torch.export import Dim

from zoo.check import Case, built, spread

_BATCH = {0: Dim("batch", min=1, max=4)}


def _images(
    model: torch.nn.Module, shape: tuple[int, ...], wrap: Callable[[torch.Tensor], object] | None = None
) -> Case:
    """A detector takes a list of images, whose length is fixed."""
    name = next(iter(inspect.signature(model.forward).parameters))
    if wrap:
        return Case(model, lambda: {name: wrap(torch.rand(1, *shape))}, {}, [(), ()])
    return Case(model, lambda batch: {name: torch.randn(batch, *shape)}, {name: _BATCH}, [(2,), (3,), (1,)])


def _from_torchvision(name: str) -> Case:
    from torchvision import models

    builder = models.get_model_builder(name)
    family = builder.__module__.split(".")[2]
    options: dict[str, object] = {"weights_backbone": None} if family in ("detection", "segmentation") else {}
    if family == "detection":
        # With many classes, random weights give no score above the threshold.
        options |= {"num_classes": 3}
        options |= {"score_thresh": 0.0} if name.startswith(("fcos", "retinanet")) else {}
        # Among hundreds of scores, two are nearly equal.
        options |= {} if "rcnn" in name else {"detections_per_img": 10}
        options |= {} if name.startswith("ssd") else {"min_size": 128, "max_size": 128}
        return spread(_images(built(lambda: builder(**options)), (3, 128, 128), list))
    model = built(lambda: builder(**options))
    if family == "optical_flow":

        def pair(batch: int) -> dict[str, torch.Tensor]:
            return {image: torch.randn(batch, 3, 128, 128) for image in ("image1", "image2")}

        return Case(model, pair, {"image1": _BATCH, "image2": _BATCH}, [(2,), (1,)])
    side = 224 if name.startswith(("vit", "maxvit", "mvit", "s3d")) else 96
    return _images(model, (3, 16, side, side) if family == "video" else (3, side, side))


def of_torchvision() -> dict[str, Callable[[], Case]]:
    from torchvision import models

    def parameters(name: str) -> int:
        return int(next(iter(models.get_model_weights(name))).meta["num_params"])

    # The smallest comes last, and stays.
    names = sorted((name for name in models.list_models() if "quantized" not in name), key=parameters, reverse=True)
    smallest = {models.get_model_builder(name).__module__: name for name in names}
    return {name: functools.partial(_from_torchvision, name) for name in smallest.values()}


def _from_timm(family: str) -> Case:
    import timm

    def parameters(name: str) -> float:
        try:
            with torch.device("meta"):
                return sum(parameter.numel() for parameter in timm.create_model(name).parameters())
        except (NotImplementedError, RuntimeError):
            return float("inf")

    # To count them all would take longer than the export.
    names = timm.list_models(module=family)
    small = [name for name in names if any(word in name for word in ("tiny", "nano", "atto", "xxs", "18", "b0"))]
    name = min((small or names)[:6], key=parameters)
    model = built(lambda: timm.create_model(name))
    return _images(model, tuple(model.pretrained_cfg["input_size"]))


def of_timm() -> dict[str, Callable[[], Case]]:
    import timm

    families = (family for family in timm.list_modules() if timm.list_models(module=family))
    return {family: functools.partial(_from_timm, family) for family in families}
