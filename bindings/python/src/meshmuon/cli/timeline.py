"""Models when a plan's exchanges and arithmetic happen. Nothing is measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Cost:
    """A bucket's seconds: each exchange on its busiest link, and Newton-Schulz on each rank."""

    name: str
    gather: float
    compute: Sequence[float]
    scatter: float


def simulate(costs: Sequence[Cost], ring_size: int) -> tuple[float, list[dict[str, Any]]]:
    """The step's seconds, and each bucket's intervals.

    Exchanges run one at a time, in the library's order: while bucket i is orthogonalised, bucket
    i - 1 returns and then a later one arrives. An exchange that moves data waits for every rank.
    """
    ahead = max(2, ring_size - 1) if ring_size > 1 else 1
    buckets: list[dict[str, Any]] = [{"name": cost.name} for cost in costs]
    link_free = 0.0
    rank_free = np.zeros(len(costs[0].compute))

    def exchange(index: int, kind: str, ready: float) -> None:
        nonlocal link_free
        seconds = getattr(costs[index], kind)
        start = max(link_free, ready) if seconds else link_free
        link_free = start + seconds
        buckets[index][kind] = [start, link_free]

    for index in range(min(ahead, len(costs))):
        exchange(index, "gather", 0.0)
    for index, cost in enumerate(costs):
        starts = np.maximum(rank_free, buckets[index]["gather"][1])
        rank_free = starts + cost.compute
        buckets[index]["compute"] = np.stack([starts, rank_free], axis=1).tolist()
        exchange(index, "scatter", float(rank_free.max()))
        if index + ahead < len(costs):
            exchange(index + ahead, "gather", float(rank_free.max()))
    return max(link_free, float(rank_free.max())), buckets
