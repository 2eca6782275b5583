"""Rewrites that make a program faster and leave its results alone. None knows any particular model."""

from __future__ import annotations

import torch

from ingot._compiler.inductor.passes import epilogues, matmuls, updates


def on_graph(graph: torch.fx.Graph, optimize: bool) -> None:
    """Runs on the functional graph, under its fake mode, before Inductor fuses it."""
    updates.read_before_writing(graph)
    matmuls.claim(graph)
    if optimize:
        epilogues.fuse(graph)
    epilogues.expand_activations(graph)
    graph.eliminate_dead_code()
