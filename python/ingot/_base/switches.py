"""What the environment switches on and off."""

import os
import warnings

CUSTOM_OPS = "INGOT_USE_TORCH_CUSTOM_OPS"
LIFT = "INGOT_LIFT"


def _is_on(name: str) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text not in ("", "1", "true", "yes", "on", "0", "false", "no", "off"):
        warnings.warn(
            f"{name}: expected 1, true, yes, on, 0, false, no or off, got {text!r}; it stays on", stacklevel=2
        )
    return text not in ("0", "false", "no", "off")


# Read once, when `ingot` is imported.
_custom_ops = _is_on(CUSTOM_OPS)


def use_torch_custom_ops_enabled() -> bool:
    """Whether `ingot.op` registers functions with PyTorch. `INGOT_USE_TORCH_CUSTOM_OPS=0` turns that off."""
    return _custom_ops


def lifts() -> bool:
    """Whether simple Triton kernels may become IR. With `INGOT_LIFT=0`, each is launched as it was written."""
    return _is_on(LIFT)
