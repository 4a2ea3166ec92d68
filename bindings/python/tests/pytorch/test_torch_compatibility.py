"""What each release promised to PyTorch's users: its names, what it saved, and its manual."""

import ast
import io
import pickle

import pytest
from support import TESTS, manual, releases, require, surface

torch = require("torch")

from support import stored_runs  # noqa: E402
from support.stored_runs import BEFORE, RUNS  # noqa: E402

import meshmuon.megatron  # noqa: E402
import meshmuon.torch  # noqa: E402
from meshmuon.torch import Attention, BucketConfig, MatrixView, Muon, Sharding  # noqa: E402

SHAPES = {"qkv": (8, 3), "half": (2, 3), "bias": (3,)}
# The run whose state after two steps is stored. A new optimizer learns all this from that state.
GROUPS = {
    "qkv": {
        "view": MatrixView(sections=(4, 2, 2), query_groups=2),
        "attention": Attention("qkv_interleaved", query_heads=4, key_heads=2, head_size=1),
        "options": {"momentum_form": "bias_corrected", "qk_threshold": 50.0},
        "ns_coefficients": "quintic",
        "strategy": "owner",
        "lr": 0.1,
    },
    "half": {"adjust_lr_fn": "match_rms_adamw", "momentum": 0.8, "lr": 0.1},
    "bias": {"betas": (0.8, 0.9), "lr": 0.05},
}


def values(name, seed):
    dtype = torch.bfloat16 if name == "half" else torch.float32
    angles = torch.arange(float(torch.Size(SHAPES[name]).numel())).square() + seed
    return angles.sin().reshape(SHAPES[name]).to(dtype)


def make(weights, groups, **options):
    params = {name: torch.nn.Parameter(weight) for name, weight in weights.items()}
    described = [{"params": [(name, params[name])], **groups.get(name, {})} for name in SHAPES]
    described[-1]["algorithm"] = "adamw"
    return Muon(described, master_weights=True, **options), params


def step(optimizer, params, seed):
    for name, param in params.items():
        param.grad = values(name, seed)
    optimizer.step(logits={params["qkv"]: torch.tensor([10.0, 80.0, 20.0, 60.0])})


def after_two_steps(**options):
    optimizer, params = make({name: values(name, 0) for name in SHAPES}, GROUPS, **options)
    for seed in (1, 2):
        step(optimizer, params, seed)
    return optimizer, params


def with_tensors(stored):
    """A tensor is stored as {"dtype": name, "values": nested lists}."""
    if not isinstance(stored, dict):
        return stored
    if stored.keys() == {"dtype", "values"}:
        return torch.tensor(stored["values"], dtype=getattr(torch, stored["dtype"]))
    return {key: with_tensors(value) for key, value in stored.items()}


def test_the_names_and_signatures_of_every_release_hold():
    surface.check(meshmuon.torch)
    surface.check(meshmuon.megatron)


def test_a_state_dict_of_version_1_resumes_the_run():
    stored = with_tensors(ast.literal_eval((TESTS / "version-1/state_dict.txt").read_text()))
    resumed = make(stored["weights"], {})
    resumed[0].load_state_dict(stored["state_dict"])
    unbroken = after_two_steps()
    for run in (resumed, unbroken):
        step(*run, seed=3)
    torch.testing.assert_close(resumed[1], unbroken[1], rtol=1e-4, atol=1e-4)
    ours, theirs = (optimizer.state_dict() for optimizer, _ in (resumed, unbroken))
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=1e-4, atol=1e-4)
    assert ours["param_groups"] == theirs["param_groups"]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def stopped(run):
    model = run.model()
    optimizer = run.make(model)
    run.take_steps(optimizer, dict(model.named_parameters()), BEFORE)
    return model, optimizer


def seeds_in(state_dict):
    return {group.get("rounding_seed") for group in state_dict["param_groups"]}


def assert_resumes(run, name, weights, state_dict):
    for release, data in releases.samples(f"torch/{name}.pt", saved((weights, state_dict))):
        stored_weights, stored_state = torch.load(io.BytesIO(data), weights_only=True)
        for has_moments in (True, False):
            model = run.model()
            optimizer = run.blank(model)
            model.load_state_dict(stored_weights)
            optimizer.load_state_dict(stored_state)
            if not has_moments:
                optimizer.state.clear()
            errors = run.errors(optimizer, dict(model.named_parameters()))
            # Without its moments every parameter that had any goes astray, so all of them count.
            astray = {each for each, error in errors.items() if not error < run.tolerance}
            assert astray == (set() if has_moments else {*run.trained_at(2)}), (release, errors)
        assert seeds_in(optimizer.state_dict()) == seeds_in(state_dict), release


@pytest.mark.filterwarnings("error:Muon", "ignore:Muon.*saved")
@pytest.mark.parametrize("name", RUNS)
def test_the_state_dicts_of_every_release_resume_the_run(name):
    model, optimizer = stopped(RUNS[name])
    assert_resumes(RUNS[name], name, dict(model.state_dict()), optimizer.state_dict())


@pytest.mark.filterwarnings("error:Muon", "ignore::UserWarning")
def test_what_fsdp1_gathered_in_every_release_resumes_the_run(monkeypatch):
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    run = stored_runs.GATHERED
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        unsharded = torch.distributed.fsdp.ShardingStrategy.NO_SHARD
        model = FSDP(run.model(), sharding_strategy=unsharded, device_id=torch.device("cpu"))
        optimizer = run.make(model)
        for number in BEFORE:
            model(number).backward()
            optimizer.step()
            optimizer.zero_grad()
        gathered = dict(model.state_dict()), FSDP.optim_state_dict(model, optimizer)
        optimizer.close()
    finally:
        torch.distributed.destroy_process_group()
    assert_resumes(run, "fsdp1", *gathered)


class PublicUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert "meshmuon" not in module or module in ("meshmuon", "meshmuon.torch")
        return super().find_class(module, name)


@pytest.mark.parametrize("name", RUNS)
def test_the_pickles_of_every_release_resume_the_run(name):
    run = RUNS[name]
    model, optimizer = stopped(run)
    params = {each: model.get_parameter(each) for each in run.rules}
    for release, data in releases.samples(
        f"torch/{name}.pickle", pickle.dumps((optimizer, params))
    ):
        errors = run.errors(*PublicUnpickler(io.BytesIO(data)).load())
        assert all(error < run.tolerance for error in errors.values()), (release, errors)


def test_a_pickled_optimizer_names_only_public_classes():
    optimizer, _ = after_two_steps(buckets=[BucketConfig("*")], sharding=Sharding())
    assert type(PublicUnpickler(io.BytesIO(pickle.dumps(optimizer))).load()) is Muon


def test_the_manuals_code_runs():
    names = manual.run_here("pytorch.md")
    assert [stats.num_updated for stats in names["optimizer"].last_stats] == [
        len(list(names["model"].parameters()))
    ]
