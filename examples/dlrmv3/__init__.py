"""DLRMv3, the ranking model of MLPerf Inference: an HSTU transducer over each user's history and candidates."""

from dlrmv3 import kernels
from dlrmv3.config import Config
from dlrmv3.model import DLRMv3
from dlrmv3.package import BATCHING, export, save_tables
from dlrmv3.plain import reference
from dlrmv3.requests import LARGE, SMALL, dynamic_shapes, mixed, request, row_shapes

__all__ = [
    "BATCHING",
    "LARGE",
    "SMALL",
    "Config",
    "DLRMv3",
    "dynamic_shapes",
    "export",
    "kernels",
    "mixed",
    "reference",
    "request",
    "row_shapes",
    "save_tables",
]
