"""Where a parameter's elements live."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ._marshal import Arena, assign, capi, freeze


class Placement:
    """How one mesh axis divides a tensor. Axes apply in order, each to what the earlier left."""

    def _encode(self, struct: Any, arena: Arena) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Replicate(Placement):
    """Every rank of the axis holds the same elements."""

    def _encode(self, struct: Any, arena: Arena) -> None:
        struct.kind = capi.MUON_PLACEMENT_REPLICATE


@dataclass(frozen=True)
class Shard(Placement):
    """Dimension `dim` is cut into chunks of the rounded-up size; the last may be short or empty."""

    dim: int = 0

    def _encode(self, struct: Any, arena: Arena) -> None:
        assign(struct, kind=capi.MUON_PLACEMENT_SHARD, dim=self.dim)


@dataclass(frozen=True)
class StridedShard(Placement):
    """Dimension `dim` is cut into `split_factor` parts, and a rank joins its chunk of each."""

    dim: int
    split_factor: int

    def _encode(self, struct: Any, arena: Arena) -> None:
        kind = capi.MUON_PLACEMENT_STRIDED_SHARD
        assign(struct, kind=kind, dim=self.dim, split_factor=self.split_factor)


@dataclass(frozen=True)
class Owned(Placement):
    """The rank at coordinate `owner` of the axis holds everything, and the others nothing."""

    owner: int

    def _encode(self, struct: Any, arena: Arena) -> None:
        assign(struct, kind=capi.MUON_PLACEMENT_OWNED, owner=self.owner)


@dataclass(frozen=True)
class Flat(Placement):
    """Rank `i` of the axis holds row-major elements `cuts[i]` to `cuts[i + 1]`, as a 1-D array."""

    cuts: Sequence[int]

    def __post_init__(self) -> None:
        freeze(self, "cuts")

    def _encode(self, struct: Any, arena: Arena) -> None:
        cuts = arena.numbers("q", self.cuts)
        assign(struct, kind=capi.MUON_PLACEMENT_FLAT, cuts=cuts, num_cuts=len(self.cuts))


@dataclass(frozen=True)
class Box:
    """A block of the global tensor that `rank` holds, at `local_origin` of its local array."""

    rank: int
    origin: Sequence[int]
    extent: Sequence[int]
    _: KW_ONLY
    local_origin: Sequence[int] = ()

    def __post_init__(self) -> None:
        freeze(self, "origin", "extent", "local_origin")
        if not self.local_origin:
            object.__setattr__(self, "local_origin", (0,) * len(self.origin))

    def _encode(self, struct: Any, arena: Arena) -> None:
        assign(
            struct,
            rank=self.rank,
            origin=arena.numbers("q", self.origin),
            extent=arena.numbers("q", self.extent),
            local_origin=arena.numbers("q", self.local_origin),
        )
