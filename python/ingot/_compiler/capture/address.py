"""What stands for a tensor's address while there is no memory behind it."""

from __future__ import annotations

import dataclasses
from typing import Any

from ingot._base.source import user_line
from ingot.errors import ExportError

_ALLOCATION_ALIGNMENT = 16


@dataclasses.dataclass(frozen=True)
class Address:
    """What `data_ptr()` gives while tracing: enough to test alignment and identity, which are known."""

    storage: Any
    offset: Any

    def __mod__(self, alignment: int) -> Any:
        if _ALLOCATION_ALIGNMENT % alignment:
            self.__index__()
        return self.offset % alignment

    def __and__(self, mask: int) -> Any:
        return self % (mask + 1)

    def __index__(self) -> int:
        raise ExportError(f"{user_line()}: the model uses a tensor's address as a number, which a package cannot keep")
