"""What one trace of an entry finds out for the next, when tracing starts again."""

from __future__ import annotations

import dataclasses
from types import CodeType

# A `for`, by its code and the offset of what gives its iterator.
Site = tuple[CodeType, int]


@dataclasses.dataclass
class Decisions:
    # For each loop that must be unrolled, its line and the reason.
    unrolled: dict[Site, tuple[str, str]] = dataclasses.field(default_factory=dict)
    # The loops whose first turn must be traced by itself.
    peeled: set[Site] = dataclasses.field(default_factory=set)
    # An op has refused a symbolic bool, as in `is_causal=length > 1`, so the model's comparisons give plain ones.
    plain_truths: bool = False
