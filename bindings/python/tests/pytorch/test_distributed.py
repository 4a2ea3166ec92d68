"""Runs rank_checks.py under torchrun. A launch costs seconds, so each makes many checks."""

from pathlib import Path

import pytest
from support import require, torchrun
from support.checks import shared_job

require("torch", load=False)

SCRIPT = Path(__file__).with_name("rank_checks.py")
ON_FOUR = [
    "fsdp",
    "hsdp",
    "fsdp_with_tp",
    "tp_beside_plain_tensors",
    "ddp",
    "ddp_join_with_uneven_batches",
    "plain_tensors_are_private_unless_a_group_is_given",
    "the_machine_changes_the_plan_and_not_the_result",
    "bucket_configs",
    "several_meshes_and_gradient_layouts",
    "pipeline_stages_hold_different_parameters",
    "guards_agree_across_ranks",
    "whole_state_and_copies",
    "every_rank_of_ddp_has_all_of_the_variances",
    "normuon_with_empty_shards_of_which_one_is_frozen",
    "a_block_that_thaws_under_fsdp",
    "max_grad_norm_is_global_or_refused",
    "save",
    "save_variants",
]

four_ranks = shared_job(torchrun, 4, SCRIPT, ON_FOUR)


@pytest.mark.parametrize("check", ON_FOUR)
def test_four_gloo_ranks_give_the_bits_of_one_process(four_ranks, check):
    four_ranks.assert_passed(check)


def test_the_job_exits_cleanly_with_its_optimizers_alive(four_ranks):
    assert four_ranks.exited_cleanly, four_ranks.output


def test_a_distributed_checkpoint_from_four_ranks_resumes_on_two(four_ranks):
    torchrun(2, SCRIPT, four_ranks.folder, "resume", "resume_variants")
    assert len(list(four_ranks.folder.glob("resume*.passed"))) == 4


@pytest.mark.gpu
def test_two_gpus_follow_one_through_nccl(tmp_path):
    if require("torch").cuda.device_count() < 2:
        pytest.skip("it takes two GPUs")
    torchrun(2, SCRIPT, tmp_path, "fsdp", "ddp", "--cuda")
    assert len(list(tmp_path.glob("*.passed"))) == 4
