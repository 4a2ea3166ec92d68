"""NorMuon and cautious weight decay."""

import functools

import numpy as np
import pytest
from optax_model import Numbers, assert_close, jax, optax, random_tree, train
from support import reference

from meshmuon.optax import muon, shard_dimension_numbers

P = jax.sharding.PartitionSpec
SHAPES = {"dense": (16, 24), "stacked": (2, 8, 16), "bias": (8,)}
NUMBERS = {"dense": Numbers(), "stacked": Numbers(2, 1), "bias": None}
SPECS = {"dense": P("y", "x"), "stacked": P("x", None, "y"), "bias": P()}
OPTIONS = {"nesterov": False, "weight_decay": 0.1, "cautious_weight_decay": True}


def normuon(numbers=NUMBERS):
    return muon(0.02, normuon_beta2=0.9, muon_weight_dimension_numbers=numbers, **OPTIONS)


def test_twenty_steps_follow_the_reference():
    transform, start = normuon(), random_tree(0, SHAPES)
    params, state, update = start, transform.init(start), jax.jit(transform.update)
    grads = [random_tree(seed, SHAPES) for seed in range(1, 21)]
    for grad in grads:
        updates, state = update(grad, state, params)
        params = optax.apply_updates(params, updates)
    for pick in (lambda tree: tree["dense"].T, lambda tree: tree["stacked"][1]):
        history = map(pick, grads)
        expected = reference.variant("normuon", pick(start), history, 0.02, 0.1, cautious=True)
        assert reference.error(pick(params) - pick(start), expected - pick(start)) < 1e-3
    variances = jax.tree.leaves(state.inner_states["muon"].inner_state[0].nu)
    assert [variance.shape for variance in variances] == [(1, 24), (2, 8, 1)]


@functools.cache
def on_one_device():
    return train(normuon(), 2, SHAPES)[0]


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_mesh_gives_the_bits_of_one_device(kind):
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(kind, kind))
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), SPECS)
    numbers = shard_dimension_numbers(NUMBERS, random_tree(0, SHAPES), mesh, shardings=SPECS)
    with (jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh)(mesh):
        history, _ = train(normuon(numbers), 2, SHAPES, lambda x: jax.device_put(x, shardings))
    if kind == jax.sharding.AxisType.Explicit and jax.__version_info__ < (0, 7):
        assert_close(history, on_one_device(), 2**-22)  # docs/jax.md has this limit.
    else:
        jax.tree.map(np.testing.assert_array_equal, history, on_one_device())
    assert history[-1]["dense"].sharding.is_equivalent_to(shardings["dense"], 2)


def test_plain_muons_state_is_refused_with_the_cause():
    params = random_tree(0, {"w": (4, 6)})
    state = optax.contrib.muon(0.02).init(params)
    with pytest.raises(ValueError, match="normuon_beta2 is set, but the state is plain Muon's"):
        muon(0.02, normuon_beta2=0.9).update(params, state, params)


def test_cautious_decay_spares_adamws_weights_that_grow():
    params, grads = np.array([2.0, 2.0, -2.0], np.float32), np.array([1, -1, -1], np.float32)
    transform = muon(0.1, adam_weight_decay=0.5, nesterov=False, cautious_weight_decay=True)
    updates, _ = transform.update(grads, transform.init(params), params)
    np.testing.assert_allclose(updates, [-0.2, 0.1, 0.2], rtol=1e-4)


def test_a_bfloat16_leaf_of_zeros_stays_zero_with_an_injected_decay():
    transform = optax.inject_hyperparams(muon, ("ns_steps",), hyperparam_dtype="float32")(
        0.1, normuon_beta2=0.9
    )
    zeros = jax.numpy.zeros((4, 6), "bfloat16")
    updates, state = jax.jit(transform.update)(zeros, transform.init(zeros), zeros)
    variance = state.inner_state.inner_states["muon"].inner_state[0].nu
    assert (updates.dtype, variance.dtype) == (zeros.dtype, "float32")
    assert not updates.any() and not variance.any()
