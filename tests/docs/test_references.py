"""Whatever the Markdown links to or names exists. Uses only the standard library."""

import re
import unittest
from pathlib import Path

from pages import ROOT, Page, all_pages, project_files

NAME = re.compile(r"\b(?:muon|MUON)_\w+")


def broken_links(page):
    for link in page.links():
        if re.match(r"[a-z]+:", link):
            continue
        file, _, anchor = link.partition("#")
        target = page.path.parent / file if file else page.path
        if not target.exists() or (anchor and anchor not in Page.read(target).anchors()):
            yield link


def source_names():
    here = Path(__file__).resolve().parent
    files = [path for path in project_files() if path.suffix != ".md" and path.parent != here]
    return {name for path in files for name in NAME.findall(path.read_text("utf-8", "replace"))}


def unknown_names(page, known):
    """A name that ends in `_` or `_NAME` is a prefix. A diff is of another project's code."""
    foreign = {name for _, code in page.blocks("diff") for name in NAME.findall(code)}
    for name in sorted(set(NAME.findall(page.text)) - known - foreign):
        prefix = name.removesuffix("NAME")
        if not (prefix.endswith("_") and any(other.startswith(prefix) for other in known)):
            yield name


def unknown_fields(page):
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "include/muon.h").read_text("utf-8"), flags=re.DOTALL)
    structs = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.DOTALL))
    for struct, field in re.findall(r"\b(muon_\w+)(?:\.|::)(\w+)", page.text):
        if struct in structs and field not in re.findall(r"(\w+);", structs[struct]):
            yield f"{struct}.{field}"


def unknown_commands(page):
    for name in re.findall(r"\./dev ([a-z][a-z-]*)", page.text):
        if not (ROOT / "tools/dev" / f"{name}.sh").is_file():
            yield name


class References(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.known = source_names()

    def assert_none(self, faults_of):
        found = {str(page.path.relative_to(ROOT)): list(faults_of(page)) for page in all_pages()}
        self.assertIn("docs/concepts.md", found)
        faults = {path: each for path, each in found.items() if each}
        self.assertFalse(faults)

    def test_every_link_and_anchor_leads_somewhere(self):
        self.assert_none(broken_links)

    def test_every_name_is_in_the_source(self):
        self.assert_none(lambda page: unknown_names(page, self.known))

    def test_every_field_is_in_the_header(self):
        self.assert_none(unknown_fields)

    def test_every_dev_command_exists(self):
        self.assert_none(unknown_commands)

    def test_every_page_has_one_title_and_no_html(self):
        self.assert_none(lambda page: [] if len(page.titles()) == 1 else [page.titles()])
        self.assert_none(Page.html)

    def test_the_readme_lists_every_page(self):
        pages = {f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")}
        self.assertEqual(pages - set(Page.read("README.md").links()), set())

    def test_each_kind_of_fault_is_found(self):
        page = Page(
            ROOT / "docs/concepts.md",
            "# One\n[a](c.md#linking) [b](c.md#nowhere) [`c`](none.md) [d](#promises) <br>\n"
            "`muon_version` `muon_verse` `MUON_ROLE_` `MUON_ROLL_` `./dev test` `./dev toast`\n"
            "`muon_view.heads` `muon_view.tails`\n```sh\n# a comment\n```\n",
        )
        self.assertEqual(list(broken_links(page)), ["c.md#nowhere", "none.md"])
        self.assertEqual(list(unknown_names(page, self.known)), ["MUON_ROLL_", "muon_verse"])
        self.assertEqual(list(unknown_fields(page)), ["muon_view.tails"])
        self.assertEqual(list(unknown_commands(page)), ["toast"])
        self.assertEqual((page.titles(), page.html()), (["One"], ["<br>"]))


if __name__ == "__main__":
    unittest.main()
