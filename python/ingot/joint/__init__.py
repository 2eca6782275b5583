"""Training steps: forward and backward as one graph, passes over it, and sharded data parallelism."""

from ingot import _needs_torch  # noqa: F401
from ingot.joint.module import compile
from ingot.joint.passes import register_joint_pass, register_pass
from ingot.joint.saved import load, save
from ingot.joint.sharding import shard

__all__ = ["compile", "load", "register_joint_pass", "register_pass", "save", "shard"]
