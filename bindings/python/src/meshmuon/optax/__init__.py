"""Muon for JAX: `optax.contrib.muon`, with Newton-Schulz in libmuon and on sharded arrays."""

from optax.contrib import MuonDimensionNumbers

from .layout import ShardedDimensionNumbers, shard_dimension_numbers
from .maxtext import from_config
from .transform import muon

__all__ = [
    "MuonDimensionNumbers",
    "ShardedDimensionNumbers",
    "from_config",
    "muon",
    "shard_dimension_numbers",
]
