"""DTensor's rules."""

from typing import Any

from torch.distributed.tensor import DTensor
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo


def cache_by_every_argument(op: Any) -> None:
    """DTensor would otherwise reuse one call's answer for another that differs in a string or a flag."""
    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[op] = RuntimeSchemaInfo(1, needs_pytree=True)
