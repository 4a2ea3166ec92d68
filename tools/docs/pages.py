"""Turns the manual's Markdown, which is written for a checkout, into Doxygen's input."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "include" / "muon.h"
FENCE = re.compile(r"(^```.*?^```$)", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"(!?\[[^\]]*\])\(([^)\s]+)\)")


class Stage:
    """A folder of the pages that the README leads to, and the other files that they link to."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pages: list[Path] = [ROOT / "README.md"]
        self._sources: set[Path] = set()

    def fill(self) -> list[str]:
        """Writes Doxygen's input, and gives the pages in the order of the README's table."""
        self._copy(HEADER, HEADER.relative_to(ROOT))
        (self._folder / "pages").mkdir()
        (self._folder / "sources").mkdir()
        for page in self._pages:  # It grows as links are followed.
            (self._folder / "pages" / staged_name(page)).write_text(self._convert(page))
        if orphans := set(ROOT.glob("docs/*.md")) - set(self._pages):
            raise SystemExit(f"no link leads from the README to {', '.join(map(str, orphans))}")
        commands = [f"/** @example {source} */\n" for source in sorted(self._sources)]
        (self._folder / "examples.dox").write_text("".join(commands))
        readme, *others = self._pages
        text = readme.read_text()
        others.sort(key=lambda page: text.rfind(f"({page.relative_to(ROOT)})") % len(text))
        return [f"pages/{staged_name(page)}" for page in (readme, *others)]

    def _convert(self, page: Path) -> str:
        parts = FENCE.split(page.read_text())
        for index in range(0, len(parts), 2):
            parts[index] = LINK.sub(lambda m: self._link(page, m[1], m[2]), parts[index])
        return "".join(parts)

    def _link(self, page: Path, text: str, link: str) -> str:
        # Doxygen shows the backticks in the text of a link to a heading.
        shown = text.replace("`", "") if "#" in link else text
        return f"{shown}({self._follow(page, link)})"

    def _follow(self, page: Path, link: str) -> str:
        if "://" in link or link.startswith("#"):
            return link
        name, mark, anchor = link.partition("#")
        target = (page.parent / name).resolve()
        if not target.is_file():
            raise SystemExit(f"{page}: the link to {link} leads to no file")
        if target.suffix == ".md":
            if target not in self._pages:
                self._pages.append(target)
            return staged_name(target) + mark + anchor
        if target.suffix == ".svg":
            self._copy(target, Path("pages", target.name))
            return target.name
        if target == HEADER:
            return f"@ref {HEADER.name}"
        source = target.relative_to(ROOT)
        self._sources.add(source)
        self._copy(target, "sources" / source)
        return f"@ref {source}"

    def _copy(self, source: Path, destination: Path) -> None:
        (self._folder / destination).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, self._folder / destination)


def staged_name(page: Path) -> str:
    return "-".join(page.relative_to(ROOT).parts).removeprefix("docs-")
