"""The Muon optimizer for sharded models. `meshmuon.torch.Muon` is its PyTorch optimizer."""

from ._callbacks import Transport
from ._marshal import capi as _c
from .bucket import Bucket
from .errors import (
    AbortedError,
    CorruptError,
    DeviceError,
    FileError,
    InvalidArgumentError,
    InvalidStateError,
    MismatchError,
    MuonError,
    OutOfMemoryError,
    PeerTimeoutError,
    TransportError,
    UnavailableError,
)
from .functional import library_info, orthogonalize
from .groups import Group
from .mesh import Mesh, nccl_unique_id
from .optimizer import Optimizer
from .params import (
    Attention,
    Box,
    BucketConfig,
    Flat,
    MatrixView,
    Owned,
    Param,
    Placement,
    Replicate,
    Shard,
    StridedShard,
)
from .plan import MatrixInfo, OptimizerInfo, ParamInfo, RankInfo
from .step import Request, Step, StepStats

__version__: str = f"{_c.MUON_VERSION_MAJOR}.{_c.MUON_VERSION_MINOR}.{_c.MUON_VERSION_PATCH}"

__all__ = [
    "AbortedError",
    "Attention",
    "Box",
    "Bucket",
    "BucketConfig",
    "CorruptError",
    "DeviceError",
    "FileError",
    "Flat",
    "Group",
    "InvalidArgumentError",
    "InvalidStateError",
    "MatrixInfo",
    "MatrixView",
    "Mesh",
    "MismatchError",
    "MuonError",
    "Optimizer",
    "OptimizerInfo",
    "OutOfMemoryError",
    "Owned",
    "Param",
    "ParamInfo",
    "PeerTimeoutError",
    "Placement",
    "RankInfo",
    "Replicate",
    "Request",
    "Shard",
    "Step",
    "StepStats",
    "StridedShard",
    "Transport",
    "TransportError",
    "UnavailableError",
    "library_info",
    "nccl_unique_id",
    "orthogonalize",
]
