"""`load_model`, which needs neither PyTorch nor Triton."""

import os

from ingot.model import Model, load

__all__ = ["load_model"]


def load_model(model_path: str | os.PathLike[str]) -> Model:
    """Loads what `export_model` wrote, on the best device that it has a plan for. `ingot.load` has more options."""
    return load(model_path)
