"""Runs the checks of zero_ranks.py."""

from pathlib import Path

import pytest
from support import child_environment, python, require
from support.checks import Job, checks_in, forking, shared_job

require("deepspeed", load=False)

SCRIPT = Path(__file__).with_name("zero_ranks.py")
*ON_TWO, ON_THREE = checks_in(SCRIPT)
# DeepSpeed's own Muon would compile its kernels.
OPTIONS = {
    "env": child_environment(DS_ACCELERATOR="cpu", TORCH_COMPILE_DISABLE="1"),
    "timeout": 1200,
}

two_ranks = shared_job(forking, 2, SCRIPT, ON_TWO, **OPTIONS)


@pytest.mark.parametrize("check", ON_TWO)
def test_on_two_ranks(two_ranks, check):
    two_ranks.assert_passed(check)


def test_a_universal_checkpoint_from_two_ranks_resumes_on_three(two_ranks):
    for stage in (1, 2, 3):
        folder = two_ranks.folder / f"two.{stage}"
        paths = ["--input_folder", folder / "saved", "--output_folder", folder / "universal"]
        workers = ["--num_extract_workers", 1, "--num_merge_workers", 1]
        tool = "deepspeed.checkpoint.ds_to_universal"
        python("-m", tool, *paths, *workers, "--inject_missing_state", **OPTIONS)
    Job(forking, 3, SCRIPT, two_ranks.folder, [ON_THREE], **OPTIONS).assert_passed(ON_THREE)
