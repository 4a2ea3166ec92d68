"""Runs the checks of zero_trainer.py."""

from pathlib import Path

import pytest
from support import child_environment, require
from support.checks import checks_in, forking, shared_job

require("deepspeed", load=False)

SCRIPT = Path(__file__).with_name("zero_trainer.py")
CHECKS = checks_in(SCRIPT)

two_ranks = shared_job(forking, 2, SCRIPT, CHECKS, env=child_environment(DS_ACCELERATOR="cpu"))


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(two_ranks, check):
    two_ranks.assert_passed(check)
