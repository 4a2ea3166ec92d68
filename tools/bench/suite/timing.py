"""The method: contenders take turns, their first results are compared, and medians are reported."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

Step = Callable[[], object]

# Long enough for a peer's OpenMP threads to stop spinning before the next contender starts.
SETTLE_SECONDS = 0.25
# A contender whose first step takes longer than this, compilation included, is timed only once.
HOPELESS_SECONDS = 10


class Contender(Protocol):
    """An optimizer with its own copy of the model."""

    # How far its update may be from the first contender's, in relative Frobenius norm.
    tolerance: float

    def step(self) -> None: ...

    def weights(self) -> Sequence[torch.Tensor]: ...


def timed(step: Step) -> float:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def alternate(
    steps: dict[str, Step], rounds: int, measure: Callable[[Step], float] = timed
) -> dict[str, float]:
    """Each step's median time."""
    samples = [[measure(step) for step in steps.values()] for _ in range(rounds)]
    return dict(zip(steps, map(statistics.median, zip(*samples, strict=True)), strict=True))


def require_equal(contenders: dict[str, Contender], initial: Sequence[torch.Tensor]) -> None:
    """Holds the change in each contender's matrices to that in the first's."""
    expected = next(iter(contenders.values())).weights()
    for name, contender in contenders.items():
        for found, wanted, start in zip(contender.weights(), expected, initial, strict=True):
            error = float((found - wanted).norm() / (wanted - start).norm())
            if not error <= contender.tolerance:
                raise SystemExit(f"{name}: its update differs by {error:.1e}, so its time is void")


def race(
    contenders: dict[str, Contender], initial: Sequence[torch.Tensor], rounds: int
) -> dict[str, float]:
    """Each contender's median step time, after a first step that warms up and is checked."""
    first = {name: timed(contender.step) for name, contender in contenders.items()}
    require_equal(contenders, initial)
    steps: dict[str, Step] = {
        name: each.step for name, each in contenders.items() if first[name] < HOPELESS_SECONDS
    }
    return first | alternate(steps, rounds)
