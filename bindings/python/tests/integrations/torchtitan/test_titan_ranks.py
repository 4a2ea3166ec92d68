"""Runs titan_checks.py under torchrun. A launch costs many seconds, so each makes many checks."""

from pathlib import Path

import pytest
from support import require, torchrun
from support.checks import Job, shared_job

require("torchtitan", load=False)

SCRIPT = Path(__file__).with_name("titan_checks.py")
ON_TWO = [
    "fsdp",
    "replicas",
    "experts",
    "tensors",
    "stages",
    "stages_that_lack_what_a_pattern_matches",
    "a_misspelt_pattern_stops_every_stage",
    "the_matrices_are_dist_muons",
    "from_dist_muon",
    "from_dist_muon_on_another_mesh",
    "from_dist_muon_on_stages",
    "back_to_dist_muon",
    "the_command",
]

two_ranks = shared_job(torchrun, 2, SCRIPT, ON_TWO, timeout=1200)


@pytest.mark.parametrize("check", ON_TWO)
def test_two_ranks(two_ranks, check):
    two_ranks.assert_passed(check)


def test_four_ranks_on_two_axes(tmp_path):
    job = Job(torchrun, 4, SCRIPT, tmp_path, ["four_ranks"], timeout=1200)
    job.assert_passed("four_ranks")
    assert job.exited_cleanly, job.output
