"""Runs on two gloo ranks, with the packages as pip gives them and hand-built configs."""

import copy
import dataclasses
import re
import sys
import tempfile
import traceback
import types
from unittest import mock

import megatron.core.optimizer
import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.optimizer import OptimizerConfig, emerging_optimizers
from support import megatron_stored
from support.megatron_cases import CASES
from support.megatron_gpu import without_a_gpu
from support.megatron_model import inner, make_model, parallel, train

import meshmuon.megatron
from meshmuon.torch import Muon

MEGATRONS = megatron.core.optimizer.get_megatron_optimizer


def make(
    name="muon",
    *,
    kind=OptimizerConfig,
    ours=True,
    dtype=torch.float32,
    layer_wise=False,
    model=None,
    **options,
):
    model = model or make_model(dtype, layer_wise)
    options.setdefault("use_layer_wise_distributed_optimizer", layer_wise)
    defaults = {"lr": 0.02, "min_lr": 0.0, "weight_decay": 0.1, "muon_fp32_matmul_prec": "highest"}
    config = kind(optimizer=name, bf16=dtype == torch.bfloat16, **defaults | options)
    build = megatron.core.optimizer.get_megatron_optimizer if ours else MEGATRONS
    return model, build(config, [model])


def assert_like_plain_muon(name, layer_wise=False, dtype=torch.float32):
    """The command lines' tests hold that one to Megatron's own."""
    ours, expected = make(name, layer_wise=layer_wise, dtype=dtype), train(*make(dtype=dtype))
    assert inner(ours[1], Muon)
    # A layer-wise rank has master weights only for its own matrices, and flat ones for Adam.
    changes = train(*ours).items()
    matrices = {key: c for key, c in changes if c.ndim == 2 and c.dtype == torch.float32}
    assert matrices
    for key, change in matrices.items():
        assert expected[key].norm() > 0, key
        assert (change - expected[key]).norm() <= 1e-3 * expected[key].norm(), key
    return ours


def check_each_tp_mode_has_its_strategy():
    with parallel(tp=2):
        for mode, strategy, rows in (
            ("blockwise", "local", [16, 8, 8]),
            ("duplicated", "owner", [32, 16, 16]),
            ("distributed", "distributed_gram", [32, 16, 16]),
        ):
            plan = inner(make(muon_tp_mode=mode)[1], Muon)[0].plans()[0]
            index = next(i for i, p in enumerate(plan["params"]) if "linear_qkv" in p["name"])
            matrices = [m for m in plan["matrices"] if m["param"] == index]
            assert [(m["rows"], m["strategy"]) for m in matrices] == [(r, strategy) for r in rows]


def check_every_muon_field_is_on_some_command_line():
    flags = {flag for case in CASES.values() for flag in f"{case.flags} {case.only_ours}".split()}
    tried = {re.sub("^--|(?<=-)no-", "", flag).replace("-", "_") for flag in flags}
    fields = {field.name for field in dataclasses.fields(OptimizerConfig) if "muon" in field.name}
    assert fields - tried == {"muon_fp32_matmul_prec"}  # Every job gives that one.


def check_a_later_releases_field_is_not_ignored_in_silence():
    later = dataclasses.make_dataclass("Later", [("muon_twist", int, 0)], bases=(OptimizerConfig,))
    with parallel(tp=2):
        with pytest.warns(RuntimeWarning, match="does not know Megatron's muon_twist"):
            make(kind=later)
        with pytest.raises(ValueError, match="does not support muon_twist=1"):
            make(kind=later, muon_twist=1)


def check_offloading_reaches_the_state_of_the_matrices():
    def offloads(optimizer):
        return {muon._settings.offload_state for muon in inner(optimizer, Muon)}

    with parallel(tp=2):
        assert offloads(make()[1]) == {False}
        meshmuon.megatron.install(offload_state=True)
        _, optimizer = make()
        meshmuon.megatron.install(offload_state=False)
        assert offloads(optimizer) == {True}


def check_bf16_weights_follow_their_master_copies():
    with parallel(tp=2):
        model, optimizer = make(dtype=torch.bfloat16)
        assert all(change.any() for change in train(model, optimizer).values())
        for param in model.parameters():
            assert torch.equal(param, param.main_param.bfloat16())


def check_dist_names_divide_the_work_among_replicas():
    with parallel(tp=1):
        for name in ("distributed_muon", "dist_muon"):
            meshmuon.megatron.install(machine={"flops_per_second": 1e3})  # Dividing then pays.
            _, optimizer = assert_like_plain_muon(name)
            meshmuon.megatron.install(machine={})
            plans = [plan for muon in inner(optimizer, Muon) for plan in muon.plans()]
            shares = [sum(plan["ranks"][r]["num_matrices"] for plan in plans) for r in range(2)]
            assert min(shares) > 0
            assert sum(shares) == sum(len(plan["matrices"]) for plan in plans) == 7


def check_a_state_dict_resumes_exactly():
    with parallel(tp=2):
        model, optimizer = make()
        train(model, optimizer)
        resumed_model, resumed = make()
        resumed_model.load_state_dict(model.state_dict())
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        expected = train(model, optimizer, range(3, 5))
        for key, change in train(resumed_model, resumed, range(3, 5)).items():
            assert torch.equal(change, expected[key]), key


def check_what_release_1_saved_resumes():
    megatron_stored.check()


def momenta(model, optimizer):
    states = {p: state for muon in inner(optimizer, Muon) for p, state in muon.state.items()}
    return {n: states[p]["momentum_buffer"] for n, p in model.named_parameters() if p in states}


def check_a_distributed_checkpoint_moves_to_another_tp_size():
    with tempfile.TemporaryDirectory() as own_folder:
        folder = [own_folder]
        dist.broadcast_object_list(folder)
        with parallel(tp=2):
            model, optimizer = make()
            train(model, optimizer)
            saved = momenta(model, optimizer)["module.linear_fc1.weight"]
            state = optimizer.sharded_state_dict(model.module.sharded_state_dict())
            dist_checkpointing.save({"optimizer": state}, folder[0])
        with parallel(tp=1):
            model, optimizer = make()
            state = optimizer.sharded_state_dict(model.module.sharded_state_dict(), is_loading=True)
            loaded = dist_checkpointing.load({"optimizer": state}, folder[0])
            optimizer.load_state_dict(loaded["optimizer"])
            whole = momenta(model, optimizer)["module.linear_fc1.weight"]
            assert saved.norm() > 0
            assert torch.equal(whole.chunk(2)[dist.get_rank()], saved)
        dist.barrier()


def check_a_layer_wise_model_keeps_megatrons_division():
    with parallel(tp=1):
        _, optimizer = assert_like_plain_muon("dist_muon", dtype=torch.bfloat16, layer_wise=True)
        (muon,) = inner(optimizer, Muon)
        assert 0 < len(muon.state) < 5
        assert all(len(plan["ranks"]) == 1 for plan in muon.plans())


def check_a_pipeline_stage_without_matrices_has_muons_groups():
    with parallel(tp=1, pp=2):
        model = make_model()
        for param in model.parameters():
            param.requires_grad_(dist.get_rank() == 1 or param.ndim == 1)
        _, optimizer = make(model=model)
        (muon,) = inner(optimizer, Muon)
        assert not inner(optimizer, torch.optim.SGD)
        assert [group["momentum"] for group in muon.param_groups] == [0.95]
        assert (train(model, optimizer)["module.router.weight"].norm() > 0) == dist.get_rank()
        optimizer.sharded_state_dict(model.module.sharded_state_dict(), is_loading=True)


def check_use_muon_keeps_a_matrix_on_adam_where_megatron_does_not_read_it():
    entry = megatron.core.optimizer._EMERGING_OPTIMIZERS["muon"]
    up_to_0_19 = emerging_optimizers._default_param_overrides_factory()
    with parallel(tp=1):
        for overrides in (up_to_0_19, entry.default_param_overrides):
            model = make_model()
            model.module.router.weight.use_muon = False
            with mock.patch.object(entry, "default_param_overrides", overrides):
                _, optimizer = make(model=model)
            assert all(change.any() for change in train(model, optimizer).values())
            stepped = {name.split(".")[1] for name in momenta(model, optimizer)}
            assert stepped == {"linear_qkv", "linear_fc1", "linear_fc2", "experts"}
        model = make_model(torch.bfloat16, layer_wise=True)
        model.module.router.weight.use_muon = False
        with pytest.raises(ValueError, match=r"router\.weight has use_muon=False"):
            make(model=model, dtype=torch.bfloat16, layer_wise=True)


def check_other_names_pass_through():
    with parallel(tp=2):
        model, optimizer = make("adam")
        assert not inner(optimizer, Muon)
        assert inner(optimizer, (torch.optim.Adam, torch.optim.AdamW))
        expected = train(*make("adam", ours=False))
        assert all(torch.equal(v, expected[key]) for key, v in train(model, optimizer).items())


def check_unsupported_combinations_are_refused_by_name():
    with parallel(tp=2):
        model = make_model()
        for name, value in (
            ("fp16", True),
            ("use_distributed_optimizer", True),
            ("optimizer_cuda_graph", True),
            ("optimizer_cpu_offload", True),
            ("overlap_param_gather_with_optimizer_step", True),
            ("use_precision_aware_optimizer", True),
            ("muon_scalar_optimizer", "sgd"),
            ("muon_coefficient_type", "custom"),
            ("muon_fp32_matmul_prec", "low"),
            ("muon_scale_mode", "wide"),
            ("muon_tp_mode", "sideways"),
        ):
            with pytest.raises(ValueError, match=f"MeshMuon does not support {name}"):
                make(model=model, **{name: value})
        for method in ("namo", "normuon"):  # The second, since these matrices are sharded.
            with pytest.raises(ValueError, match=f"adaptive_muon_moment2_method='{method}'"):
                make("adaptive_muon", model=model, adaptive_muon_moment2_method=method)
        assert all(param.requires_grad for param in model.parameters())


def check_the_machine_reaches_the_plan():
    def seconds():
        return inner(make()[1], Muon)[0].plans()[0]["modelled_seconds"]

    with parallel(tp=2):
        default = seconds()
        meshmuon.megatron.install(machine={"bandwidths": {"tp": 1.0}})
        meshmuon.megatron.install()
        assert seconds() > 100 > 100 * default
        meshmuon.megatron.install(machine={})
        assert seconds() == default


def check_megatron_is_left_as_it_was():
    """Its own Muon, and whether it can be imported, which it cannot as pip gives 0.21."""
    module = megatron.core.optimizer

    def seen():
        return module.HAVE_EMERGING_OPTIMIZERS, dict(module._EMERGING_OPTIMIZERS)

    before = seen()
    with parallel(tp=2):
        make()
        with pytest.raises(ValueError, match="muon_scale_mode"):
            make(muon_scale_mode="wide")
    assert seen() == before
    assert before[1]["muon"].optimizer_cls.__name__ == "TensorParallelMuon"


def check_install_reaches_earlier_imports_and_can_be_undone():
    meshmuon.megatron.uninstall()
    training = types.ModuleType("training_loop")
    training.get_megatron_optimizer = megatron.core.optimizer.get_megatron_optimizer
    sys.modules[training.__name__] = training
    assert training.get_megatron_optimizer is MEGATRONS

    meshmuon.megatron.install()
    meshmuon.megatron.install()
    assert training.get_megatron_optimizer is megatron.core.optimizer.get_megatron_optimizer
    assert training.get_megatron_optimizer.__wrapped__ is MEGATRONS
    with parallel(tp=2):
        config = OptimizerConfig(optimizer="muon", lr=0.02)
        by_keyword = training.get_megatron_optimizer(model_chunks=[make_model()], config=config)
        assert inner(by_keyword, Muon)

    meshmuon.megatron.uninstall()
    assert training.get_megatron_optimizer is MEGATRONS
    assert megatron.core.optimizer.get_megatron_optimizer is MEGATRONS


def main():
    dist.init_process_group("gloo")
    meshmuon.megatron.install()
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            try:
                with without_a_gpu():
                    check()
                print(f"rank {dist.get_rank()} passed {name}.", flush=True)
            except Exception:
                traceback.print_exc()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
