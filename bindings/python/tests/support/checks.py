"""Launches a script whose ranks make many checks, since a launch costs seconds."""

import re

import pytest

from support import python


def checks_in(script):
    return re.findall(r"^def check_(\w+)\(", script.read_text(), re.MULTILINE)


def forking(ranks, script, folder, *checks, **options):
    """In place of `torchrun`, for a script that forks its own ranks."""
    return python(script, folder, ranks, *checks, **options)


class Job:
    """Launches `script FOLDER CHECK...`, whose ranks leave a file for each check passed."""

    def __init__(self, launch, ranks, script, folder, checks, **options):
        self.ranks, self.folder = ranks, folder
        try:
            self.output, self.exited_cleanly = (
                launch(ranks, script, folder, *checks, **options),
                True,
            )
        except AssertionError as failure:
            self.output, self.exited_cleanly = str(failure), False

    def assert_passed(self, check):
        """Also prints the ranks' lines that start with its name, which give measured errors."""
        assert len(list(self.folder.glob(f"{check}.*.passed"))) == self.ranks, self.output
        said = {
            line for line in self.output.splitlines() if line.startswith((f"{check}:", f"{check}."))
        }
        print(*sorted(said), sep="\n")


def shared_job(launch, ranks, script, checks, **options):
    """A fixture: one `Job` for all of a module's tests."""

    @pytest.fixture(scope="module")
    def job(tmp_path_factory):
        return Job(launch, ranks, script, tmp_path_factory.mktemp("ranks"), checks, **options)

    return job
