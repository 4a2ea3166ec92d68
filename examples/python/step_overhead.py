"""Measures what Python adds to a step of many small parameters.

Each round times a whole `step()`, and then the bare C call on the same tensors, described
beforehand. The overhead is the median of the differences. The clock is the process's CPU time, so
other work on the machine counts for little.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import meshmuon
from meshmuon import _capi  # type: ignore[attr-defined]
from meshmuon.torch import Muon


def seconds(call: Callable[[], Any]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def compare(label: str, step: Callable[[], Any], optimizer: Any, arrays: Any, rounds: int) -> None:
    desc, _borrowed = optimizer._describe_step(**arrays)
    bare = lambda: _capi.muon_optimizer_step(optimizer._handle, desc, None)  # noqa: E731
    pairs = [(seconds(step), seconds(bare)) for _ in range(rounds)]
    library = statistics.median(bare for _, bare in pairs)
    added = statistics.median(whole - bare for whole, bare in pairs)
    print(f"{label:<28}{library * 1e3:>12.2f}{added * 1e3:>12.2f}")


def measure_numpy(count: int, rounds: int) -> None:
    optimizer = meshmuon.Optimizer(
        [meshmuon.Param(f"w{index}", (4, 8)) for index in range(count)],
        mesh=meshmuon.Mesh(num_threads=1),
    )
    arrays: Any = {role: list(np.ones((count, 4, 8), np.float32)) for role in ("weights", "grads")}
    compare("Optimizer, NumPy", lambda: optimizer.step(**arrays), optimizer, arrays, rounds)


def measure_torch(label: str, place: Callable[[Any], Any], count: int, rounds: int) -> None:
    """A third of the parameters are AdamW's, as in a transformer."""
    params = [torch.nn.Parameter(place(torch.randn(4, 8))) for _ in range(count)]
    for param in params:
        param.grad = place(torch.randn(4, 8))
    cut = count // 3
    optimizer = Muon([{"params": params[cut:]}, {"params": params[:cut], "algorithm": "adamw"}])
    optimizer.step()
    [engine] = optimizer._planner.engines
    compare(
        label, optimizer.step, engine.optimizer, engine.gather(optimizer.state, {}).arrays, rounds
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--params", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=300)
    arguments = parser.parse_args()
    sizes = arguments.params, arguments.rounds
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))

    print(f"{f'{arguments.params} parameters':<28}{'library ms':>12}{'Python ms':>12}")
    measure_numpy(*sizes)
    measure_torch("Muon, plain tensors", lambda tensor: tensor, *sizes)
    measure_torch("Muon, DTensors", lambda x: distribute_tensor(x, mesh, [Shard(0)]), *sizes)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
