"""Routing over a run's life: parameters that thaw, and state that was saved under other routes."""

import ast
import copy
import gc
import warnings
import weakref
from pathlib import Path

import pytest
from support import reference
from test_torch_compatibility import with_tensors
from torch_fixture import nn, tensor, through_a_file, torch

from meshmuon.torch import Dion3, MatrixView, Muon, NorMuon

import rerouted  # isort: skip
import torch.distributed.checkpoint as dcp  # isort: skip
from torch.distributed.checkpoint import state_dict  # isort: skip

pytestmark = pytest.mark.filterwarnings("error:Muon", "ignore:torch.distributed is")


def saved_by_version_1():
    return with_tensors(ast.literal_eval(Path(__file__).with_name("saved_by_1_0.txt").read_text()))


def assert_goes_on_as_version_1(model, optimizer):
    stored = saved_by_version_1()
    model.load_state_dict(stored["weights"])
    rerouted.step(model, optimizer, 3)
    torch.testing.assert_close(model.state_dict(), stored["a step later"], rtol=0, atol=1e-5)


def test_a_run_of_version_1_keeps_its_routing_and_hears_what_differs():
    model = rerouted.Model()
    optimizer = Muon.for_model(model)
    assert "heads=2" in optimizer.routing()
    with pytest.warns(RuntimeWarning, match="keeps the routing") as caught:
        optimizer.load_state_dict(saved_by_version_1()["state_dict"])
    (message,) = (str(each.message) for each in caught)
    assert "otherwise: experts.w1, seq_relationship.weight, A_log. It now has 3 groups" in message
    assert "heads=2" not in optimizer.routing() and "as it was saved" in optimizer.routing()

    # So does the next job of that run.
    again = Muon.for_model(model)
    with pytest.warns(RuntimeWarning, match="keeps the routing"):
        again.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_goes_on_as_version_1(model, again)


def test_a_scheduler_that_was_made_before_the_load_resumes_under_the_saved_groups():
    def start(**options):
        model = rerouted.Model()
        optimizer = Muon.for_model(model, lr=0.04, adamw_lr=0.02, **options)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n)

    for before, now in (({"adamw": "experts.*"}, {}), ({}, {"adamw": "experts.*"})):
        (model, first, schedule), (twin, second, resumed) = start(**before), start(**now)
        rerouted.step(model, first, 1)
        schedule.step()
        with pytest.warns(RuntimeWarning, match="groups in place of"):
            second.load_state_dict(through_a_file(first.state_dict()))
        resumed.load_state_dict(schedule.state_dict())
        rerouted.step(twin, second, 2)
        resumed.step()
        assert resumed.get_last_lr() == [0.01] * (len(first.param_groups) - 2) + [0.005] * 2


def test_a_scheduler_follows_groups_that_change_but_stay_as_many():
    def start(**options):
        model = probe().requires_grad_(True)
        del model["embed"]
        model.head.requires_grad_(False)
        optimizer = Muon.for_model(model, lr=0.05, adamw_lr=0.001, **options)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)

    (_, first, _), (model, second, schedule) = start(adamw="conv.*"), start()
    assert schedule.get_last_lr() == [0.05, 0.05, 0.001]
    with pytest.warns(RuntimeWarning, match="scheduler after this load"):
        second.load_state_dict(first.state_dict())
    step(model, second, 1)
    schedule.step()
    assert schedule.get_last_lr() == [0.05, 0.001, 0.001]


def test_a_saved_group_is_a_dict_to_pytorchs_trees():
    saved = Muon.for_model(rerouted.Model(), lr=torch.tensor(0.1)).state_dict()
    mapped = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.double, saved)
    assert mapped["param_groups"][0]["lr"].dtype == torch.float64


def as_distributed_checkpoint(saved):
    names = [name for group in saved["param_groups"] for name in group["param_names"]]
    groups = [{**group, "params": group["param_names"]} for group in saved["param_groups"]]
    return {"state": {names[i]: each for i, each in saved["state"].items()}, "param_groups": groups}


def resume(model, optimizer, folder, **options):
    options = state_dict.StateDictOptions(**options)
    saved = state_dict.get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load({"run": {"optimizer": saved}}, checkpoint_id=folder)
    state_dict.set_optimizer_state_dict(model, optimizer, saved, options=options)


def test_a_distributed_checkpoint_of_version_1_resumes_in_this_job_and_the_next(tmp_path):
    saved = as_distributed_checkpoint(saved_by_version_1()["state_dict"])
    for job in ("first", "next"):
        dcp.async_save({"run": {"optimizer": saved}}, checkpoint_id=tmp_path / job).result()
        model = rerouted.Model()
        optimizer = Muon.for_model(model)
        with pytest.warns(RuntimeWarning, match="keeps the routing") as caught:
            resume(model, optimizer, tmp_path / job)
        assert sum("Muon" in str(each.message) for each in caught) == 1
        saved = copy.deepcopy(state_dict.get_optimizer_state_dict(model, optimizer))
        assert_goes_on_as_version_1(model, optimizer)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_checkpoint_of_version_1s_own_state_dict_resumes(has_stepped, tmp_path):
    dcp.save(saved_by_version_1()["state_dict"], checkpoint_id=tmp_path)
    model = rerouted.Model()
    optimizer = Muon.for_model(model)
    if has_stepped:
        rerouted.step(model, optimizer, 9)
    with pytest.warns(RuntimeWarning, match="keeps the routing"):
        dcp.load(saved := optimizer.state_dict(), checkpoint_id=tmp_path)
    optimizer.load_state_dict(saved)
    assert_goes_on_as_version_1(model, optimizer)


@pytest.mark.parametrize("option", ["flatten_optimizer_state_dict", "cpu_offload"])
def test_load_routing_resumes_version_1_where_options_rebuild_the_state_dict(option, tmp_path):
    saved = as_distributed_checkpoint(saved_by_version_1()["state_dict"])
    if option.startswith("flatten"):
        saved = state_dict._flatten_optim_state_dict(saved)
    dcp.save({"run": {"optimizer": saved}}, checkpoint_id=tmp_path)
    model = rerouted.Model()
    optimizer = Muon.for_model(model)
    with pytest.warns(RuntimeWarning, match="keeps the routing"):
        optimizer.load_routing(tmp_path)
    resume(model, optimizer, tmp_path, **{option: True})
    optimizer.load_routing(dcp.FileSystemReader(tmp_path))  # Nothing differs, so the state stays.
    assert_goes_on_as_version_1(model, optimizer)
    with pytest.raises(ValueError, match="no groups with this optimizer's parameters"):
        Muon.for_model(nn.Linear(2, 2)).load_routing(tmp_path)


def test_a_flattened_checkpoint_gives_no_group_the_decay_of_another(tmp_path):
    model = probe().requires_grad_(True)
    model.gamma = nn.Parameter(torch.ones(3, 3))
    optimizer = Muon.for_model(model)
    *_, decayed, spared = optimizer.param_groups
    for key in ("params", "param_names"):  # As release 1.0 routed it.
        decayed[key].insert(0, spared[key].pop(0))
    step(model, optimizer, 1)
    flat = {"flatten_optimizer_state_dict": True}
    options = state_dict.StateDictOptions(**flat)
    saved = state_dict.get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save({"run": {"optimizer": saved}}, checkpoint_id=tmp_path)

    resumed = Muon.for_model(model)
    with pytest.raises(ValueError, match="call load_routing"):
        resume(model, resumed, tmp_path, **flat)
    with pytest.warns(RuntimeWarning, match="otherwise: gamma"):
        resumed.load_routing(tmp_path)
    resume(model, resumed, tmp_path, **flat)
    assert resumed.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]


def test_a_step_lets_go_of_a_state_dict_that_failed_to_load():
    model = rerouted.Model()
    optimizer = Muon.for_model(model)
    saved = as_distributed_checkpoint(saved_by_version_1()["state_dict"])
    saved["state"]["linear.weight"] = {"exp_avg": torch.zeros_like(model.linear.weight)}
    kept = weakref.ref(saved["state"]["linear.weight"]["exp_avg"])
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="saved with 'exp_avg'"):
        state_dict.set_optimizer_state_dict(model, optimizer, saved)
    del saved
    rerouted.step(model, optimizer, 1)
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("kind", [Muon, NorMuon, Dion3])
def test_optimizers_that_share_a_checkpoint_each_keep_their_routing(kind, tmp_path):
    def start(*adamw):
        model = nn.ModuleList([rerouted.Model(), probe().requires_grad_(True), nn.Linear(2, 2)])
        first, second = (
            kind.for_model(part, lr=0.1, adamw=names, adamw_lr=torch.tensor(0.5))
            for part, names in zip(model, adamw, strict=False)
        )
        return model, [first, torch.optim.SGD(model[2].parameters(), 0.1, 0.9), second]

    (model, optimizers), (twin, resumed) = start("experts.*", ()), start((), "conv.*")
    for optimizer in optimizers:
        step(model, optimizer, 1)
    saved = state_dict.get_optimizer_state_dict(model, optimizers)
    dcp.save({"run": {"optimizer": saved}}, checkpoint_id=tmp_path)
    with pytest.warns(RuntimeWarning, match="keeps the routing"):
        resume(twin, resumed, tmp_path)
    twin.load_state_dict(model.state_dict())
    for optimizer, other in zip(optimizers, resumed, strict=True):
        step(model, optimizer, 2)
        step(twin, other, 2)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_set_state_dict_keeps_every_saved_setting():
    saved = as_distributed_checkpoint(saved_by_version_1()["state_dict"])
    model = rerouted.Model()
    optimizer = Muon.for_model(model)
    with pytest.warns(RuntimeWarning, match="keeps the routing"):
        state_dict.set_optimizer_state_dict(model, optimizer, saved)
    assert_goes_on_as_version_1(model, optimizer)


def test_groups_that_set_state_dict_has_mixed_are_taken_apart_again():
    """Behind two wrappers, the optimizer learns too late that it is being loaded."""

    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def load_state_dict(self, state_dict):
            self.inner.load_state_dict(state_dict)

    saved = as_distributed_checkpoint(saved_by_version_1()["state_dict"])
    model = rerouted.Model()
    as_before = {"experts.w1": MatrixView(outputs=(0,)), "seq_*": MatrixView(outputs=(0,))}
    optimizer = Muon.for_model(model, lr=0.05, adamw_lr=0.02, views=as_before)
    rerouted.step(model, optimizer, 9)
    with pytest.warns(RuntimeWarning, match="Muon") as caught:
        state_dict.set_optimizer_state_dict(model, Wrapper(Wrapper(optimizer)), saved)
    assert "dropped" in str(caught[0].message) and "A_log" in str(caught[-1].message)
    assert_goes_on_as_version_1(model, optimizer)


def test_another_rules_state_is_refused_and_changes_nothing():
    model = rerouted.Model()
    optimizer = Muon.for_model(model, matrices={"algorithm": "normuon"})
    before = optimizer.routing()
    with pytest.raises(ValueError, match="different number of parameter groups"):
        optimizer.load_state_dict(saved_by_version_1()["state_dict"])
    spoilt = saved_by_version_1()["state_dict"]
    spoilt["state"][0] = {"exp_avg": spoilt["state"][0]["momentum_buffer"]}
    plain = Muon.for_model(model)
    with pytest.raises(ValueError, match=r"linear\.weight was saved with 'exp_avg'"):
        plain.load_state_dict(spoilt)
    assert optimizer.routing() == before and "heads=2" in plain.routing() and not plain.state


def probe():
    """A model of which only the head trains at first, so that no group suits the rest."""
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(11, 8), "conv": nn.Conv1d(8, 8, 3), "mid": nn.Linear(8, 8)}
    model = nn.ModuleDict({**layers, "head": nn.Linear(8, 11, bias=False)})
    model.requires_grad_(False).head.requires_grad_(True)
    return model


def step(model, optimizer, seed, scale=1.0):
    for param in model.parameters():
        param.grad = scale * tensor(*param.shape, seed=seed) if param.requires_grad else None
    optimizer.step()


def test_a_layer_that_is_unfrozen_trains_under_its_own_rule_and_the_schedule():
    model = probe()
    optimizer = Muon.for_model(model, lr=0.04, adamw_lr=0.01, weight_decay=0.2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 0.5**count)
    step(model, optimizer, 1)
    scheduler.step()
    assert list(optimizer.state) == [model.head.weight]

    start = copy.deepcopy(model).requires_grad_(True)
    step(model.requires_grad_(True), optimizer, 2)
    scheduler.step()
    for name in ("conv.weight", "mid.weight"):
        old, new = (m.get_parameter(name).detach().flatten(1).numpy() for m in (start, model))
        grad = model.get_parameter(name).grad.flatten(1)
        rule = {"lr": 0.02, "weight_decay": 0.2, "scale": reference.adamw_scale}
        assert reference.error(new - old, reference.muon(old, [grad], **rule) - old) < 1e-4
    for name, decay in (("embed.weight", 0.2), ("mid.bias", 0.0)):
        twin = start.get_parameter(name)
        twin.grad = model.get_parameter(name).grad
        torch.optim.AdamW([twin], lr=0.005, betas=(0.9, 0.95), weight_decay=decay).step()
        torch.testing.assert_close(model.get_parameter(name), twin)
    assert "mid.weight" in optimizer.routing() and len(optimizer.param_groups) == 1


@pytest.mark.parametrize("kind", [Muon, NorMuon, Dion3])
@pytest.mark.parametrize("frozen", ["head", "mid", "conv", "embed"])
def test_thawing_before_the_first_step_is_like_never_having_frozen(kind, frozen):
    runs = []
    for freezes in (False, True):
        model = probe().requires_grad_(True)
        model[frozen].requires_grad_(not freezes)
        optimizer = kind.for_model(model, lr=0.04, adamw_lr=0.01, adamw_weight_decay=0.3)
        for seed in (1, 2):
            step(model.requires_grad_(True), optimizer, seed)
        runs.append(model.state_dict())
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["frozen again", "thawed", "pickled", "checkpoint"])
def test_a_run_resumes_after_a_thaw(way, tmp_path):
    model = probe()
    optimizer = Muon.for_model(model, lr=0.04, adamw_lr=0.01)
    step(model, optimizer, 1)
    step(model.requires_grad_(True), optimizer, 2)
    twin = probe().requires_grad_(True) if way == "thawed" else probe()
    resumed = Muon.for_model(twin)
    with warnings.catch_warnings():
        if way == "thawed":
            warnings.filterwarnings("ignore", "Muon keeps .* saved with. It now has 1 group")
        if way == "pickled":
            twin, resumed = copy.deepcopy((model, optimizer))
        elif way == "checkpoint":
            dcp.save(state_dict.get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
            saved = state_dict.get_optimizer_state_dict(twin.requires_grad_(True), resumed)
            dcp.load(saved, checkpoint_id=tmp_path)
            state_dict.set_optimizer_state_dict(twin, resumed, saved)
        else:
            resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    twin.load_state_dict(model.state_dict())
    step(model, optimizer, 3)
    step(twin.requires_grad_(True), resumed, 3)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_grad_scaler_and_zero_grad_reach_a_layer_from_its_first_gradient():
    model = probe()
    optimizer, scaler = Muon.for_model(model), torch.amp.GradScaler("cpu", init_scale=256.0)
    model.mid.requires_grad_(True)
    scaler.scale(model.mid.bias.sum()).backward()
    scaler.unscale_(optimizer)
    assert model.mid.bias.grad.tolist() == [1.0] * 8
    optimizer.zero_grad()
    assert model.mid.bias.grad is None


def test_a_thawed_layer_can_still_be_given_a_group_of_its_own():
    model = probe()
    optimizer = Muon.for_model(model)
    step(model.requires_grad_(True), optimizer, 1)
    optimizer.add_param_group({"params": model.mid.parameters(), "algorithm": "adamw", "lr": 0.0})
    before = copy.deepcopy(model)
    step(model, optimizer, 2)
    assert torch.equal(model.mid.weight, before.mid.weight)
    assert not torch.equal(model.conv.weight, before.conv.weight)
