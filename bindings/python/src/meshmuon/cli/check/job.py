"""The processes that check together: this one alone, or those of torchrun."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from ... import Mesh
from ..errors import InputError, one_line, require, summary

T = TypeVar("T")

# The library gives up on a rank first, so that its error can still be collected from the others.
TIMEOUT_SECONDS = 90
_JOB_TIMEOUT = timedelta(seconds=2 * TIMEOUT_SECONDS)


class CheckError(Exception):
    """Something kept the check from going on. Every rank raises the same."""


class Job:
    """One process."""

    rank = 0
    size = 1
    local_rank = 0
    process_group: Any = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def broadcast(self, value: T, source: int) -> T:
        return value

    def connect(self, device: str) -> Mesh:
        """A mesh of all the processes."""
        return Mesh(device=device)

    def close(self) -> None:
        """Waits for every rank, since a launcher ends the others when one exits with an error."""

    def attempt(self, work: Callable[[], T]) -> T:
        """This rank's result of work that may fail on any of them."""
        failure = None
        try:
            result = work()
        except Exception as error:  # A broken installation can raise anything.
            failure = one_line(error)
        for rank, message in enumerate(self.gather(failure)):
            if message is not None:
                raise CheckError(f"rank {rank}: {message}" if self.size > 1 else message)
        return result


class TorchrunJob(Job):
    """Results travel over gloo, so that they arrive even if the GPUs or NCCL don't work."""

    def __init__(self) -> None:
        self._torch = require("torch", "torch", "a check on several ranks")
        self._dist = self._torch.distributed
        self._together(self._dist.init_process_group, "gloo", timeout=_JOB_TIMEOUT)
        self.rank, self.size = self._dist.get_rank(), self._dist.get_world_size()
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.process_group = self._dist.group.WORLD

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        self._together(self._dist.all_gather_object, values, value)
        return values

    def broadcast(self, value: T, source: int) -> T:
        values = [value]
        self._together(self._dist.broadcast_object_list, values, source)
        return values[0]

    def connect(self, device: str) -> Mesh:
        """Connects as `meshmuon.torch.Muon` does in training."""
        from ...torch._connect import connect

        ranks = tuple(range(self.size))
        return connect(ranks, self._torch.device(device), timeout=TIMEOUT_SECONDS)

    def close(self) -> None:
        self.gather(None)
        self._dist.destroy_process_group()

    @staticmethod
    def _together(call: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        try:
            call(*arguments, **options)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"the ranks cannot reach each other: {summary(error)}") from None


def join() -> Job:
    """A cluster may set WORLD_SIZE in every shell, but only a launcher sets LOCAL_RANK."""
    launched = "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return TorchrunJob() if launched else Job()
