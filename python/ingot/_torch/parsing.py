"""Makes `ast.parse` safe for threads on the Pythons where it is not. Triton parses each kernel as it compiles it.

Before 3.11.8 the parser counts its depth in one variable for all threads. When a garbage collection in the middle of a
parse hands over to another thread that parses, the first fails with "AST constructor recursion depth mismatch". The
loser may be any thread, so the lock has to be in `ast.parse` itself.
"""

from __future__ import annotations

import ast
import functools
import os
import sys
import threading
from typing import Any

_FIXED_IN = (3, 11, 8)


@functools.cache
def take_turns() -> None:
    if sys.version_info[:3] >= _FIXED_IN:
        return
    lock, parse = threading.RLock(), ast.parse
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    @functools.wraps(parse)
    def in_turn(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return parse(*args, **kwargs)

    ast.parse = in_turn
