"""The factories for `Trainer` and accelerate, in one process and on two gloo ranks."""

from pathlib import Path

import pytest
from support import require, require_trainer, surface, torchrun
from support.checks import shared_job

transformers = require_trainer()
torch, accelerate, _ = map(require, ("torch", "accelerate", "peft"))

import trainer_checks as checks  # noqa: E402

import meshmuon.huggingface  # noqa: E402
from meshmuon.huggingface import for_accelerator, for_trainer  # noqa: E402
from meshmuon.torch import NorMuon  # noqa: E402

ON_TWO = [
    "ddp",
    "ddp_with_lora",
    "the_manuals_loop",
    "a_loop_under_accelerate",
    "replicas_that_may_differ_stay_apart",
    "fsdp2_with_sharded_checkpoints",
    "fsdp2_with_whole_checkpoints",
    "fsdp2_with_lora",
    "fsdp1",
]

two_ranks = shared_job(torchrun, 2, Path(checks.__file__), ON_TWO)


@pytest.mark.parametrize("check", ON_TWO)
def test_two_ranks_follow_fp64(two_ranks, check):
    two_ranks.assert_passed(check)


def test_the_names_and_signatures_of_every_release_hold():
    assert surface.breaks("meshmuon.huggingface", surface.listing(meshmuon.huggingface)) == []


def test_one_process_follows_fp64_and_resumes(tmp_path):
    losses = checks.losses(checks.train_and_resume(tmp_path))
    assert losses[-1] < losses[0]


def test_each_trial_gets_the_arguments_as_they_are_then(tmp_path):
    arguments = checks.arguments_of(tmp_path, max_steps=1, save_strategy="no")
    trainer = transformers.Trainer(
        args=arguments,
        model_init=checks.llama,
        train_dataset=checks.ROWS,
        optimizer_cls_and_kwargs=for_trainer(arguments, adamw_lr=0.5),
    )
    for rate in (0.01, 0.03):
        trainer.args.learning_rate = rate
        trainer.train()
        assert [group["initial_lr"] for group in trainer.optimizer.param_groups] == [rate, 0.5, 0.5]


def test_another_class_takes_the_arguments_under_its_own_names(tmp_path):
    arguments = checks.arguments_of(tmp_path, max_steps=1, save_strategy="no")
    factory = for_trainer(arguments, NorMuon, muon_beta2=0.7)
    trainer = transformers.Trainer(
        checks.llama(), arguments, train_dataset=checks.ROWS, optimizer_cls_and_kwargs=factory
    )
    trainer.train()
    matrices, tables, _ = trainer.optimizer.param_groups
    assert (matrices["algorithm"], matrices["muon_beta2"]) == ("normuon", 0.7)
    found = [tables[key] for key in ("beta1", "beta2", "epsilon", "weight_decay")]
    assert found == [*checks.BETAS, checks.EPS, checks.DECAY]


def test_bad_arguments_are_named(tmp_path, monkeypatch):
    model, accelerator = checks.llama(), accelerate.Accelerator(cpu=True)
    with pytest.raises(TypeError, match="expected TrainingArguments, but got a Llama"):
        for_trainer(model)
    with pytest.raises(TypeError, match="expected an Accelerator, but got a Llama"):
        for_accelerator(model, accelerator)
    with pytest.raises(TypeError, match=r"optimizer_class must be Muon.* not 0\.01"):
        for_accelerator(accelerator, model, 0.01)
    with pytest.raises(TypeError, match=r"optimizer_class must be Muon.*AdamW"):
        for_trainer(checks.arguments_of(tmp_path), torch.optim.AdamW)
    state = accelerate.state.AcceleratorState._shared_state
    monkeypatch.setitem(state, "distributed_type", accelerate.DistributedType.MEGATRON_LM)
    with pytest.raises(ValueError, match=r"meshmuon\.megatron\.install"):
        for_accelerator(accelerator, model)
