"""Python's worker. test_interop.py gives the protocol."""

import sys
from pathlib import Path

import numpy as np

from meshmuon import Group, Optimizer, Param

PARAMS = [Param("tall", (37, 11)), Param("wide", (6, 29)), Param("bias", (37,), group=1)]


def read(path):
    parts = np.split(np.fromfile(path, np.float32), np.cumsum([np.prod(p.shape) for p in PARAMS]))
    return [part.reshape(param.shape) for part, param in zip(parts, PARAMS, strict=False)]


def main(inputs, output, first, end, checkpoint=None):
    groups = [Group(lr=0.05, weight_decay=0.1), Group.preset("adamw", lr=0.01)]
    optimizer = Optimizer(PARAMS, groups)
    weights = read(Path(inputs, "weights"))
    if checkpoint is not None:
        optimizer.load(checkpoint, weights)
    for step in range(int(first), int(end)):
        optimizer.step(weights, read(Path(inputs, f"grads{step}")))
    optimizer.save(Path(output, "checkpoint"), weights)
    Path(output, "weights").write_bytes(b"".join(weight.tobytes() for weight in weights))


if __name__ == "__main__":
    main(*sys.argv[1:])
