"""How much communication the pipeline hides, on a link that is as slow as the arithmetic."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

import meshmuon

from .figures import Figure, times
from .models import GPT2_BLOCK, Model, Ours
from .timing import alternate

Message = tuple[int, memoryview]

LAYERS = 8


class Link:
    """A full-duplex link between two ranks of this process. Its delay takes no CPU time."""

    def __init__(self) -> None:
        self.seconds_per_byte = 0.0
        self._mail: dict[tuple[int, int], queue.SimpleQueue[Any]] = {}

    def mailbox(self, rank: int, tag: int) -> queue.SimpleQueue[Any]:
        return self._mail.setdefault((rank, tag), queue.SimpleQueue())


class End:
    """One rank's transport. A transfer starts once both ranks have asked for it."""

    def __init__(self, link: Link, rank: int) -> None:
        self._link, self._rank = link, rank
        # The bytes that the link's delay was charged for.
        self.charged = 0

    def exchange(
        self, tag: int, sends: Sequence[Message], receives: Sequence[Message], timeout: float
    ) -> None:
        receipts: queue.SimpleQueue[float] = queue.SimpleQueue()
        for peer, data in sends:
            self._link.mailbox(peer, tag).put((data, receipts))
        arrival = 0.0
        for _, target in receives:
            data, receipt = self._link.mailbox(self._rank, tag).get(timeout=timeout)
            arrival = time.perf_counter() + data.nbytes * self._link.seconds_per_byte
            np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(data, np.uint8))
            receipt.put(arrival)
        for _ in sends:
            arrival = max(arrival, receipts.get(timeout=timeout))
        self.charged += max((data.nbytes for _, data in (*sends, *receives)), default=0)
        time.sleep(max(0, arrival - time.perf_counter()))


def overlap(threads: int, rounds: int) -> list[Figure]:
    """The share of communication that is hidden when it takes as long as the arithmetic."""
    model = Model.random(GPT2_BLOCK * LAYERS)
    link = Link()
    ends = [End(link, rank) for rank in range(2)]

    def create(rank: int) -> Ours:
        mesh = meshmuon.Mesh.from_transport(
            ends[rank], {"shard": 2}, rank=rank, num_threads=max(1, threads // 2)
        )
        return Ours(model, mesh)

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(create, range(2)))

        def stepper(seconds_per_byte: float) -> Callable[[], None]:
            def step() -> None:
                link.seconds_per_byte = seconds_per_byte
                list(pool.map(Ours.step, ranks))

            return step

        ends[0].charged = 0
        stepper(0)()
        charged = ends[0].charged
        _require_unsharded_bits(model, ranks)
        [delay] = alternate({"free": stepper(0)}, rounds).values()
        steps = {
            "step on a free link": stepper(0),
            "step on the slow link": stepper(delay / charged),
        }
        seconds = alternate(dict(steps), rounds)

    free, slow = seconds.values()
    hidden = (free + delay - slow) / delay
    return [
        *times(seconds | {"the slow link's delays in one step": delay}),
        Figure("communication hidden", 100 * hidden, "%", least=80),
    ]


def _require_unsharded_bits(model: Model, ranks: Sequence[Ours]) -> None:
    """Compares the last layer after one step, which is the one that the whole pipeline precedes."""
    count = len(GPT2_BLOCK)
    whole = Ours(Model(model.weights[-count:], model.grads[-count:]), meshmuon.Mesh())
    whole.step()
    shards = zip(*(rank.weights()[-count:] for rank in ranks), strict=True)
    if not all(map(torch.equal, map(torch.cat, shards), whole.weights())):
        raise SystemExit("the step over the slowed link differs from one rank's")
