"""Runs the checks of fsdp1_ranks.py."""

from pathlib import Path

import pytest
from support import require
from support.checks import Job, checks_in, forking, shared_job

require("torch", load=False)
require("transformers", load=False)

SCRIPT = Path(__file__).with_name("fsdp1_ranks.py")
*ON_TWO, ON_FOUR = checks_in(SCRIPT)

two_ranks = shared_job(forking, 2, SCRIPT, ON_TWO)


@pytest.mark.parametrize("check", ON_TWO)
def test_on_two_ranks(two_ranks, check):
    two_ranks.assert_passed(check)


def test_hybrid_sharding_on_four_ranks_resumes_from_two(two_ranks):
    Job(forking, 4, SCRIPT, two_ranks.folder, [ON_FOUR]).assert_passed(ON_FOUR)
