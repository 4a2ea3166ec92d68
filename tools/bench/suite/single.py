"""Rows for one rank."""

from __future__ import annotations

import statistics

import torch

import meshmuon

from . import peers
from .figures import Figure, times
from .gradients import real_gradients
from .models import GPT2_BLOCK, SMALL_MANY, STEPS, Model, Ours
from .timing import Contender, alternate, race

OURS = "MeshMuon, fp32"
STANDARD = "standard iteration in PyTorch, fp32"
DENSE_GRAM = "dense Gram form in PyTorch, fp32"
NUMPY = "standard iteration in NumPy, fp32"
TORCH_MUON = "torch.optim.Muon, bf16"
SGEMM_SIDE = 2048


def _beside_peers(model: Model, threads: int, rounds: int) -> dict[str, float]:
    contenders: dict[str, Contender] = {
        OURS: Ours(model, meshmuon.Mesh(num_threads=threads)),
        STANDARD: peers.Batched(model, peers.standard),
        DENSE_GRAM: peers.Batched(model, peers.dense_gram),
        "jitted optax, fp32": peers.Optax(model),
        NUMPY: peers.Batched(model, peers.standard_in_numpy),
    }
    if peers.bf16_can_compete():
        contenders[TORCH_MUON] = peers.TorchMuon(model)
    else:
        print("  skipped torch.optim.Muon: bf16 is slow on this CPU; the row torch-muon times it")
    return race(contenders, model.weights, rounds)


def _speedups(
    seconds: dict[str, float],
    *,
    standard: float | None = None,
    gram: float | None = None,
    fastest: float | None = None,
) -> list[Figure]:
    optimizers = min(value for name, value in seconds.items() if name not in (OURS, NUMPY))
    return [
        Figure(
            "over the standard iteration in PyTorch",
            seconds[STANDARD] / seconds[OURS],
            "x",
            standard,
        ),
        Figure(
            "over the dense Gram form in PyTorch", seconds[DENSE_GRAM] / seconds[OURS], "x", gram
        ),
        Figure("over the fastest in PyTorch or JAX", optimizers / seconds[OURS], "x", fastest),
        Figure("over NumPy", seconds[NUMPY] / seconds[OURS], "x"),
    ]


def gpt2_block(threads: int, rounds: int) -> list[Figure]:
    """A whole step on a GPT-2 block's four matrices, beside the peers."""
    seconds = _beside_peers(Model.random(GPT2_BLOCK), threads, rounds)
    return times(seconds) + _speedups(seconds, standard=2.6, gram=1.65)


def gpt2_real(threads: int, rounds: int) -> list[Figure]:
    """`gpt2-block` on a real model's gradients. It downloads the model."""
    model = Model(Model.random(GPT2_BLOCK).weights, real_gradients(1)[0])
    seconds = _beside_peers(model, threads, rounds)
    return times(seconds) + _speedups(seconds)


def small_many(threads: int, rounds: int) -> list[Figure]:
    """A whole step on 512 small matrices, beside the batched peers."""
    seconds = _beside_peers(Model.random(SMALL_MANY), threads, rounds)
    return times(seconds) + _speedups(seconds, fastest=1.8)


def torch_muon(threads: int, rounds: int) -> list[Figure]:
    """`torch.optim.Muon` however slow its bf16 is. It can take minutes, so it runs only by name."""
    figures = []
    for name, shapes in (("gpt2-block", GPT2_BLOCK), ("small-many", SMALL_MANY)):
        model = Model.random(shapes)
        contenders: dict[str, Contender] = {
            f"{name}: {OURS}": Ours(model, meshmuon.Mesh(num_threads=threads)),
            f"{name}: {TORCH_MUON}": peers.TorchMuon(model),
        }
        figures += times(race(contenders, model.weights, rounds))
    return figures


def rate(threads: int, rounds: int) -> list[Figure]:
    """Newton-Schulz's useful arithmetic per second, beside a large sgemm's."""
    ours = Ours(Model.random(GPT2_BLOCK), meshmuon.Mesh(num_threads=threads))
    left, right, product = torch.randn(3, SGEMM_SIDE, SGEMM_SIDE)
    seconds = alternate(
        {
            OURS: ours.step,
            "PyTorch": lambda: torch.mm(left, right, out=product),
            "NumPy": lambda: left.numpy().dot(right.numpy(), out=product.numpy()),
        },
        rounds,
    )
    products = statistics.median(stats.orthogonalize_seconds for stats in ours.stats)
    # The plan's figure counts a restart, which Gaussian gradients never need.
    flops = sum(n * n * (3 * m + (4 * STEPS - 3) * n) for n, m in map(sorted, GPT2_BLOCK))
    own = flops / products / 1e9
    figures = [
        Figure("Newton-Schulz on gpt2-block, one triangle counted", own, "GFLOP/s"),
        Figure("  its share of the step", 100 * products / seconds.pop(OURS), "%"),
    ]
    for name, value in seconds.items():
        sgemm = 2 * SGEMM_SIDE**3 / value / 1e9
        figures.append(Figure(f"sgemm of side {SGEMM_SIDE} in {name}", sgemm, "GFLOP/s"))
    best = 2 * SGEMM_SIDE**3 / min(seconds.values()) / 1e9
    return [
        *figures,
        Figure("Newton-Schulz's share of the best sgemm's", 100 * own / best, "%", 90),
    ]


def layers(threads: int, rounds: int) -> list[Figure]:
    """Time and workspace for ten times the layers."""
    mesh = meshmuon.Mesh(num_threads=threads)
    few, many = (Ours(Model.random(GPT2_BLOCK * count), mesh) for count in (1, 10))
    few.step()
    many.step()
    seconds = alternate({"1 gpt2-block": few.step, "10 gpt2-blocks": many.step}, rounds)
    sizes = [each.optimizer.info.workspace_bytes / 1e6 for each in (few, many)]
    return [
        *times(seconds),
        Figure(
            "ratio of times", seconds["10 gpt2-blocks"] / seconds["1 gpt2-block"], "x", most=10.5
        ),
        Figure("workspace of 1", sizes[0], "MB"),
        Figure("workspace of 10", sizes[1], "MB"),
        Figure("ratio of workspaces", sizes[1] / sizes[0], "x", most=1),
    ]
