"""Megatron takes long to import, so one launch runs every check in megatron_ranks.py."""

import ast
import importlib.util
from pathlib import Path

import pytest
from support import lacking, torchrun

SCRIPT = Path(__file__).with_name("megatron_ranks.py")
FUNCTIONS = [getattr(node, "name", "") for node in ast.parse(SCRIPT.read_text()).body]

for package in ("torch", "megatron", "emerging_optimizers", "triton"):
    if importlib.util.find_spec(package) is None:
        lacking(f"{package} is not installed")


@pytest.fixture(scope="module")
def output():
    return torchrun(2, SCRIPT)


@pytest.mark.parametrize("check", [name for name in FUNCTIONS if name.startswith("check_")])
def test_on_two_ranks(output, check):
    for rank in range(2):
        assert f"rank {rank} passed {check}." in output, output
