"""Runs the optax code of docs/migration.md."""

import unittest

import numpy as np
import optax
from pages import Page


def tree(seed):
    return {"weight": np.random.default_rng(seed).standard_normal((16, 24), np.float32)}


class Manual(unittest.TestCase):
    def test_a_run_goes_on_from_optax(self):
        params, grads = tree(0), tree(1)
        theirs = optax.contrib.muon(learning_rate=0.02, weight_decay=0.1)
        _, state = theirs.update(tree(2), theirs.init(params), params)
        page = Page.read("docs/migration.md")
        names = page.run("From optax", params=params, grads=grads, state=state)
        self.assertTrue(names["muon"].__module__.startswith("meshmuon"))
        expected, _ = theirs.update(grads, state, params)
        np.testing.assert_allclose(names["updates"]["weight"], expected["weight"], atol=1e-5)


if __name__ == "__main__":
    unittest.main()
