"""Work in flight: steps, and the collectives of buckets."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ._arrays import Arrays
from ._errors import MuonError
from ._handle import SLICE_MS, Handle, Owner
from ._marshal import Arena, Choices, capi, new, read_numbers
from ._plan import read_fields

if TYPE_CHECKING:
    from ._bucket import Bucket
    from ._optimizer import Optimizer

_OUTCOMES = Choices.with_prefix("the outcome", "MUON_OUTCOME_")


@dataclass(frozen=True, kw_only=True)
class StepStats:
    """What a step did. Times are this rank's; phases overlap, so they need not add up.

    `outcomes` maps each parameter's name to "updated", "no_grad", "partial_grad" (only some of its
    holders had a gradient), "nonfinite", or "skipped" (because of another parameter).
    """

    skipped: bool
    outcomes: dict[str, str]
    num_updated: int
    num_no_grad: int
    num_partial_grad: int
    num_nonfinite: int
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


class _Pending(Handle):
    """Work that borrows arrays until it is done. Closing it before then aborts it."""

    def _query(self, timeout_ms: int) -> bool:
        raise NotImplementedError

    def done(self, timeout: float = 0.0) -> bool:
        """Whether it is done, after waiting up to `timeout` seconds. Raises if it failed."""
        deadline = time.monotonic() + timeout
        while True:
            left_ms = max(0.0, deadline - time.monotonic()) * 1000
            if self._query(math.ceil(min(left_ms, SLICE_MS))):
                self._handle.borrowed.clear()
                return True
            if left_ms <= SLICE_MS:
                return False


class Request(_Pending):
    """An unshard or a reduction in flight, from `Bucket.unshard` or `Bucket.reduce`."""

    def __init__(self, pointer: Any, table: Any) -> None:
        self._owner = Owner(pointer, capi.muon_request_destroy)
        self._owner.borrowed.append(table)

    def wait(self) -> None:
        """Blocks until it is done. After Ctrl-C it goes on, and can be waited for again."""
        self.done(math.inf)

    def _query(self, timeout_ms: int) -> bool:
        return bool(capi.muon_request_query(self._handle, timeout_ms))


class Step(_Pending):
    """One optimizer step in flight, from `Optimizer.begin`."""

    def __init__(self, optimizer: Optimizer, desc: Any, table: Any) -> None:
        self._optimizer = optimizer  # Its mesh keeps the log function alive.
        self._borrower = optimizer._borrower
        self._stream = desc.stream
        early = desc.flags & capi.MUON_STEP_EARLY
        self._awaited = set(range(optimizer.info.num_buckets)) if early else set()
        self._owner = Owner(capi.muon_step_begin(optimizer._handle, desc), capi.muon_step_destroy)
        self._owner.borrowed.append(table)

    def submit(
        self,
        bucket: Bucket,
        weights: Arrays | None = None,
        grads: Arrays | None = None,
        *,
        momenta: Arrays | None = None,
        variances: Arrays | None = None,
        masters: Arrays | None = None,
        updates: Arrays | None = None,
        logits: Arrays | None = None,
    ) -> None:
        """Hands a bucket to an early step, once its gradients are ready. Never blocks."""
        try:
            table = self._borrower.borrow_for_step(
                self._stream,
                weights=weights,
                grads=grads,
                momenta=momenta,
                variances=variances,
                masters=masters,
                updates=updates,
                logits=logits,
            )
        except Exception:
            # The other ranks wait for this bucket, so it goes in, as input that is refused.
            with contextlib.suppress(MuonError):
                capi.muon_step_submit(self._handle, bucket._handle, None, -1)
            self._awaited.discard(bucket.index)
            raise
        self._handle.borrowed.append(table)
        capi.muon_step_submit(self._handle, bucket._handle, table.tensors(), table.size())
        self._awaited.discard(bucket.index)

    def wait(self) -> StepStats:
        """Blocks until it is done. After Ctrl-C it goes on, and can be waited for again."""
        if self._awaited:
            capi.muon_step_wait(self._handle)  # It names the bucket that is missing.
        self.done(math.inf)

        arena = Arena()
        count = len(self._borrower.names)
        outcomes = arena.numbers("i", bytes(4 * count))
        stats = new(capi.muon_step_stats, outcomes=outcomes, num_outcomes=count)
        capi.muon_step_get_stats(self._handle, stats)
        words = map(_OUTCOMES.name, read_numbers("i", outcomes, count))
        by_name = dict(zip(self._borrower.names, words, strict=True))
        return read_fields(StepStats, stats, skipped=bool(stats.skipped), outcomes=by_name)

    def _query(self, timeout_ms: int) -> bool:
        return bool(capi.muon_step_query(self._handle, timeout_ms))
