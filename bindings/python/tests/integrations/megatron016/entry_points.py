"""Runs on two gloo ranks. Up to 0.17, Megatron builds Muon in a function of its own."""

import contextlib
from unittest import mock

import megatron.core.optimizer
import pytest
import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, ParamKey, muon
from support import megatron_stored
from support.megatron_gpu import without_a_gpu
from support.megatron_model import as_in_the_training_loop, inner, make_model, parallel, train

import meshmuon.megatron
from meshmuon.torch import Muon

MEGATRONS = muon.get_megatron_muon_optimizer


@contextlib.contextmanager
def mended_reference():
    """emerging-optimizers has since renamed two arguments that this Megatron gives it."""
    init, iterate = muon.OrthogonalizedOptimizer.__init__, muon.newton_schulz_tp

    def renamed_init(*args, use_nesterov, **kwargs):
        init(*args, nesterov=use_nesterov, **kwargs)

    def renamed_iterate(*args, mode, **kwargs):
        return iterate(*args, tp_mode=mode, **kwargs)

    with (
        mock.patch.object(muon.OrthogonalizedOptimizer, "__init__", renamed_init),
        mock.patch.object(muon, "newton_schulz_tp", renamed_iterate),
    ):
        yield


def make(build, *args, name="muon", dtype=torch.float32, model=None, **options):
    model = model or make_model(dtype)
    options |= {"lr": 0.02, "min_lr": 0.0, "muon_fp32_matmul_prec": "highest"}
    config = OptimizerConfig(optimizer=name, bf16=dtype == torch.bfloat16, **options)
    return model, build(config, [model], *args)


def assert_like_megatron(build, *args, **options):
    with mended_reference():
        theirs = make(MEGATRONS, *args, **options)
        expected = train(*theirs)
    ours = make(build, *args, **options)
    assert inner(ours[1], Muon) and inner(theirs[1], muon.TensorParallelMuon)
    assert type(ours[1]) is type(theirs[1])
    # A layer-wise rank has the other replica's weights only in bf16.
    changes = {key: c for key, c in train(*ours).items() if c.dtype == torch.float32}
    errors = [(c - expected[key]).norm() / expected[key].norm() for key, c in changes.items()]
    print(f"largest error {max(errors):.1e}")
    assert all(error <= 1e-3 for error in errors), options
    return ours[1]


def check():
    general, own = megatron.core.optimizer.get_megatron_optimizer, muon.get_megatron_muon_optimizer
    with parallel(tp=2):
        for mode in ("blockwise", "duplicated", "distributed"):
            assert_like_megatron(own, muon_tp_mode=mode, muon_use_nesterov=mode == "duplicated")
        assert_like_megatron(general, dtype=torch.bfloat16, muon_split_qkv=False)
    with parallel(tp=1):
        with as_in_the_training_loop():
            layer_wise = assert_like_megatron(own, None, True, True, dtype=torch.bfloat16)
        assert 0 < len(inner(layer_wise, Muon)[0].state) < 5
        named = assert_like_megatron(general, name="dist_muon", dtype=torch.bfloat16)
        assert [len(plan["ranks"]) for plan in inner(named, Muon)[0].plans()] == [2]

        model = make_model()
        model.module.router.weight.use_muon = False
        _, optimizer = make(own, model=model)
        assert all(change.any() for change in train(model, optimizer).values())
        assert sum(len(part.state) for part in inner(optimizer, Muon)) == 4

        # Megatron itself fails on groups of one size, and takes the last of these for dense.
        model = make_model()
        for name in ("linear_fc1", "linear_fc2", "experts"):
            getattr(model.module, name).weight.allreduce = False
        _, optimizer = make(own, {ParamKey(name="*experts*"): {"wd_mult": 0.5}}, model=model)
        parts = [part.param_groups for part in inner(optimizer, Muon)]
        assert [[g["is_expert_parallel"] for g in part] for part in parts] == [
            [False],
            [True, True],
        ]

        with pytest.raises(ValueError, match="has no optimizer='adaptive_muon'"):
            make(general, name="adaptive_muon")
    megatron_stored.check()


def main():
    dist.init_process_group("gloo")
    meshmuon.megatron.install()
    with without_a_gpu():
        check()
    meshmuon.megatron.uninstall()
    assert muon.get_megatron_muon_optimizer is MEGATRONS
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
