"""Rows that run in processes of their own."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from typing import Any

from .figures import Figure, times

RANKS = 2
ALONE = "MeshMuon, 1 process"
OVER_MPI = "MeshMuon, 2 processes over MPI"
FROM_TORCH = "meshmuon.torch.Muon, 2 processes over gloo"
REPEATED = "gather and repeat in PyTorch, 2 processes"

BALANCED = [
    ("llama3-8b", "shard=8"),
    ("llama3-8b", "shard=64"),
    ("moe", "ep=64,shard=16"),
    ("moe", "shard=1024"),
]
LARGEST = [("moe", "ep=64,shard=64"), ("moe", "shard=4096")]


def _json_from(*command: str, **environment: str) -> Any:
    result = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=False
    )
    if result.returncode != 0:
        raise SystemExit(f"`{' '.join(command)}` ended with status {result.returncode}")
    return json.loads(result.stdout[result.stdout.index("{") :])


def fsdp(threads: int, rounds: int) -> list[Figure]:
    """Four GPT-2 blocks under FSDP on two processes, each held to one core."""
    with tempfile.TemporaryDirectory() as folder:
        seconds = _json_from(
            *("mpiexec", "-n", str(RANKS), sys.executable, "-m", f"{__package__}.sharded"),
            *(f"{folder}/rendezvous", str(rounds)),
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS="1",
            OPENBLAS_NUM_THREADS="1",
            MKL_NUM_THREADS="1",
        )
    return [
        *times(seconds),
        Figure("2 processes over 1", seconds[ALONE] / seconds[OVER_MPI], "x", least=1.7),
        Figure(
            "from PyTorch, over repeating the work",
            seconds[REPEATED] / seconds[FROM_TORCH],
            "x",
            least=3.5,
        ),
    ]


def _plan(workload: str, mesh: str) -> Any:
    return _json_from(
        "muon-bench", workload, "--mesh", mesh, "--transport", "plan", "--device", "cuda", "--json"
    )


def scale(threads: int, rounds: int) -> list[Figure]:
    """Load balance, planning time and planning memory on plan-only GPU meshes."""
    figures = []
    for workload, mesh in BALANCED:
        excess = 100 * (_plan(workload, mesh)["imbalance"] - 1)
        figures.append(
            Figure(f"{workload}, {mesh}: busiest rank over the bound", excess, "%", most=5)
        )
    for workload, mesh in LARGEST:
        plans = [_plan(workload, mesh) for _ in range(rounds)]
        seconds = statistics.median(plan["plan_seconds"] for plan in plans)
        memory = max(plan["peak_memory_bytes"] for plan in plans) / 1e6
        figures.append(Figure(f"{workload}, {mesh}: planning time", seconds * 1e3, "ms", most=2000))
        figures.append(Figure(f"{workload}, {mesh}: peak memory", memory, "MB", most=500))
    return figures
