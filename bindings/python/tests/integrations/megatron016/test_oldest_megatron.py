"""The oldest release that we claim. Its wheel has no training loop, so configs are hand-built."""

from pathlib import Path

from support import torchrun


def test_both_entry_points_follow_megatrons_muon_and_resume_release_1():
    print(torchrun(2, Path(__file__).with_name("entry_points.py")))
