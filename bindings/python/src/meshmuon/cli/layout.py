"""How the usual kinds of parallelism place a model's parameters on a mesh."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from .. import MatrixView, Owned, Placement, Shard

AXES = ("replicate", "shard", "ep", "tp")

# Layers that bring a block's wide activations back, and so are cut by their inputs.
_ROW_PARALLEL = re.compile(
    r"(^|\.)(o|wo|o_proj|out_proj|c_proj|down_proj|w2|fc2|dense_4h_to_h|output\.dense)(\.weight)?$"
)
_ROUTER = re.compile(r"(^|\.)(gate|router)\.weight$")
_NUMBERED_EXPERT = re.compile(r"(.*experts)\.(?:expert_)?(\d+)\.")


@dataclass(frozen=True)
class Weight:
    """A trainable parameter, and its route."""

    name: str
    shape: tuple[int, ...]
    algorithm: Literal["muon", "adamw"]
    reason: str
    view: MatrixView | None


def place(weights: Sequence[Weight], axes: Mapping[str, int]) -> list[dict[str, Placement]]:
    """Each weight's placements. It is replicated along the axes that are left out."""
    experts: Counter[str] = Counter()
    for weight in weights:
        if match := _NUMBERED_EXPERT.match(weight.name):
            experts[match[1]] = max(experts[match[1]], int(match[2]) + 1)

    result = []
    for weight in weights:
        placements = _place(weight, axes, experts) if weight.shape else {}
        result.append({axis: placements[axis] for axis in axes if axis in placements})
    return result


def _place(weight: Weight, axes: Mapping[str, int], experts: Counter[str]) -> dict[str, Placement]:
    # What is not an expert is sharded over the expert axis too, as more data-parallel ranks.
    placements: dict[str, Placement] = {"shard": Shard(0), "ep": Shard(0)}
    ep = axes.get("ep", 1)
    is_stack = weight.view is not None and bool(weight.view.batch)
    if match := _NUMBERED_EXPERT.match(weight.name):
        placements["ep"] = Owned(int(match[2]) * ep // experts[match[1]])
    elif is_stack and weight.shape[0] < ep * axes.get("shard", 1):
        placements["shard"] = Shard(1)  # There are too few experts to go round.

    if len(weight.shape) > 1 and not _ROUTER.search(weight.name):
        first = int(is_stack)
        outputs = weight.view.outputs[0] if weight.view and weight.view.outputs else first
        inputs = first + 1 if outputs == first else first
        placements["tp"] = Shard(inputs if _ROW_PARALLEL.search(weight.name) else outputs)
    return placements
