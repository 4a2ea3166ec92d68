"""Meshes over ranks of `torch.distributed`.

Each has connections of its own, so that its traffic never interleaves with the model's, and its
failure leaves the model's process groups as they were. Only the ranks in it take part in making it.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._callbacks import Message
from .._marshal import milliseconds
from ..errors import PeerTimeoutError, TransportError
from ..mesh import Mesh, nccl_unique_id

DEFAULT_TIMEOUT = 600.0
_UNUSED_TAG = 1 << 30
_POLL_SECONDS = 0.01

# How many meshes this process has made over each set of ranks. Its peers count alike.
_made: collections.Counter[tuple[int, ...]] = collections.Counter()


def connect(
    ranks: Sequence[int], device: torch.device | str = "cpu", *, timeout: float | None = None
) -> Mesh:
    """A mesh with one axis, "ranks", over these global ranks in this order. Collective over them.

    CPU ranks talk through gloo, and GPUs through NCCL. A single rank needs no process group.
    """
    device, ranks = torch.device(device), tuple(ranks)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"parameters must be on the CPU or on CUDA, but some are on {device}")
    seconds = milliseconds(timeout) / 1000 or DEFAULT_TIMEOUT
    options: dict[str, Any] = {
        "device": "cpu" if device.type == "cpu" else device,
        "num_threads": torch.get_num_threads(),
        "timeout": seconds,
    }
    axes = {"ranks": max(len(ranks), 1)}
    if len(ranks) <= 1:
        return Mesh(axes, **options)
    if dist.get_rank() not in ranks:
        raise ValueError(f"this is rank {dist.get_rank()}, which is not among {list(ranks)}")

    rank = ranks.index(dist.get_rank())
    store = _private_store(ranks)
    if device.type == "cuda" and rank == 0:
        store.set("nccl_id", nccl_unique_id())
    try:
        _meet(store, ranks, seconds)
        if device.type == "cuda":
            unique_id = store.get("nccl_id")
        else:
            group = dist.ProcessGroupGloo(store, rank, len(ranks), timedelta(seconds=seconds))
    except PeerTimeoutError:
        raise
    except RuntimeError as error:
        raise TransportError(f"could not connect to ranks {list(ranks)}: {error}") from error
    if device.type == "cuda":
        return Mesh.from_nccl(axes, rank=rank, unique_id=unique_id, **options)
    return Mesh.from_transport(GlooTransport(group, ranks), axes, rank=rank, **options)


def _private_store(ranks: tuple[int, ...]) -> Any:
    _made[ranks] += 1
    digest = hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
    # An elastic launcher's store outlives the ranks that it restarts.
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"meshmuon/{restart}/{digest}/{_made[ranks]}"
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def _meet(store: Any, ranks: tuple[int, ...], seconds: float) -> None:
    """Waits for every rank here, where Ctrl-C works and a missing one can be named."""
    store.set(f"here/{dist.get_rank()}", "")
    store.add("arrived", 1)
    deadline = time.monotonic() + seconds
    pause = _POLL_SECONDS
    while store.add("arrived", 0) < len(ranks):
        if time.monotonic() > deadline:
            missing = [rank for rank in ranks if not store.check([f"here/{rank}"])]
            raise PeerTimeoutError(
                f"ranks {missing} did not reach the optimizer's first step within {seconds:g} s; "
                f"each of ranks {list(ranks)} must call it"
            )
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)


class GlooTransport:
    """Exchanges over a gloo group that nothing else uses. `ranks` name its members in messages."""

    def __init__(self, group: Any, ranks: Sequence[int]) -> None:
        self._group = group
        self._ranks = ranks

    def exchange(
        self, tag: int, sends: Sequence[Message], receives: Sequence[Message], timeout: float
    ) -> None:
        deadline = time.monotonic() + timeout
        transfers = []
        peer = 0
        try:
            for start, messages in ((self._group.recv, receives), (self._group.send, sends)):
                for peer, memory in messages:
                    tensor = torch.frombuffer(memory, dtype=torch.uint8)
                    transfers.append((peer, start([tensor], peer, tag)))
            for peer, transfer in transfers:  # noqa: B007 (the handler names the peer)
                transfer.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))
        except BaseException as error:
            self.abort()  # The other transfers would go on using the memory.
            if not isinstance(error, RuntimeError):
                raise
            who = f"global rank {self._ranks[peer]}"
            if time.monotonic() >= deadline - _POLL_SECONDS:
                raise TimeoutError(f"{who} did not answer within {timeout:g} s") from error
            raise ConnectionError(f"the connection to {who} is lost: {error}") from error

    def abort(self) -> None:
        """Gloo has no call for this, but it closes all of a group's connections on any timeout."""
        for peer in range(self._group.size()):
            if peer != self._group.rank():
                with contextlib.suppress(RuntimeError):
                    nothing = [torch.empty(1, dtype=torch.uint8, device="cpu")]
                    self._group.recv(nothing, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
