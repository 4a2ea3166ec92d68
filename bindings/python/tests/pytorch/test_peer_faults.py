"""What survivors see when a gloo rank misbehaves; peer_faults.py plays the ranks."""

import re
from pathlib import Path

import pytest
from support import python, require

require("torch", load=False)

LOST = "(Transport|PeerTimeout)Error: "
# What ranks 0 and 1 raise. One may hear of a fault first from the other, as a lost connection.
EXPECTED = {
    "killed": ("TransportError: ",) * 2,
    "exited": ("TransportError: ",) * 2,
    "stopped": (LOST,) * 2,
    "late": (LOST,) * 2,
    "absent": (r"PeerTimeoutError: ranks \[2\] did not reach",) * 2,
    "bad_argument": ("InvalidArgumentError: .*rank 2",) * 2,
    "bad_rate": ("InvalidArgumentError: .*rank 2",) * 2,
    "interrupted": ("KeyboardInterrupt", "TransportError: "),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    output = python(Path(__file__).with_name("peer_faults.py"), folder, *EXPECTED, "forked")

    def read(name):
        assert (folder / name).exists(), output
        return (folder / name).read_text()

    return read


@pytest.mark.parametrize("fault", EXPECTED)
def test_survivors_raise_keep_their_weights_can_save_and_exit_cleanly(report, fault):
    for rank, pattern in enumerate(EXPECTED[fault]):
        seen = report(f"{fault}.{rank}")
        assert re.match(pattern, seen), seen
        assert seen.endswith("unchanged=True\nok")
    assert report(f"{fault}.codes") == "[0, 0]"


@pytest.mark.parametrize("fault", ["killed", "stopped", "late"])
def test_the_missing_rank_is_named(report, fault):
    assert "global rank 2" in report(f"{fault}.0") + report(f"{fault}.1")


def test_the_rank_with_the_bad_argument_is_told_the_cause(report):
    assert "w: it is a DTensor, but its gradient is a plain tensor" in report("bad_argument.2")


@pytest.mark.parametrize("fault", ["bad_argument", "bad_rate", "late", "absent", "interrupted"])
def test_training_goes_on_when_all_ranks_are_back(report, fault):
    assert [report(f"{fault}.{rank}.next") for rank in range(3)] == ["ok"] * 3


def test_a_forked_child_is_refused_and_does_its_parent_no_harm(report):
    assert re.match("InvalidStateError: .*fork", report("forked.child"))
    assert [report(f"forked.{rank}").split()[0] for rank in range(3)] == ["ok"] * 3
