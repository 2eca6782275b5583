"""Language models: export one from `transformers`, and generate tokens from the package.

Only `export` needs PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ingot._torch import versions
from ingot.lm._model import LanguageModel, Token, load
from ingot.lm._tokenizer import Tokenizer

if TYPE_CHECKING:
    from ingot.lm._export import export

__all__ = ["LanguageModel", "Token", "Tokenizer", "export", "load"]


def __getattr__(name: str) -> Any:
    if name != "export":
        raise AttributeError(f"module 'ingot.lm' has no attribute {name!r}")
    versions.require("ingot.lm.export")
    try:
        return importlib.import_module("ingot.lm._export").export
    except ModuleNotFoundError as error:
        if error.name not in ("transformers", "rich"):
            raise
        hint = f"ingot.lm.export needs {error.name}: pip install 'torch-ingot[lm]'"
        raise ModuleNotFoundError(hint, name=error.name) from error
