"""Models Llama 3's step on clusters of GPUs, beside other schemes. Nothing here is measured.

`./dev python tools/bench/cluster.py` prints the table of docs/performance.md.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from meshmuon import InvalidArgumentError, Mesh, Optimizer, Param, Replicate, Shard, StridedShard
from meshmuon.cli import peers

WIRE_BYTES = 2
RANKS_PER_NODE = 8
SCHEMES = ("per_replica", "megatron", "dion")


@dataclass(frozen=True)
class Llama:
    name: str
    layers: int
    width: int
    hidden: int

    def layer(self) -> dict[str, tuple[int, int]]:
        square, narrow = (self.width, self.width), (1024, self.width)
        tall, wide = (self.hidden, self.width), (self.width, self.hidden)
        attention = {"q": square, "k": narrow, "v": narrow, "o": square}
        return {**attention, "gate": tall, "up": tall, "down": wide}

    @property
    def result_bytes(self) -> int:
        return WIRE_BYTES * self.layers * sum(r * c for r, c in self.layer().values())

    @property
    def matrix_bytes(self) -> int:
        return WIRE_BYTES * self.width * self.hidden


LLAMA_8B = Llama("8B", 32, 4096, 14336)
LLAMA_70B = Llama("70B", 80, 8192, 28672)


@dataclass(frozen=True)
class Job:
    model: Llama
    replicate: int = 1
    shard: int = 1
    tp: int = 1

    @property
    def axes(self) -> dict[str, int]:
        return {"replicate": self.replicate, "shard": self.shard, "tp": self.tp}

    def mesh(self) -> Mesh:
        return Mesh.plan_only(
            self.axes,
            device="cuda",
            ranks_per_node=RANKS_PER_NODE,
            intra_node_bandwidth=300e9,
            inter_node_bandwidth=50e9,
        )

    def params(self) -> list[Param]:
        by_outputs = [Replicate(), StridedShard(0, self.tp), Shard(0)]
        by_inputs = [Replicate(), Shard(0), Shard(1)]
        return [
            Param(f"{layer}.{name}", shape, by_inputs if name in ("o", "down") else by_outputs)
            for layer in range(self.model.layers)
            for name, shape in self.model.layer().items()
        ]

    def plan(self) -> dict[str, Any]:
        return peers.plan("meshmuon", self.params(), self.mesh())

    def seconds(self, scheme: str = "meshmuon", **options: Any) -> float:
        mesh = self.mesh()
        arguments = peers.SCHEMES[scheme](self.params(), mesh)
        with Optimizer(mesh=mesh, **arguments, **options) as optimizer:
            return optimizer.info.modelled_seconds

    def least_workspace(self) -> int:
        """As the refusal of a smaller cap names it."""
        try:
            self.seconds(max_workspace_bytes=1)
        except InvalidArgumentError as error:
            return int(re.findall(r"minimum is (\d+)", str(error))[0])
        raise AssertionError("a workspace of one byte was accepted")

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.axes.items() if size > 1)


def most_traffic(plan: dict[str, Any]) -> int:
    """The most that any rank sends or receives."""
    return max(int(max(rank["bytes_sent"], rank["bytes_received"])) for rank in plan["ranks"])


def largest_workspace(plan: dict[str, Any]) -> int:
    return max(int(rank["workspace_bytes"]) for rank in plan["ranks"])


TABLE = [
    Job(LLAMA_8B, 8),
    Job(LLAMA_8B, 64),
    Job(LLAMA_8B, 4096),
    Job(LLAMA_8B, 1, 8),
    Job(LLAMA_8B, 1, 64),
    Job(LLAMA_8B, 1, 4096),
    Job(LLAMA_8B, 2, 8),
    Job(LLAMA_8B, 512, 8),
    Job(LLAMA_8B, 64, 8, 8),
    Job(LLAMA_70B, 1, 16),
    Job(LLAMA_70B, 1, 4096),
    Job(LLAMA_70B, 256, 16),
    Job(LLAMA_70B, 64, 64),
    Job(LLAMA_70B, 32, 16, 8),
]


def row(job: Job) -> str:
    plan = job.plan()
    least = job.least_workspace()
    seconds = [plan["modelled_seconds"], *map(job.seconds, SCHEMES)]
    cells = [
        job.model.name,
        f"`{job}`",
        str(max(bucket["replicas"] for bucket in plan["buckets"])),
        *(f"{each * 1e3:.1f}" for each in seconds),
        *(f"{each / 1e9:.2f}" for each in (most_traffic(plan), largest_workspace(plan), least)),
        f"{job.seconds(max_workspace_bytes=2 * least) / seconds[0]:.2f}×",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(*map(row, TABLE), sep="\n")
