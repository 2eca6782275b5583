"""Training steps: forward and backward as one graph, passes over it, and sharded data parallelism."""

from ingot import _versions

_versions.require("ingot.joint")

from ingot.joint.module import compile  # noqa: E402
from ingot.joint.passes import register_joint_pass, register_pass  # noqa: E402
from ingot.joint.sharding import shard  # noqa: E402

__all__ = ["compile", "register_joint_pass", "register_pass", "shard"]
