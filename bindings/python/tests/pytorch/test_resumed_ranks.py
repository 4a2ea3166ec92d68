"""Runs the checks of resumed_ranks.py."""

from pathlib import Path

import pytest
from support import require
from support.checks import checks_in, forking, shared_job

require("torch", load=False)
require("transformers", load=False)

SCRIPT = Path(__file__).with_name("resumed_ranks.py")
CHECKS = checks_in(SCRIPT)

two_ranks = shared_job(forking, 2, SCRIPT, CHECKS)


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(two_ranks, check):
    two_ranks.assert_passed(check)
