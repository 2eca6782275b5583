"""Names a trace by all that its plan depends on.

The graph alone would not do as the key of a cache, since it says nothing of what the bodies of its custom ops do.
"""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler.capture.digest import Digest
from ingot._compiler.capture.trace import Trace


def fingerprint(traces: list[Trace], *settings: Any) -> str:
    digest = Digest(weights_by_value=True)
    digest.add(settings)
    for trace in traces:
        results = ["tensor" if isinstance(leaf, torch.Tensor) else leaf for leaf in trace.results]
        places = [isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in trace.example.leaves]
        digest.add([trace.inputs, trace.layouts, places, trace.tape, results, trace.result_tree])
        digest.add([trace.conditions(), list(trace.ranges.values())])
        digest.add(trace.recorder.asked_rank and torch.distributed.get_rank())
        # Block sizes are chosen for sizes of about this order.
        digest.add([int(size).bit_length() for size in trace.env.point.values()])
    return digest.hash.hexdigest()
