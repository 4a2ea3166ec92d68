"""Muon for PyTorch: plain tensors, DDP, FSDP2, HSDP and tensor parallelism."""

from .._bucket_config import BucketConfig
from .._params import Attention, MatrixView
from .._public import publish as _publish
from ._optimizer import Muon
from ._routing import Route, route
from ._sharding import Connection, Sharding

__all__ = [
    "Attention",
    "BucketConfig",
    "Connection",
    "MatrixView",
    "Muon",
    "Route",
    "Sharding",
    "route",
]

_publish(__name__)
