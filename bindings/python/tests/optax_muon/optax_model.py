"""A small tree with every kind of leaf, and training runs to compare."""

import numpy as np
from support import require

jax = require("jax")
optax = require("optax")
Numbers = optax.contrib.MuonDimensionNumbers

SHAPES = {
    "dense": [(16, 24), (16, 24), (16, 24), (24, 8)],
    "square": (8, 8),
    "stacked": (6, 16, 8),
    "attention": (16, 4, 6),
    "conv": (3, 3, 4, 8),
    "bias": (24,),
    "embedding": (32, 16),
}
NUMBERS = {
    "dense": Numbers(),
    "square": Numbers(1, 0),
    "stacked": Numbers(-2, -1),
    "attention": Numbers(0, (1, 2)),
    "conv": Numbers((0, 1, 2), 3),
    "bias": None,
    "embedding": None,
}


def random_tree(seed, shapes=SHAPES, dtype="float32"):
    generator = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: generator.standard_normal(shape).astype(dtype),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def train(transform, steps=10, shapes=SHAPES, place=lambda tree: tree, state=None, first=1):
    """Each step's updates, and the last state."""
    params = place(random_tree(0, shapes))
    state = transform.init(params) if state is None else state
    update = jax.jit(transform.update)
    history = []
    for seed in range(first, first + steps):
        updates, state = update(place(random_tree(seed, shapes)), state, params)
        history.append(updates)
    return history, state


def assert_close(ours, theirs, tolerance=1e-3):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    pairs = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True)
    for (path, left), right in pairs:
        left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
        assert np.linalg.norm(left - right) <= tolerance * np.linalg.norm(right), path
