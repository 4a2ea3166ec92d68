"""The matrices that are stepped, what each step must give, and how closely."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ... import Group
from . import reference

# The fp32 bound of docs/accuracy.md.
# In fp16 the limit is the error of the bf16 standard form on the same input.
FP32_LIMIT = 1e-3

# Singular values by their number, from 1. Real gradients are this ill-conditioned.
_SPECTRA: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "1/k": lambda k: 1 / k,
    "1/k^2": lambda k: 1 / k**2,
    "exp(-k/8)": lambda k: np.exp(-k / 8),
    "rank 8": lambda k: 1.0 * (k <= 8),
    "rank 1": lambda k: 1.0 * (k <= 1),
}
_MUON = Group(weight_decay=0.1)


@dataclass(frozen=True)
class Case:
    """A parameter, a gradient for each step, and the fp64 change with its limit by precision."""

    name: str
    group: Group
    weight: np.ndarray
    grads: list[np.ndarray]
    expected: np.ndarray
    limits: dict[str, float]


@dataclass(frozen=True)
class Recipe:
    """A case that has not been computed. Gradients are Gaussian unless `kind` is a spectrum."""

    kind: str
    shape: tuple[int, int]
    group: Group = _MUON
    steps: int = 1
    in_fp16: bool = True

    def make(self, seed: int) -> Case:
        random = np.random.default_rng(seed)
        # Small enough that fp32 weights don't round the update.
        weight = 0.01 * random.standard_normal(self.shape, np.float32)
        grads = [self._gradient(random) for _ in range(self.steps)]
        expected = reference.change(self.group, weight, grads)
        limits = {"fp32": FP32_LIMIT}
        if self.in_fp16:
            in_bf16 = reference.change(self.group, weight, grads, reference.in_bf16)
            limits["fp16"] = reference.error(in_bf16, expected)
        name = f"{self.kind}, {self.shape[0]} x {self.shape[1]}"
        return Case(name, self.group, weight, grads, expected, limits)

    def _gradient(self, random: np.random.Generator) -> np.ndarray:
        if self.kind not in _SPECTRA:
            return random.standard_normal(self.shape, np.float32)
        count = min(self.shape)
        left, right = (np.linalg.qr(random.standard_normal((n, count)))[0] for n in self.shape)
        values = _SPECTRA[self.kind](np.arange(1.0, count + 1))
        return ((left * values) @ right.T).astype(np.float32)


def recipes(on_gpu: bool) -> list[Recipe]:
    """A GPU cuts its products into panels above 2,048 rows, so it also gets two such sides."""
    shapes = [(37, 101), (301, 67), (129, 129), (390, 2311)] + [(2056, 3080)] * on_gpu
    tables = [
        _MUON.replace(coefficients=name, ns_steps=len(rows))
        for name, rows in reference.TABLES.items()
        if name != _MUON.coefficients
    ]
    return [
        *(Recipe(kind, (192, 768)) for kind in ("Gaussian", *_SPECTRA)),
        *(Recipe("Gaussian", shape) for shape in shapes),
        *(
            Recipe(f"{group.coefficients} table", (45, 211), group, in_fp16=False)
            for group in tables
        ),
        Recipe("three steps", (150, 70), steps=3),
        Recipe("AdamW", (50, 33), Group.preset("adamw", weight_decay=0.1), 3, in_fp16=False),
    ]
