"""Runs the PyTorch code of the README and of docs/migration.md."""

import contextlib
import copy
import io
import unittest

import torch
from pages import Page

MIGRATION = Page.read("docs/migration.md")
QUINTIC = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


def copy_of(tensor):
    return torch.nn.Parameter(tensor.detach().clone())


def change(optimizer, param, grad):
    """What one step, with only this gradient, adds to the parameter."""
    before = param.detach().clone()
    optimizer.zero_grad()
    param.grad = grad.clone()
    optimizer.step()
    return param.detach() - before


def motif_change(weight, momentum, grad):
    """One step of Motif's rule at its defaults, in fp64."""
    weight, momentum, grad = (tensor.detach().double() for tensor in (weight, momentum, grad))
    x = grad + 0.95 * (0.95 * momentum + grad)
    x = x / (x.norm() + 1e-7)
    for a, b, c in QUINTIC:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return -1e-3 * (0.1 * weight + 0.2 * max(weight.shape) ** 0.5 * x)


class Manual(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def assert_near(self, actual, expected, tolerance):
        self.assertLess((actual - expected).norm() / expected.norm(), tolerance)

    def test_the_readmes_model_learns(self):
        nn = torch.nn
        model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.Linear(64, 1))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            optimizer = Page.read("README.md").run("PyTorch", model=model)["optimizer"]
        self.assertRegex(output.getvalue(), r"2\.weight.*muon")
        x = torch.randn(256, 16)
        losses = []
        for _ in range(1000):
            losses.append(nn.functional.mse_loss(model(x), x[:, :1]))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        self.assertLess(losses[-1], losses[0] / 20)

    def test_a_run_goes_on_from_torch(self):
        old = copy_of(torch.randn(24, 16))
        theirs = torch.optim.Muon([old], lr=0.02, weight_decay=0.1)
        for _ in range(3):
            change(theirs, old, torch.randn_like(old))
        new, grad = copy_of(old), torch.randn_like(old)
        names = MIGRATION.run(
            "From torch", matrices=[new], saved=copy.deepcopy(theirs.state_dict())
        )
        self.assertTrue(type(names["optimizer"]).__module__.startswith("meshmuon"))
        # torch iterates in bf16.
        self.assert_near(change(names["optimizer"], new, grad), change(theirs, old, grad), 0.03)

    def test_a_run_goes_on_from_motifs_state(self):
        matrix, momentum = copy_of(torch.randn(24, 16) / 10), torch.randn(24, 16)
        old = copy_of(torch.randn(16) / 10)
        adamw = torch.optim.AdamW([old], lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1)
        for _ in range(3):
            change(adamw, old, torch.randn_like(old))
        moments = copy.deepcopy(adamw.state[old])
        moments["moment1"], moments["moment2"] = moments.pop("exp_avg"), moments.pop("exp_avg_sq")
        saved = {"state": {0: {"momentum_buffer": momentum.clone()}, 1: moments}}
        new = copy_of(old)
        ours = MIGRATION.run("From Motif", matrices=[matrix], others=[new], saved=saved)[
            "optimizer"
        ]

        grad = torch.randn_like(matrix)
        expected = motif_change(matrix, momentum, grad)
        self.assert_near(change(ours, matrix, grad), expected, 1e-3)
        grad = torch.randn_like(old)
        self.assert_near(change(ours, new, grad), change(adamw, old, grad), 1e-3)

    def test_no_python_is_left_out(self):
        pages = (Page.read("README.md"), Page.read("docs/concepts.md"), MIGRATION)
        found = [heading for page in pages for heading, _ in page.blocks("python")]
        # The Python package's test_presets.py runs these, beside the optimizers that they replace.
        elsewhere = {"From dion", "From KellerJordan", "From nanochat"}
        elsewhere.add("From DeepSpeed")  # `./dev integrations deepspeed` runs it.
        found = [heading for heading in found if heading not in elsewhere]
        self.assertEqual(found, ["PyTorch", "From torch", "From optax", "From Motif"])


if __name__ == "__main__":
    unittest.main()
