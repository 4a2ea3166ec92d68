"""What each release promised. The frameworks' suites hold their own packages to it."""

import dataclasses
import pickle
import typing

import numpy as np
import pytest
from support import reference, releases, surface

import meshmuon
from meshmuon._marshal import STRATEGIES
from meshmuon.cli.arguments import make_parser


def test_the_names_and_signatures_of_every_release_hold():
    surface.check(meshmuon)


def test_the_command_has_the_flags_of_every_release():
    assert surface.breaks("command", surface.flags(make_parser())) == []


def test_the_plan_has_the_keys_of_every_release():
    params = [meshmuon.Param("w", (8, 6), {"shard": meshmuon.Shard(0)})]
    mesh = meshmuon.Mesh.plan_only({"replicate": 2, "shard": 2})
    keys = surface.json_keys(meshmuon.Optimizer(params, mesh=mesh).plan(), "plan")
    assert surface.breaks("plan_json", sorted(keys)) == []


@pytest.mark.parametrize(
    ("now", "kept"),
    [
        ("f(a, b=1, *, c=2, new=3)", True),
        ("f(a, b=1, new=3, *, c=2)", True),
        ("f(a=0, b=1, c=2)", True),
        ("g(a, b=1, *, c=2)", False),
        ("f", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, d=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(a, new=3, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2, new)", False),
    ],
)
def test_the_listing_allows_additions_and_nothing_else(now, kept):
    assert (surface.broken(["f(a, b=1, *, c=2)"], [now, "new()"]) == []) == kept


def test_the_listing_catches_a_break_in_the_package(monkeypatch):
    monkeypatch.delattr(meshmuon.Optimizer, "plan")
    monkeypatch.setitem(meshmuon.orthogonalize.__kwdefaults__, "ns_steps", 6)
    monkeypatch.setattr(meshmuon.Mesh, "added", lambda self: None, raising=False)
    monkeypatch.delattr(meshmuon.Mesh, "nodes")
    monkeypatch.delenv("MUON_FREEZE", raising=False)
    lines = surface.breaks("meshmuon", surface.listing(meshmuon))
    assert [line.partition("(")[0] for line in lines][:5] == [
        "version-1: Optimizer.plan",
        "version-1: orthogonalize",
        "version-1.1: Mesh.nodes",
        "version-1.1: Optimizer.plan",
        "version-1.1: orthogonalize",
    ]


def test_a_new_field_needs_a_default_for_older_pickles(monkeypatch):
    monkeypatch.delattr(meshmuon.StepStats, "num_overflow")
    found = surface.new_fields_without_defaults(meshmuon)
    assert list(found) == ["version-1: StepStats.num_overflow"]


def test_pickles_name_only_public_classes():
    view = meshmuon.MatrixView(heads=2)
    param = meshmuon.Param("w", (4, 4), [meshmuon.Shard(0)], view=view)
    values = [param, meshmuon.Group(), meshmuon.BucketConfig("*")]
    data = pickle.dumps([meshmuon.PeerTimeoutError("late"), *values])
    assert b"meshmuon._" not in data
    assert pickle.loads(data)[1:] == values


RATES = {"lr": 0.02, "weight_decay": 0.1, "beta2": 0.9, "fraction": 0.5, "cautious": True}


@pytest.mark.parametrize("algorithm", ["normuon", "adamuon", "dion2", "dion3"])
def test_the_descriptions_that_every_release_pickled_train_alike(algorithm):
    group = meshmuon.Group(algorithm=algorithm, momentum_form="sum", nesterov=False, **RATES)
    param = meshmuon.Param("w", (12, 8), offload_state=True)
    start, *grads = (reference.random(12, 8, seed=seed) for seed in range(4))
    expected = reference.variant(algorithm, start, grads, **RATES)
    for release, data in releases.samples(f"core/{algorithm}.pickle", pickle.dumps((param, group))):
        stored_param, stored_group = pickle.loads(data)
        assert (stored_param, stored_group) == (param, group), release
        optimizer, weight = meshmuon.Optimizer([stored_param], stored_group), start.copy()
        for grad in grads:
            optimizer.step([weight], [grad])
        assert reference.error(weight - start, expected - start) < 1e-3, release


def test_the_results_that_every_release_pickled_open_whole():
    param = meshmuon.Param("w", (12, 8), master_weights=True)
    optimizer = meshmuon.Optimizer([param], meshmuon.Group.preset("normuon"))
    weight, grad = np.ones((2, 12, 8), np.float16)
    stats = optimizer.step([weight], [grad])
    results = meshmuon.algorithm_info("lion"), optimizer.state_info("w"), optimizer.info, stats
    for release, data in releases.samples("core/results.pickle", pickle.dumps(results)):
        lion, states, info, stats = stored = pickle.loads(data)
        assert stored[:2] == results[:2], release
        assert (lion.has_matrices, [state.role for state in lion.states]) == (False, ["momentum"])
        assert [state.shape for state in states] == [(12, 8), (12,), (12, 8)]
        assert dataclasses.asdict(info)["modelled_seconds"] > 0
        assert dataclasses.asdict(stats)["outcomes"] == {"w": "updated"}


def test_config_libraries_can_read_the_fields_types():
    assert typing.get_type_hints(meshmuon.BucketConfig)["max_bytes"] is int
    assert typing.get_type_hints(meshmuon.Param)["view"] == meshmuon.MatrixView | None


def test_a_value_from_a_newer_library_gets_a_name():
    assert STRATEGIES.name(99) == "unknown_99"
