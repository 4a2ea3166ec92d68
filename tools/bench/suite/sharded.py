"""One rank of the FSDP row. Rank 0 prints the median times as JSON.

Usage: mpiexec -n 2 python -m tools.bench.suite.sharded RENDEZVOUS_FILE ROUNDS
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import meshmuon
import meshmuon.torch

from . import peers
from .models import DECAY, GPT2_BLOCK, LR, Model, Ours
from .processes import ALONE, FROM_TORCH, OVER_MPI, RANKS, REPEATED
from .timing import Contender, Step, alternate, require_equal


def _distribute(shards: Sequence[torch.Tensor], mesh: DeviceMesh) -> list[DTensor]:
    return [DTensor.from_local(shard.clone(), mesh, [Shard(0)]) for shard in shards]


class FromTorch:
    """`meshmuon.torch.Muon` on DTensors."""

    tolerance = 1e-3

    def __init__(self, shard: Model, mesh: DeviceMesh) -> None:
        self._weights = _distribute(shard.weights, mesh)
        for weight, grad in zip(self._weights, _distribute(shard.grads, mesh), strict=True):
            weight.grad = grad
        self._optimizer = meshmuon.torch.Muon(self._weights, lr=LR, weight_decay=DECAY)

    def step(self) -> None:
        self._optimizer.step()

    def weights(self) -> Sequence[torch.Tensor]:
        return [weight.to_local() for weight in self._weights]


class Repeated:
    """Every rank gathers every matrix, orthogonalises it, and keeps its own rows."""

    tolerance = 1e-3

    def __init__(self, shard: Model) -> None:
        self._weights = [weight.clone() for weight in shard.weights]
        self._grads = shard.grads
        self._momenta = [torch.zeros_like(grad) for grad in self._grads]

    def step(self) -> None:
        for weight, grad, momentum in zip(self._weights, self._grads, self._momenta, strict=True):
            whole = grad.new_empty(1, RANKS * grad.shape[0], grad.shape[1])
            dist.all_gather(list(whole[0].chunk(RANKS)), peers.direction_of(grad, momentum))
            update = peers.orthogonalize(whole, peers.standard)[0]
            peers.apply_update(weight, update.chunk(RANKS)[dist.get_rank()], update.shape)

    def weights(self) -> Sequence[torch.Tensor]:
        return self._weights


def _timed_together(step: Step) -> float:
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - start


def _bind_to_core(rank: int) -> None:
    """Holds all this process's threads to one core, those that communicate included."""
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {cores[rank % len(cores)]})


def main(rendezvous: str, rounds: int) -> None:
    torch.set_num_threads(1)
    mesh = meshmuon.Mesh.from_mpi(axes={"shard": RANKS}, num_threads=1)
    _bind_to_core(mesh.rank)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=mesh.rank, world_size=RANKS)
    model = Model.random(GPT2_BLOCK * 4)
    shard = model.shard(mesh.rank, RANKS)
    contenders: dict[str, Contender] = {
        OVER_MPI: Ours(model, mesh),
        FROM_TORCH: FromTorch(shard, init_device_mesh("cpu", (RANKS,))),
        REPEATED: Repeated(shard),
    }
    alone = Ours(model, meshmuon.Mesh(num_threads=1)) if mesh.rank == 0 else None
    steps: dict[str, Step] = {ALONE: alone.step if alone else lambda: None}
    steps |= {name: contender.step for name, contender in contenders.items()}

    # There is no warm-up, for these steps are long: the median ignores a slow first one.
    seconds = alternate(steps, rounds, _timed_together)
    require_equal(contenders, shard.weights)
    if alone:
        rows = (weight.chunk(RANKS)[0] for weight in alone.weights())
        if not all(map(torch.equal, rows, contenders[OVER_MPI].weights())):
            raise SystemExit("two processes and one differ in their bits")
        print(json.dumps(seconds))
    del contenders, steps
    dist.destroy_process_group()
    mesh.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
