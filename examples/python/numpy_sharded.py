"""Fits a linear map with its rows sharded over four ranks, which are threads. Needs only NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from meshmuon import Group, Mesh, Optimizer, Param, Shard

RANKS, STEPS = 4, 60
TARGET = np.random.default_rng(0).standard_normal((64, 96), dtype=np.float32) / 8


def train(mesh: Mesh) -> np.ndarray:
    optimizer = Optimizer([Param("w", TARGET.shape, [Shard(0)])], Group(momentum=0.8), mesh=mesh)
    target = np.split(TARGET, RANKS)[mesh.rank]
    weight = np.zeros_like(target)
    for step in range(STEPS):
        optimizer.step([weight], [weight - target], lr=0.15 * (1 - step / STEPS))
    return weight


def main() -> None:
    with ThreadPoolExecutor(RANKS) as pool:
        weight = np.concatenate(list(pool.map(train, Mesh.threads({"shard": RANKS}))))
    print(f"relative error: {np.linalg.norm(weight - TARGET) / np.linalg.norm(TARGET):.4f}")


if __name__ == "__main__":
    main()
