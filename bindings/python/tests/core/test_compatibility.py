"""What version 1.0 promised. The frameworks' suites hold their own packages to it."""

import pickle
import typing

import pytest
from support import surface

import meshmuon
from meshmuon._marshal import STRATEGIES
from meshmuon.cli.arguments import make_parser


def test_the_names_and_signatures_of_version_1_hold():
    surface.check(meshmuon)


def test_the_command_has_the_flags_of_version_1():
    assert surface.broken(surface.promised("command"), surface.flags(make_parser())) == []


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
    lines = surface.broken(surface.promised("meshmuon"), surface.listing(meshmuon))
    assert [line.partition("(")[0] for line in lines] == ["Optimizer.plan", "orthogonalize"]


def test_pickles_name_only_public_classes():
    view = meshmuon.MatrixView(heads=2)
    param = meshmuon.Param("w", (4, 4), [meshmuon.Shard(0)], view=view)
    values = [param, meshmuon.Group(), meshmuon.BucketConfig("*")]
    data = pickle.dumps([meshmuon.PeerTimeoutError("late"), *values])
    assert b"meshmuon._" not in data
    assert pickle.loads(data)[1:] == values


def test_config_libraries_can_read_the_fields_types():
    assert typing.get_type_hints(meshmuon.BucketConfig)["max_bytes"] is int
    assert typing.get_type_hints(meshmuon.Param)["view"] == meshmuon.MatrixView | None


def test_a_value_from_a_newer_library_gets_a_name():
    assert STRATEGIES.name(99) == "unknown_99"
