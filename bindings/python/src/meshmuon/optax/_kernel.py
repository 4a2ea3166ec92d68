"""Newton-Schulz as an XLA custom call into libmuon."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from .._marshal import Choices, dtype_value
from ._calls import orthogonalize

Rows = tuple[tuple[float, ...], ...]

PRECONDITIONINGS = Choices.with_prefix("preconditioning", "MUON_PRECONDITION_")
# A traced step count picks among this many compiled calls.
MAX_TRACED_STEPS = 16

# optax does not pass its eps on to the AOL and Schatten steps, which use this one.
_GRAM_EPS = 1e-8
_SMALLEST_TRACED_EPS = 1e-20


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


@dataclass(frozen=True)
class NewtonSchulz:
    """Orthogonalises the matrices in an array's last two axes.

    It goes through `rows` `steps` times. `steps` and `eps` may be traced, as they are under
    `optax.inject_hyperparams`.
    """

    rows: Rows
    steps: Any
    eps: Any
    preconditioning: str
    precision: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"Muon needs real floating-point arrays, but one is {x.dtype}")
        dtype = x.dtype
        if dtype not in (jnp.bfloat16, jnp.float16):
            x = x.astype(jnp.float32)
        eps = _GRAM_EPS if self.preconditioning in ("aol", "schatten") else self.eps
        if is_traced(eps):
            # The call's options are constants, but x / (|x| + eps) = (x / eps) / (|x / eps| + 1).
            x, eps = x.astype(jnp.float32) / jnp.maximum(eps, _SMALLEST_TRACED_EPS), 1.0

        if not is_traced(self.steps):
            return self._call(self.rows * int(self.steps), float(eps), x).astype(dtype)
        counts = range(1, MAX_TRACED_STEPS + 1)
        calls = [functools.partial(self._call, self.rows * count, float(eps)) for count in counts]
        out_of_range = functools.partial(jnp.full_like, fill_value=jnp.nan)
        return jax.lax.switch(self.steps, [out_of_range, *calls, out_of_range], x).astype(dtype)

    def _call(self, rows: Rows, eps: float, x: jax.Array) -> jax.Array:
        settings = (dtype_value(self.precision), PRECONDITIONINGS(self.preconditioning), eps)
        return orthogonalize(x, (*settings, *itertools.chain(*rows)))
