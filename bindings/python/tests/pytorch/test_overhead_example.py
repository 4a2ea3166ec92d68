"""examples/python/step_overhead.py, whose private names users' copies of it still need."""

from support import ROOT, python, require

require("torch", load=False)


def test_it_measures_each_kind_of_tensor():
    output = python(ROOT / "examples/python/step_overhead.py", "--params", 6, "--rounds", 2)
    assert [line.rsplit(maxsplit=2)[0] for line in output.splitlines()[-3:]] == [
        "Optimizer, NumPy",
        "Muon, plain tensors",
        "Muon, DTensors",
    ]
