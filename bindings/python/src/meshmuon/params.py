"""Where a parameter's elements live, which matrices they form, and which travel together."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

from ._marshal import (
    OWNER_POLICIES,
    STRATEGIES,
    Arena,
    Choices,
    as_tuple,
    assign,
    capi,
    checked,
    dtype_value,
)
from .mesh import Mesh

Strategy = Literal["auto", "owner", "duplicated", "distributed_gram", "blockwise"]
OwnerPolicy = Literal["balanced", "round_robin"]

_ATTENTION_KINDS = Choices.with_prefix("kind", "MUON_ATTENTION_")


def _freeze(instance: object, *names: str) -> None:
    """Makes tuples of integers of these fields, so that equal descriptions compare equal."""
    for name in names:
        value = getattr(instance, name)
        try:
            object.__setattr__(instance, name, tuple(map(operator.index, as_tuple(value))))
        except TypeError:
            raise TypeError(f"{name} must hold integers, but is {value!r}") from None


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
        _freeze(self, "cuts")

    def _encode(self, struct: Any, arena: Arena) -> None:
        cuts = arena.numbers("q", self.cuts)
        assign(struct, kind=capi.MUON_PLACEMENT_FLAT, cuts=cuts, num_cuts=len(self.cuts))


@dataclass(frozen=True)
class Box:
    """A block of the global tensor that `rank` holds, at `local_origin` of its local array."""

    rank: int
    origin: Sequence[int]
    extent: Sequence[int]
    local_origin: Sequence[int] = ()

    def __post_init__(self) -> None:
        _freeze(self, "origin", "extent", "local_origin")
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


@dataclass(frozen=True, kw_only=True)
class MatrixView:
    """Which matrices a tensor holds. The default is one: `[out, in...]`.

    Each index along the `batch` axes is a separate matrix, whose rows are the `outputs` axes and
    whose columns are the `inputs` axes. Axes left unnamed are batch axes if both of those are
    given, and otherwise whichever is not. The rows can be cut into `heads` equal matrices, or into
    `sections` of given heights, which may be interleaved in `query_groups`.
    """

    batch: Sequence[int] = ()
    outputs: Sequence[int] = ()
    inputs: Sequence[int] = ()
    heads: int = 0
    sections: Sequence[int] = ()
    query_groups: int = 0

    def __post_init__(self) -> None:
        _freeze(self, "batch", "outputs", "inputs", "sections")

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        given = ", ".join(f"{name}={value}" for name, value in values.items() if value)
        return f"MatrixView({given})"

    def _encode(self, struct: Any, arena: Arena) -> None:
        assign(
            struct,
            batch_axes=arena.numbers("i", self.batch),
            num_batch_axes=len(self.batch),
            output_axes=arena.numbers("i", self.outputs),
            num_output_axes=len(self.outputs),
            input_axes=arena.numbers("i", self.inputs),
            num_input_axes=len(self.inputs),
            sections=arena.numbers("q", self.sections),
            num_sections=len(self.sections),
            query_groups=self.query_groups,
            heads=self.heads,
        )


@dataclass(frozen=True)
class Attention:
    """Which attention heads a weight's or a bias's output rows belong to, for QK-clip."""

    kind: Literal["q", "k", "qkv", "qkv_interleaved"]
    query_heads: int
    head_size: int
    key_heads: int = 0

    def _encode(self, struct: Any, arena: Arena) -> None:
        assign(
            struct,
            kind=_ATTENTION_KINDS(self.kind),
            query_heads=self.query_heads,
            key_heads=self.key_heads,
            head_size=self.head_size,
        )


@dataclass(frozen=True)
class Param:
    """A parameter. Every rank gives the same description.

    `shape` is global and without padding. `placements` has one entry for each axis of `mesh`, which
    is the optimizer's unless given, or maps axis names to placements and replicates the rest.
    """

    name: str
    shape: Sequence[int]
    placements: Sequence[Placement] | Mapping[str, Placement] = ()
    _: KW_ONLY
    view: MatrixView | None = None
    group: int = 0
    mesh: Mesh | None = None
    boxes: Sequence[Box] = ()
    attention: Attention | None = None
    state_dtype: Any = None
    strategy: Strategy = "auto"
    padded: bool = False
    caller_state: bool = False
    master_weights: bool = False

    def __post_init__(self) -> None:
        _freeze(self, "shape")

    def _placements_on(self, axes: Mapping[str, int]) -> list[Placement]:
        if not isinstance(self.placements, Mapping):
            return checked(as_tuple(self.placements), Placement, "placements")
        for name in self.placements:
            if name not in axes:
                raise ValueError(f"placements names the axis {name!r}; the mesh has {list(axes)}")
        placements = (self.placements.get(name, Replicate()) for name in axes)
        return checked(placements, Placement, "placements")

    def _encode(self, struct: Any, arena: Arena, default_mesh: Mesh) -> None:
        mesh = checked([self.mesh or default_mesh], Mesh, "mesh")[0]
        placements = self._placements_on(mesh.axes)
        boxes = checked(self.boxes, Box, "boxes")
        for box in boxes:
            if {len(box.origin), len(box.extent), len(box.local_origin)} != {len(self.shape)}:
                raise ValueError(f"{box} does not have the tensor's {len(self.shape)} dimensions")
        views = checked([] if self.view is None else [self.view], MatrixView, "view")
        heads = checked([] if self.attention is None else [self.attention], Attention, "attention")
        assign(
            struct,
            name=arena.text(self.name),
            shape=arena.numbers("q", self.shape),
            ndim=len(self.shape),
            mesh=None if self.mesh is None else arena.keep(mesh._handle),
            placements=arena.encode(capi.muon_placement, placements),
            num_placements=len(placements),
            boxes=arena.encode(capi.muon_box, boxes),
            num_boxes=len(boxes),
            view=arena.encode(capi.muon_view, views),
            attention=arena.encode(capi.muon_attention, heads),
            group=self.group,
            state_dtype=dtype_value(self.state_dtype),
            strategy=STRATEGIES(self.strategy),
            flags=bool(self.padded) * capi.MUON_PARAM_PADDED
            | bool(self.caller_state) * capi.MUON_PARAM_CALLER_STATE
            | bool(self.master_weights) * capi.MUON_PARAM_MASTER_WEIGHTS,
        )


@dataclass(frozen=True)
class BucketConfig:
    """A bucket, by names alone, so that it can be written before the model is parallelised.

    `patterns` are globs of parameter names. `axes` picks the bucket's mesh among each parameter's
    axes, and `owners` maps patterns to ranks within that mesh. `max_bytes` splits the bucket so
    that a rank owns about that much of each part.
    """

    patterns: str | Sequence[str]
    _: KW_ONLY
    name: str | None = None
    axes: str | Sequence[str] = ()
    owners: Mapping[str, int] | None = None
    owner_policy: OwnerPolicy = "balanced"
    max_bytes: int = 0
    strategy: Strategy = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "patterns", as_tuple(self.patterns))
        object.__setattr__(self, "axes", as_tuple(self.axes))
        for pattern in self.owners or ():
            if pattern not in self.patterns:
                raise ValueError(f"owners names {pattern!r}, which is not among {self.patterns}")

    def _encode(self, struct: Any, arena: Arena) -> None:
        owners = [self.owners.get(pattern, -1) for pattern in self.patterns] if self.owners else []
        assign(
            struct,
            name=0 if self.name is None else arena.text(self.name),
            patterns=arena.texts(self.patterns),
            num_patterns=len(self.patterns),
            owners=arena.numbers("i", owners),
            axis_names=arena.texts(self.axes),
            num_axes=len(self.axes),
            owner_policy=OWNER_POLICIES(self.owner_policy),
            max_bytes=self.max_bytes,
            strategy=STRATEGIES(self.strategy),
        )
