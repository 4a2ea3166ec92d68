"""Muon for PyTorch: plain tensors, DDP, FSDP2, HSDP and tensor parallelism."""

from ..params import Attention, BucketConfig, MatrixView
from .connection import connect
from .optimizer import Muon
from .routing import Route, route
from .sharding import Sharding

__all__ = [
    "Attention",
    "BucketConfig",
    "MatrixView",
    "Muon",
    "Route",
    "Sharding",
    "connect",
    "route",
]
