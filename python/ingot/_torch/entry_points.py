"""PyTorch finds the backend through the distribution's metadata. A checkout that was never installed has none."""

import sys


def offer_backend() -> None:
    """Does what the entry point would, if Dynamo has been imported. It imports nothing heavy itself."""
    if registry := sys.modules.get("torch._dynamo.backends.registry"):
        from importlib.metadata import EntryPoint

        entry = EntryPoint("ingot", "ingot._backend.entry:compile_graph", "torch_dynamo_backends")
        registry._BACKENDS.setdefault("ingot", entry)
