"""The tuned peer's settings. It is always frozen. Each row races the sets that settings.json lists for it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

FILE = Path(__file__).parent / "settings.json"
# Of `torch._inductor.config`.
_SWITCHES = (
    "max_autotune",
    "coordinate_descent_tuning",
    "combo_kernels",
    "triton.enable_pdl",
    "triton.enable_persistent_tma_matmul",
)
TWIN, NO_CUDNN_ATTENTION = "plain twin", "no cuDNN attention"
# For the mixed stream: which of the padded sizes are compiled for, and autotuned.
EVERY_SIZE, TUNE_TWO_SIZES = "every size compiled", "max_autotune at two sizes"
_OTHERS = (TWIN, NO_CUDNN_ATTENTION, EVERY_SIZE, TUNE_TWO_SIZES)


def switches(settings: Sequence[str]) -> dict[str, bool]:
    """One that is unknown is left for Inductor to refuse."""
    return {name: True for name in ("freezing", *settings) if name not in _OTHERS}


def candidates(name: str, row: str, *, search: bool, twin: bool) -> list[list[str]]:
    """A search adds each set that differs from the first in one setting."""
    found = json.loads(FILE.read_text()).get(name, {}).get(row, [[]])
    if search:
        choices = [*_SWITCHES, NO_CUDNN_ATTENTION, *[TWIN] * twin, *[EVERY_SIZE] * (row == "mixed")]
        near = (set(found[0]) ^ {choice} for choice in choices)
        found += [sorted(settings) for settings in near if settings not in map(set, found)]
    return found
