"""The gradient transformation."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonState

from .._groups import Group, Table
from .._marshal import capi, dtype_value
from ._kernel import PRECONDITIONINGS, NewtonSchulz, is_traced
from ._layout import Layout, rules_for
from ._moments import with_moments
from ._neurons import NorMuonState, normalize, zero_variance
from ._skipping import skipping_overflows
from ._stacks import orthogonalize
from ._trees import entries, is_function, spread, unboxed

# optax's names for the library's tables, and the shapes that they have in its state.
_TABLES: dict[str, tuple[Table, tuple[int, ...]]] = {
    "standard": ("jordan", (3,)),
    "dion": ("quintic", (5, 3)),
}


def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Any = (3.4445, -4.7750, 2.0315),
    ns_steps: Any = 5,
    beta: Any = 0.95,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Any = 0.9,
    adam_b2: Any = 0.999,
    adam_eps_root: Any = 0.0,
    adam_weight_decay: Any = 0.0,
    adam_learning_rate: Any = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Any = None,
    use_all_to_all: bool = True,
    precision: Any = None,
    normuon_beta2: Any = None,
    normuon_eps: Any = 1e-8,
    cautious_weight_decay: bool = False,
) -> optax.GradientTransformation:
    """Muon, with the arguments, state and results of `optax.contrib.muon`, and more options.

    Args:
        use_all_to_all: For sharded leaves (see `shard_dimension_numbers`): give each matrix to one
            device. Otherwise every device gathers the matrices that it holds a part of.
        precision: Newton-Schulz's dtype. By default fp32 on the CPU and fp16 on CUDA.
        normuon_beta2: Makes it NorMuon, whose variance for each output neuron has this decay.
        normuon_eps: Is added to the root of that variance.
        cautious_weight_decay: Spare the elements that the update moves away from zero, AdamW's too.
    """
    table = _table(ns_coeffs, ns_steps)
    PRECONDITIONINGS(preconditioning)
    dtype_value(precision)
    if isinstance(normuon_beta2, (int, float)) and not 0 <= normuon_beta2 < 1:
        raise ValueError(f"normuon_beta2 is {normuon_beta2}; it must be at least 0 and below 1")
    rows = tuple(map(tuple, table.reshape(-1, 3).tolist()))
    kernel = NewtonSchulz(rows, ns_steps if table.ndim == 1 else 1, eps, preconditioning, precision)

    def labels(params: Any) -> Any:
        rules = rules_for(muon_weight_dimension_numbers, params)
        return jax.tree.structure(params).unflatten("adam" if r is None else "muon" for r in rules)

    def layouts(masked: Any) -> list[Layout]:
        rules = rules_for(muon_weight_dimension_numbers, masked)
        each = zip(entries(masked), rules, strict=True)
        return [Layout.of(entry.name, entry.leaf, rule) for entry, rule in each]

    def direction(inputs: Any, stored: tuple[Any, Any]) -> Any:
        sent = jax.tree.map(_as_sent, inputs, *stored)
        leaves, structure = jax.tree.flatten(sent)
        found = layouts(sent)
        results = structure.unflatten(orthogonalize(leaves, found, kernel, use_all_to_all))
        results = optax.tree.cast_like(results, inputs)
        if adaptive:  # optax takes this product over a whole leaf, not over each of its matrices.
            each = zip(found, jax.tree.leaves(inputs), jax.tree.leaves(results), strict=True)
            return structure.unflatten(layout.by_chunk(jnp.sum, x * y) * y for layout, x, y in each)
        return results

    def scale(updates: Any, params: Any) -> Any:
        leaves, structure = jax.tree.flatten(updates)
        factors = [_scale_of(layout, consistent_rms) for layout in layouts(updates)]
        return structure.unflatten(f * leaf for f, leaf in zip(factors, leaves, strict=True))

    def decay(rate: Any, mask: Any = None) -> optax.GradientTransformation:
        transform = optax.add_decayed_weights(rate, mask)
        return _cautious(transform) if cautious_weight_decay else transform

    moments = _momentum(direction, table, beta, nesterov)
    if normuon_beta2 is not None:
        moments = _by_neuron(moments, layouts, normuon_beta2, normuon_eps)
    matrices = optax.chain(
        moments,
        optax.stateless(scale),
        decay(weight_decay, _by_path(weight_decay_mask)),
        optax.scale_by_learning_rate(learning_rate),
    )
    others = optax.chain(
        optax.scale_by_adam(adam_b1, adam_b2, eps, adam_eps_root, nesterov=nesterov),
        decay(adam_weight_decay),
        optax.scale_by_learning_rate(
            learning_rate if adam_learning_rate is None else adam_learning_rate
        ),
    )
    kept = ("mu",) if normuon_beta2 is None else ("mu", "nu")
    decays = {"mu": adam_b1, "nu": adam_b2}
    parts = {
        "muon": skipping_overflows(with_moments(matrices, {"mu": beta}, mu_dtype), kept),
        "adam": skipping_overflows(with_moments(others, decays, mu_dtype), decays),
    }
    return optax.partition(parts, labels)


def _table(coefficients: Any, steps: Any) -> np.ndarray:
    """One row (a, b, c) to repeat, or a row for each step."""
    if isinstance(coefficients, str):
        if coefficients not in _TABLES:
            raise ValueError(f"ns_coeffs is {coefficients!r}; the presets are {list(_TABLES)}")
        name, shape = _TABLES[coefficients]
        rows = Group(coefficients=name, ns_steps=math.prod(shape) // 3).expand_coefficients()
        coefficients = np.reshape(rows, shape)
    if any(map(is_traced, jax.tree.leaves(coefficients))):
        raise TypeError("ns_coeffs must be constant: give tuples, or name it in static_args")
    table = np.asarray(coefficients, dtype=np.float64)
    if table.ndim not in (1, 2) or table.shape[-1] != 3:
        raise ValueError(f"ns_coeffs must have shape (3,) or (n, 3), but has {table.shape}")
    if is_traced(steps):
        return table
    if not 1 <= steps <= capi.MUON_MAX_NS_STEPS:
        raise ValueError(f"ns_steps is {steps}; it must be 1 to {capi.MUON_MAX_NS_STEPS}")
    if table.ndim == 2 and len(table) > steps:
        raise ValueError(f"ns_coeffs has {len(table)} rows, one a step, but ns_steps is {steps}")
    return table


def _by_path(mask: Any) -> Any:
    """Makes a mask that is a tree fit the parameters, whichever of the two has flax's boxes."""
    if mask is None or is_function(mask):
        return mask
    return lambda tree: jax.tree.structure(tree).unflatten(spread("weight_decay_mask", mask, tree))


def _scale_of(layout: Layout, consistent_rms: Any) -> Any:
    if consistent_rms is None:
        return math.sqrt(max(1, layout.fan_out / max(layout.fan_in, 1)))
    return consistent_rms * math.sqrt(max(layout.fan_in, layout.fan_out))


def _as_sent(x: jax.Array, grad: jax.Array, momentum: jax.Array) -> jax.Array:
    """Newton-Schulz's input travels in bf16 if it was made of nothing finer."""
    return x.astype(jnp.bfloat16) if grad.dtype == momentum.dtype == jnp.bfloat16 else x


def _momentum(
    direction: Callable[[Any, Any], Any], table: np.ndarray, beta: Any, nesterov: bool
) -> optax.GradientTransformationExtraArgs:
    """Bias-corrected momentum, passed through `direction`."""

    def init(params: Any) -> MuonState:
        zeros = optax.tree.zeros_like(params)
        return MuonState(jnp.zeros([], jnp.int32), zeros, jnp.asarray(table.tolist()))

    def update(grads: Any, state: MuonState, params: Any, stored: Any) -> tuple[Any, MuonState]:
        count = optax.safe_increment(state.count)
        momentum = optax.tree.update_moment(grads, state.mu, beta, 1)
        horizon = optax.safe_increment(count) if nesterov else count
        # As factors: XLA would store each quotient of whole leaves before it stacks them.
        past = optax.tree.bias_correction(jnp.float32(beta if nesterov else 1), beta, horizon)
        recent = optax.tree.bias_correction(jnp.float32(1 - beta if nesterov else 0), beta, count)
        inputs = jax.tree.map(lambda m, g: past * m + recent * g, momentum, grads)
        return direction(inputs, stored), state._replace(count=count, mu=momentum)

    return optax.GradientTransformationExtraArgs(init, update)


def _by_neuron(
    inner: optax.GradientTransformationExtraArgs,
    layouts: Callable[[Any], list[Layout]],
    beta2: Any,
    eps: Any,
) -> optax.GradientTransformationExtraArgs:
    """NorMuon around `inner`, whose state gains the variance."""

    def init(params: Any) -> NorMuonState:
        # A box would have flax shard the variance like its leaf, along axes of size 1.
        leaves, structure = jax.tree.flatten(unboxed(params))
        variances = structure.unflatten(map(zero_variance, leaves, layouts(params)))
        count, momentum, table = inner.init(params)
        return NorMuonState(count, momentum, table, variances)

    def update(grads: Any, state: Any, params: Any, stored: Any) -> tuple[Any, NorMuonState]:
        if not hasattr(state, "nu"):
            raise ValueError(
                "normuon_beta2 is set, but the state is plain Muon's and has no variance for the "
                "neurons; make the state with this optimizer's init, or leave normuon_beta2 out"
            )
        results, state = inner.update(grads, state, params, stored=stored)
        leaves, structure = jax.tree.flatten(results)
        each = zip(leaves, jax.tree.leaves(state.nu), layouts(results), strict=True)
        pairs = [normalize(*given, beta2, eps) for given in each]
        variances = jax.tree.structure(state.nu).unflatten(pair[1] for pair in pairs)
        return structure.unflatten(pair[0] for pair in pairs), state._replace(nu=variances)

    return optax.GradientTransformationExtraArgs(init, update)


def _cautious(decay: optax.GradientTransformation) -> optax.GradientTransformation:
    """Hides from `decay` the weights whose sign is against their direction's."""

    def agreeing(direction: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.where(jnp.sign(direction) * jnp.sign(weight) >= 0, weight, 0)

    def update(directions: Any, state: Any, params: Any = None) -> Any:
        shown = None if params is None else jax.tree.map(agreeing, directions, params)
        return decay.update(directions, state, shown)

    return optax.GradientTransformation(decay.init, update)
