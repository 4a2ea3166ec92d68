"""Reads the project's Markdown: headings, links and blocks of code."""

import functools
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ".ci bindings cmake docs env examples include kernels src tests tools"
OUTPUTS = {"__pycache__", "build", "target"}

FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^(#+) (.+)$", re.MULTILINE)
SPAN = re.compile(r"`[^`]+`")


@functools.cache
def project_files():
    """The project's own files, found without git, which an unpacked archive lacks."""
    files = [path for path in ROOT.iterdir() if path.is_file()]
    for top in FOLDERS.split():
        for folder, children, names in os.walk(ROOT / top):
            children[:] = [name for name in children if name not in OUTPUTS and name[0] != "."]
            files += [Path(folder, name) for name in names]
    return sorted(path for path in files if path.is_file())


@dataclass(frozen=True)
class Page:
    path: Path
    text: str

    @classmethod
    def read(cls, path):
        return cls(ROOT / path, (ROOT / path).read_text(encoding="utf-8"))

    @functools.cached_property
    def prose(self):
        """The text with its blocks blanked out, so that positions stay as they are."""
        return FENCE.sub(lambda found: " " * len(found[0]), self.text)

    def titles(self):
        return [title for marks, title in HEADING.findall(self.prose) if marks == "#"]

    def anchors(self):
        """The names that GitHub gives the headings."""
        seen, anchors = Counter(), set()
        for _, title in HEADING.findall(self.prose):
            name = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            anchors.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
        return anchors

    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", SPAN.sub("", self.prose))

    def html(self):
        return re.findall(r"<[/!]?[a-zA-Z-]+(?:\s[^<>]*)?/?>", SPAN.sub("", self.prose))

    def blocks(self, language):
        """Each block of that language, as (the heading above it, its code)."""
        return [
            (HEADING.findall(self.prose[: found.start()])[-1][1], found[2])
            for found in FENCE.finditer(self.text)
            if found[1] == language
        ]

    def block(self, heading, language):
        found = [code for above, code in self.blocks(language) if above == heading]
        assert len(found) == 1, f"{self.path}: {len(found)} {language} blocks under '{heading}'"
        return found[0]

    def run(self, heading, **variables):
        """Runs the Python under a heading, given what it takes for granted. Returns its names."""
        exec(compile(self.block(heading, "python"), f"{self.path}: {heading}", "exec"), variables)
        return variables


def all_pages():
    return [Page.read(path) for path in project_files() if path.suffix == ".md"]


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]
