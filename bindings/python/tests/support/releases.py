"""What each release promised and stored, from the `version-*` folders.

With MUON_FREEZE=ON, a test first writes any file that the package's own version lacks. No file is
ever written twice.
"""

import os

import meshmuon
from support import TESTS


def frozen(name, today):
    """The bytes of the file `name` in each release that has it, by the release's folder.

    `today` is what the package would put in that file.
    """
    version = ".".join(meshmuon.__version__.split(".")[:2])
    own = TESTS / f"version-{version}" / name
    if os.environ.get("MUON_FREEZE") == "ON" and not own.exists():
        own.parent.mkdir(parents=True, exist_ok=True)
        own.write_bytes(today)
    paths = {folder.name: folder / name for folder in sorted(TESTS.glob("version-*"))}
    found = {release: path.read_bytes() for release, path in paths.items() if path.exists()}
    assert found, f"no release has {name}"
    return found


def samples(name, today):
    """What each release stored under `name`, and then what the package stores."""
    return {**frozen(name, today), "today": today}.items()
