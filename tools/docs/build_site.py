"""Builds the Doxygen site. A warning, a dead link or a public name without an entry fails it."""

import argparse
import html
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tools.docs.pages import HEADER, Stage

TOOLS = Path(__file__).resolve().parent
ADDRESS = re.compile(r'<(?:a|img|object)\b[^>]*?\b(?:href|src|data)="([^"]+)"')


def dead_links(site: Path) -> list[str]:
    pages = {page.name: page.read_text() for page in site.glob("*.html")}
    problems = []
    for name, text in pages.items():
        if name.startswith("globals"):  # Doxygen's own index links to letters that it leaves out.
            continue
        for address in set(ADDRESS.findall(text)):
            if re.match(r"\w+:", address):
                continue
            file, _, anchor = html.unescape(address).partition("#")
            found = (site / (file or name)).is_file()
            if not found or (anchor and f'"{anchor}"' not in pages.get(file or name, "")):
                problems.append(f"{name} has a dead link to {address}")
    return problems


def ungrouped_names(site: Path) -> list[str]:
    """Doxygen warns of a name without a comment, but not of one outside the handles' groups."""
    code = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    names = re.compile(r"\b(?:muon|MUON)_\w+")
    grouped = names.findall(" ".join(page.read_text() for page in site.glob("group__*.html")))
    missing = set(names.findall(code)) - set(grouped) - {"MUON_H", "MUON_API"}
    return [f"{name} is in no group of the reference" for name in sorted(missing)]


def write_layout(doxygen: str, layout: Path) -> None:
    subprocess.run([doxygen, "-l", layout], stdout=subprocess.DEVNULL, check=True)
    navigation = (TOOLS / "navigation.xml").read_text()
    layout.write_text(re.sub("(?s)<navindex>.*</navindex>", navigation, layout.read_text()))


def run_doxygen(doxygen: str, version: str, stage: Path) -> None:
    write_layout(doxygen, stage / "layout.xml")
    # Pages appear in the order of the input.
    inputs = " ".join([*Stage(stage).fill(), "include/muon.h", "examples.dox"])
    variables = {"MUON_VERSION": version, "MUON_DOCS_TOOLS": str(TOOLS), "MUON_DOCS_INPUT": inputs}
    command = [doxygen, str(TOOLS / "Doxyfile")]
    if subprocess.run(command, cwd=stage, env=os.environ | variables, check=False).returncode:
        raise SystemExit("Doxygen failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--doxygen", required=True)
    parser.add_argument("--version", required=True)
    parser.add_argument("output", type=Path, help="the folder to replace with the site")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as stage:
        run_doxygen(arguments.doxygen, arguments.version, Path(stage))
        site = Path(stage, "html")
        if problems := dead_links(site) + ungrouped_names(site):
            raise SystemExit("\n".join(problems))
        if arguments.output.exists():
            shutil.rmtree(arguments.output)
        shutil.move(site, arguments.output)


if __name__ == "__main__":
    main()
