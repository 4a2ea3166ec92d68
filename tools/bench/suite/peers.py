"""The other ways to take a Muon step, each written to be as fast as its library allows."""

from __future__ import annotations

import math
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .models import DECAY, EPS, LR, MOMENTUM, STEPS, A, B, C, Model, Shape

Iteration = Callable[[torch.Tensor], torch.Tensor]


def standard(x: torch.Tensor) -> torch.Tensor:
    """Newton-Schulz on a normalised batch of wide matrices."""
    for _ in range(STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x


def dense_gram(x: torch.Tensor) -> torch.Tensor:
    """The Gram form without a restart, which is its cheapest. Square matrices gain nothing."""
    if x.shape[-2] == x.shape[-1]:
        return standard(x)
    r = x @ x.mT
    z = torch.baddbmm(r, r, r, beta=B, alpha=C)
    q = z + A * torch.eye(z.shape[-1])
    for _ in range(STEPS - 1):
        s = torch.baddbmm(r, r, z, beta=A)
        r = torch.baddbmm(s, z, s, beta=A)
        z = torch.baddbmm(r, r, r, beta=B, alpha=C)
        q = torch.baddbmm(q, q, z, beta=A)
    return q @ x


def standard_in_numpy(batch: torch.Tensor) -> torch.Tensor:
    """As `standard`, on NumPy's BLAS, which computes one triangle of a product X Xᵀ."""
    x = batch.numpy()
    for _ in range(STEPS):
        gram = x @ x.mT
        polynomial = gram @ gram.mT
        polynomial *= C
        polynomial += B * gram
        np.einsum("...ii->...i", polynomial)[...] += A
        x = polynomial @ x
    return torch.from_numpy(x)


def orthogonalize(batch: torch.Tensor, iteration: Iteration) -> torch.Tensor:
    tall = batch.shape[-2] > batch.shape[-1]
    x = batch / batch.norm(dim=(-2, -1), keepdim=True).clamp(min=EPS)
    return iteration(x.mT).mT if tall else iteration(x)


def direction_of(grad: torch.Tensor, momentum: torch.Tensor) -> torch.Tensor:
    momentum.lerp_(grad, 1 - MOMENTUM)
    return grad.lerp(momentum, MOMENTUM)


def apply_update(weight: torch.Tensor, update: torch.Tensor, shape: Sequence[int]) -> None:
    weight.mul_(1 - LR * DECAY).add_(update, alpha=-LR * math.sqrt(max(1, shape[-2] / shape[-1])))


class Stacks:
    """The matrices of each shape as one tensor, so that a peer can batch them at no cost."""

    def __init__(self, model: Model) -> None:
        self._places: dict[Shape, list[int]] = {}
        for index, weight in enumerate(model.weights):
            self._places.setdefault(tuple(weight.shape), []).append(index)

    def stack(self, matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [torch.stack([matrices[i] for i in places]) for places in self._places.values()]

    def unstack(self, stacks: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        places = [index for places in self._places.values() for index in places]
        matrices = dict(zip(places, (each for stack in stacks for each in stack), strict=True))
        return [matrices[index] for index in range(len(places))]


class Batched:
    """A whole fp32 step around one of the iterations above."""

    tolerance = 1e-3

    def __init__(self, model: Model, iteration: Iteration) -> None:
        self._iteration = iteration
        self._stacks = Stacks(model)
        self._weights = self._stacks.stack(model.weights)
        self._grads = self._stacks.stack(model.grads)
        self._momenta = [torch.zeros_like(grad) for grad in self._grads]

    def step(self) -> None:
        for weight, grad, momentum in zip(self._weights, self._grads, self._momenta, strict=True):
            update = orthogonalize(direction_of(grad, momentum), self._iteration)
            apply_update(weight, update, weight.shape)

    def weights(self) -> Sequence[torch.Tensor]:
        return self._stacks.unstack(self._weights)


def bf16_can_compete() -> bool:
    """Without instructions for it, PyTorch's bf16 product is tens of times slower than fp32."""

    def seconds(dtype: torch.dtype) -> float:
        square = torch.ones(512, 512, dtype=dtype)
        return min(timeit.repeat(lambda: square @ square, number=1, repeat=3))

    return seconds(torch.bfloat16) < 4 * seconds(torch.float32)


class TorchMuon:
    """`torch.optim.Muon`, which iterates in bf16."""

    tolerance = 5e-2

    def __init__(self, model: Model) -> None:
        self._weights = [weight.clone() for weight in model.weights]
        for weight, grad in zip(self._weights, model.grads, strict=True):
            weight.grad = grad
        self._optimizer = torch.optim.Muon(self._weights, lr=LR, weight_decay=DECAY)

    def step(self) -> None:
        self._optimizer.step()

    def weights(self) -> Sequence[torch.Tensor]:
        return self._weights


class Optax:
    """`optax.contrib.muon` in one jitted fp32 step that reuses its buffers.

    Its momentum is bias-corrected, which under a constant gradient only scales what is normalised.
    """

    tolerance = 1e-3

    def __init__(self, model: Model) -> None:
        import jax
        import optax

        self._stacks = Stacks(model)
        self._weights, self._grads = (
            [jax.numpy.array(stack.numpy()) for stack in self._stacks.stack(tensors)]
            for tensors in (model.weights, model.grads)
        )
        axes = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)
        muon = optax.contrib.muon(
            LR, weight_decay=DECAY, muon_weight_dimension_numbers=[axes] * len(self._weights)
        )

        def step(weights: Any, state: Any, grads: Any) -> Any:
            updates, state = muon.update(grads, state, weights)
            return optax.apply_updates(weights, updates), state

        self._state = muon.init(self._weights)
        self._step = jax.jit(step, donate_argnums=(0, 1))
        self._wait = jax.block_until_ready

    def step(self) -> None:
        self._weights, self._state = self._wait(self._step(self._weights, self._state, self._grads))

    def weights(self) -> Sequence[torch.Tensor]:
        return self._stacks.unstack([torch.from_numpy(np.array(each)) for each in self._weights])
