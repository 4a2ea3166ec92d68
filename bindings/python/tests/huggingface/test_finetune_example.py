"""How examples/python/finetune_fsdp.py divides its text among the ranks."""

import runpy

import pytest
from support import ROOT, require

torch = require("torch")
require("transformers")


@pytest.fixture(scope="module")
def deal():
    return runpy.run_path(str(ROOT / "examples/python/finetune_fsdp.py"))["deal"]


def test_the_shortest_text_gives_every_rank_something_to_train_on(deal):
    shares = deal(torch.arange(24), ranks=2, batch=2, length=4)
    assert [share.shape for share in shares] == [(3, 4), (3, 4)]
    assert sorted(torch.cat(shares).flatten().tolist()) == list(range(24))


@pytest.mark.parametrize("count", [0, 3, 23])
def test_a_shorter_one_is_refused_on_every_rank(deal, count):
    with pytest.raises(SystemExit, match=f"has {count} tokens, but needs at least 24"):
        deal(torch.arange(count), ranks=2, batch=2, length=4)
