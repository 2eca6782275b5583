"""From a model to the plans of a package."""

from ingot import _needs_torch  # noqa: F401
