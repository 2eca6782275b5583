"""The model's sizes."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Config:
    """MLPerf's sizes, but for its tables of 10^9 items and 10^7 users. `width` and `heads` are powers of two."""

    items: int = 1_000_000
    users: int = 100_000
    categories: int = 128
    positions: int = 8192
    time_buckets: int = 2049
    width: int = 512
    hidden: int = 256
    heads: int = 4
    layers: int = 5
    actions: int = 5
    action_width: int = 8
    # A user with fewer events and candidates than this gets no embedding of their own.
    least_events: int = 20
    binary_tasks: int = 1
    regression_tasks: int = 0
    max_batch: int = 16
    max_length: int = 16384
