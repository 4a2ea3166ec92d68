"""What a copy of muon.h declares."""

import re
from pathlib import Path

CURRENT = Path(__file__).parents[2] / "include" / "muon.h"
RELEASES = sorted(Path(__file__).parent.glob("version-*"))


def without_comments(text):
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


def functions(text):
    """Each function's name, and its declaration."""
    found = re.findall(r"^MUON_API ([^;]*?(muon_\w+)\([^;]*);", without_comments(text), re.M)
    return {name: declaration for declaration, name in found}


def structs(text):
    """Each struct's name, and the text between its braces."""
    return dict(re.findall(r"typedef struct (muon_\w+) \{(.*?)\}", without_comments(text), re.S))


def fields(text):
    return [
        (name, field)
        for name, body in structs(text).items()
        for field in re.findall(r"(\w+);", body)
    ]


def enumerators(text):
    return re.findall(r"(MUON_\w+) = ", without_comments(text))
