"""What each release promised to JAX's users. But for NorMuon's, the state is optax's own."""

import json

import numpy as np
from optax_model import jax
from support import manual, reference, releases, surface

import meshmuon.optax


def test_the_names_and_signatures_of_every_release_hold():
    surface.check(meshmuon.optax)


def test_normuons_state_from_every_release_resumes_the_run():
    """It is stored as checkpoint libraries do: each leaf under its path."""
    transform = meshmuon.optax.muon(0.02, nesterov=False, normuon_beta2=0.9)
    start, *grads = (np.sin(np.arange(24.0) ** 2 * n, dtype="f").reshape(4, 6) for n in range(1, 6))

    def train(state, grads):
        change = 0
        for grad in grads:
            updates, state = transform.update({"w": grad}, state, {"w": start})
            change += updates["w"]
        return state, change

    blank = transform.init({"w": start})
    leaves, structure = jax.tree.flatten_with_path(train(blank, grads[:2])[0])
    by_path = {jax.tree_util.keystr(path): leaf for path, leaf in leaves}
    today = json.dumps({path: leaf.tolist() for path, leaf in by_path.items()}) + "\n"
    history = [grad.T for grad in grads]
    before, after = (reference.variant("normuon", start.T, history[:n], 0.02, 0) for n in (2, 4))
    for release, data in releases.samples("optax/normuon.json", today.encode()):
        stored = json.loads(data)
        assert stored.keys() == by_path.keys(), release
        state = structure.unflatten(np.array(stored[p], leaf.dtype) for p, leaf in by_path.items())
        assert reference.error(train(state, grads[2:])[1].T, after - before) < 1e-3, release
    assert reference.error(train(blank, grads[2:])[1].T, after - before) > 0.1


def test_the_manuals_code_runs():
    # Those two sections run with their frameworks' tests.
    code = manual.program("jax.md", without="MaxText")
    names = manual.run(code.replace(manual.program("jax.md", only="flax"), ""))
    assert names["updates"]["dense"].sharding.is_equivalent_to(names["rows"], ndim=2)
    assert all(update.any() for update in jax.tree.leaves(names["updates"]))
