"""Writes the graphs on which a pass failed."""

from __future__ import annotations

import pathlib

from torch import fx

from ingot.joint.passes import Pass


def write(path: pathlib.Path, sides: dict[str, fx.GraphModule], failed: Pass | None, message: str) -> None:
    path.write_text("\n".join(graph.print_readable(print_output=False) for graph in sides.values()))
