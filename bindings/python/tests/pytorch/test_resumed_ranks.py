"""Runs the checks of resumed_ranks.py."""

from pathlib import Path

import pytest
from support import require
from support.checks import Job, checks_in

require("torch", load=False)
require("transformers", load=False)

SCRIPT = Path(__file__).with_name("resumed_ranks.py")
CHECKS = checks_in(SCRIPT)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return Job(2, SCRIPT, tmp_path_factory.mktemp("resumed"), CHECKS)


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(two_ranks, check):
    two_ranks.assert_passed(check)
