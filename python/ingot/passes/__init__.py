"""Rewrites that make a program faster and leave its results alone. None knows any particular model."""

from __future__ import annotations

import torch

from ingot.launch.targets import Target
from ingot.lower.steps import Step
from ingot.passes import early_launch, epilogues, merge, products, updates
from ingot.sizes.env import SizeEnv


def on_graph(graph: torch.fx.Graph, optimize: bool) -> None:
    """Runs on the functional graph, under its fake mode, before Inductor fuses it."""
    updates.read_before_writing(graph)
    products.claim(graph)
    if optimize:
        epilogues.fuse(graph)
    epilogues.expand_activations(graph)
    graph.eliminate_dead_code()


def on_steps(block: list[Step], env: SizeEnv, target: Target, optimize: bool) -> list[Step]:
    """Runs on one list of steps, once its products have become launches."""
    if not optimize:
        return block
    block = merge.launches(block, env, target)
    return list(map(early_launch.apply, block)) if target.arch >= early_launch.FIRST_ARCH else block
