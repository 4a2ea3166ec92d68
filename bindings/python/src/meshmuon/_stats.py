"""What a step did."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ._marshal import Arena, Choices, capi, new, read_numbers
from ._plan import read_fields

_OUTCOMES = Choices.with_prefix("the outcome", "MUON_OUTCOME_")


@dataclass(frozen=True, kw_only=True)
class StepStats:
    """What a step did. Times are this rank's; phases overlap, so they need not add up.

    `outcomes` maps each parameter's name to "updated", "no_grad", "partial_grad" (only some of its
    holders had a gradient), "nonfinite" (its gradient was not finite), "overflow" (its state or
    weight would not have been), or "skipped" (because of another parameter).
    """

    skipped: bool
    outcomes: dict[str, str]
    num_updated: int
    num_no_grad: int
    num_partial_grad: int
    num_nonfinite: int
    num_overflow: int = 0
    first_partial_grad: str | None
    grad_norm: float
    num_exchanges: int
    bytes_sent: int
    bytes_received: int
    total_seconds: float
    guard_seconds: float
    pack_seconds: float
    exchange_seconds: float
    orthogonalize_seconds: float
    update_seconds: float


@functools.lru_cache(maxsize=16)
def _all_updated(names: tuple[str, ...]) -> dict[str, str]:
    """The usual outcomes. A dict is copied much sooner than it is made."""
    return dict.fromkeys(names, _OUTCOMES.name(capi.MUON_OUTCOME_UPDATED))


class StatsBuffer:
    """A `muon_step_stats` for the library to fill, with room for each parameter's outcome."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._arena = Arena()
        outcomes = self._arena.numbers("i", bytes(4 * len(names)))
        self._struct = new(capi.muon_step_stats, outcomes=outcomes, num_outcomes=len(names))
        self.address: int = self._struct.address()

    def read(self) -> StepStats:
        struct = self._struct
        if struct.num_updated == len(self._names):
            by_name = _all_updated(self._names).copy()
        else:
            words = map(_OUTCOMES.name, read_numbers("i", struct.outcomes, len(self._names)))
            by_name = dict(zip(self._names, words, strict=True))
        return read_fields(StepStats, struct, skipped=bool(struct.skipped), outcomes=by_name)
