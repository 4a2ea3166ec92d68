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


def declarations(text):
    """Each prototype, typedef, field and enum tag as it is spelled."""
    code = without_comments(text)
    found = list(functions(text).values()) + re.findall(r"typedef [^{;]*;|enum \w+", code)
    for name, body in structs(text).items():
        found += [f"{name}: {field}" for field in body.split(";")[:-1] if "reserved" not in field]
    return {" ".join(each.split()) for each in found}


def enumerators(text):
    return re.findall(r"(MUON_\w+) = ", without_comments(text))
