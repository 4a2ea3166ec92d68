"""The Muon optimizer for sharded models. `meshmuon.torch.Muon` is its PyTorch optimizer.

What is public is in `__all__`, here and in `meshmuon.torch`, `.huggingface`, `.torchtitan`,
`.optax` and `.megatron`.
"""

from ._algorithms import AlgorithmInfo, StateInfo, algorithm_info
from ._bucket import Bucket
from ._bucket_config import BucketConfig
from ._callbacks import Transport
from ._errors import (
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
from ._files import announce_nvidia_wheels as _announce_nvidia_wheels
from ._files import get_include, get_library_path
from ._functional import library_info, orthogonalize
from ._groups import Group
from ._marshal import capi as _c
from ._mesh import Mesh, nccl_unique_id
from ._optimizer import Optimizer
from ._params import Attention, MatrixView, Param
from ._pending import Request
from ._placements import Box, Flat, Owned, Placement, Replicate, Shard, StridedShard
from ._plan import MatrixInfo, OptimizerInfo, ParamInfo, RankInfo
from ._public import publish as _publish
from ._stats import StepStats
from ._step import Step

__version__: str = f"{_c.MUON_VERSION_MAJOR}.{_c.MUON_VERSION_MINOR}.{_c.MUON_VERSION_PATCH}"

__all__ = [
    "AbortedError",
    "AlgorithmInfo",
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
    "StateInfo",
    "Step",
    "StepStats",
    "StridedShard",
    "Transport",
    "TransportError",
    "UnavailableError",
    "algorithm_info",
    "get_include",
    "get_library_path",
    "library_info",
    "nccl_unique_id",
    "orthogonalize",
]

_publish(__name__)
_announce_nvidia_wheels()
