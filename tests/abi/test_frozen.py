"""Holds muon.h and libmuon.so to what has been released, and shows that each check can fail."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import header

HERE = Path(__file__).parent
PINNED = HERE / "pinned.txt"
TEXT = header.CURRENT.read_text()


def edited(old, new):
    assert TEXT.count(old) == 1, old
    return TEXT.replace(old, new)


def grown():
    """The header of a later release, with a new function, enum value and field in each struct."""
    text = re.sub(r"\n\} (muon_(?!box;|message;)\w+);", r"\n  int64_t added;\n} \1;", TEXT)
    text = text.replace("MUON_DEVICE_CPU = 0,", "MUON_DEVICE_CPU = 0, MUON_DEVICE_ADDED = 99,")
    return text.replace("MUON_API int32_t", "MUON_API void muon_added(void);\nMUON_API int32_t")


def layout(text):
    """The lines of pinned.txt that this header gives, according to the compiler."""
    prints = [
        f'printf("{name}.{field} %zu %zu\\n", offsetof({name}, {field}),'
        f" sizeof((({name}*)0)->{field}));"
        for name, field in header.fields(text)
        if field != "reserved"
    ] + [f'printf("{name} %d\\n", {name});' for name in header.enumerators(text)]
    source = f"{text}\n#include <stdio.h>\nint main(void) {{ {' '.join(prints)} }}"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "layout"
        compile_it = [os.environ.get("CC", "cc"), "-xc", "-", "-o", program]
        subprocess.run(compile_it, input=source, text=True, check=True)
        return subprocess.check_output(program, text=True).splitlines()


def numbers(lines):
    rows = [line.split() for line in lines if not line.startswith("#")]
    return {name: [int(value) for value in values] for name, *values in rows}


def pinned():
    return numbers(PINNED.read_text().splitlines())


def differences(old, new):
    """The names whose old numbers the new ones do not keep. A limit may rise."""
    return {
        name
        for name, values in old.items()
        if new.get(name) != values
        and not (name.startswith("MUON_MAX_") and new.get(name, []) > values)
    }


def moved(text):
    return differences(pinned(), numbers(layout(text)))


def respelled(text):
    """What a release declared and this header does not: swapped arguments, a lost const."""
    released = [header.declarations((each / "muon.h").read_text()) for each in header.RELEASES]
    return set().union(*released) - header.declarations(text)


def without_growth(report):
    """abidiff's findings, less the structs that only gained fields past their old end. Its own
    suppression for that would hide every other change to those structs too."""
    growth = re.compile(
        r"'struct muon_\w+[^\n]*' changed:\n"
        r"  type size changed from (\d+) to \d+ \(in bits\)\n"
        r"  \d+ data member insertions?:((?:\n    '[^\n]*', at offset \d+ \(in bits\)[^\n]*)+)"
    )
    findings = []
    for finding in re.sub(r"(?m)^.* summary: .*$", "", report).strip().split("\n\n"):
        match = growth.fullmatch(finding.strip())
        if not match or min(map(int, re.findall(r"offset (\d+)", match[2]))) < int(match[1]):
            findings.append(finding)
    return "\n".join(findings)


class Pinned(unittest.TestCase):
    def test_every_offset_size_and_value_is_as_pinned(self):
        self.assertEqual(moved(TEXT), set())

    def test_everything_in_the_header_is_pinned(self):
        missing = [line for line in layout(TEXT) if line.split()[0] not in pinned()]
        self.assertEqual(missing, [], f"add these lines to {PINNED.name}")

    def test_nothing_released_has_been_unpinned(self):
        self.assertTrue(header.RELEASES)
        for release in header.RELEASES:
            released = numbers(layout((release / "muon.h").read_text()))
            self.assertEqual(differences(released, pinned()), set())

    def test_every_released_declaration_is_still_spelled_the_same(self):
        self.assertEqual(respelled(TEXT), set())
        self.assertEqual(respelled(grown()), set())
        for old, new in [
            ("const muon_placement* placements;", "muon_placement* placements;"),
            ("enum muon_norm_values", "enum muon_norms"),
            ("muon_role role, muon_tensor* tensor", "muon_tensor* tensor, muon_role role"),
        ]:
            self.assertEqual(len(respelled(edited(old, new))), 1, old)

    def test_the_library_takes_each_struct_at_the_size_that_it_was_first_released_with(self):
        table = (HERE.parents[1] / "src/api/struct_sizes.hpp").read_text()
        sizes = dict(re.findall(r"MUON_FIRST_SIZE\((muon_\w+), (\d+)\)", table))
        self.assertIn("muon_tensor", sizes)
        for release in header.RELEASES:
            text = (release / "muon.h").read_text()
            checks = [
                f"char {name}_check[sizeof({name}) == {sizes.pop(name)} ? 1 : -1];"
                for name in header.structs(text).keys() & sizes.keys()
            ]
            command = [os.environ.get("CC", "cc"), "-fsyntax-only", "-xc", "-"]
            subprocess.run(command, input=text + "\n".join(checks), text=True, check=True)

    def test_the_structs_that_the_library_gives_in_arrays_have_not_grown(self):
        first = header.fields((header.RELEASES[0] / "muon.h").read_text())
        added = {name for name, _ in set(header.fields(TEXT)) - set(first)}
        self.assertEqual(added & {"muon_box", "muon_message"}, set())

    def test_a_changed_value_or_offset_is_caught_and_growth_is_not(self):
        self.assertEqual(
            moved(edited("MUON_ROLE_GRAD = 1,", "MUON_ROLE_GRAD = 99,")), {"MUON_ROLE_GRAD"}
        )
        self.assertIn(
            "muon_tensor.ndim",
            moved(edited("  const int64_t* strides;", "  void* extra;\n  const int64_t* strides;")),
        )
        self.assertEqual(moved(edited("RANKS = 65536", "RANKS = 16")), {"MUON_MAX_RANKS"})
        self.assertEqual(moved(grown().replace("RANKS = 65536", "RANKS = 99999")), set())


def dump(library, headers):
    """The library's functions and public types, in the form of a release's libmuon.abi."""
    options = ["--headers-dir", headers, "--drop-private-types", "--exported-interfaces-only"]
    options += ["--drop-undefined-syms", "--no-architecture", "--no-elf-needed"]
    options += ["--no-corpus-path", "--no-comp-dir-path", "--no-show-locs", "--short-locs"]
    text = subprocess.check_output([os.environ.get("ABIDW", "abidw"), *options, library], text=True)
    assert "<data-member" in text, f"{library} has no debugging information"
    return text


class Abidiff(unittest.TestCase):
    """With the programs in $ABIDIFF and $ABIDW, on the shared library in $LIBRARY."""

    def compare(self, library, headers):
        """What abidiff objects to: nothing, if the library can stand in for every release."""
        reports = ""
        with tempfile.NamedTemporaryFile("w", suffix=".abi") as current:
            print(dump(library, headers), file=current, flush=True)
            for release in header.RELEASES:
                command = [os.environ["ABIDIFF"], "--no-added-syms", "--leaf-changes-only"]
                command += [release / "libmuon.abi", current.name]
                result = subprocess.run(command, capture_output=True, text=True, check=False)
                # The two lowest bits say that abidiff itself failed.
                self.assertEqual(result.returncode & 3, 0, result.stderr)
                reports += without_growth(result.stdout)
        return reports

    def compare_library_of(self, text):
        """Builds a library of empty functions from a header, which takes a fraction of a second."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "include").mkdir()
            (folder / "include" / "muon.h").write_text(text)
            bodies = [f"{each} {{ throw 0; }}" for each in header.functions(text).values()]
            (folder / "empty.cpp").write_text("\n".join(["#include <muon.h>", *bodies]))
            versions = (HERE.parents[1] / "src/api/muon.map").read_text()
            for name in header.functions(TEXT).keys() - header.functions(text).keys():
                versions = versions.replace(f"{name};", "")
            (folder / "map").write_text(versions)
            flags = ["-g", "-shared", "-fPIC", "-Iinclude", "-Wl,-soname,libmuon.so.1"]
            flags.append("-Wl,--version-script=map")
            subprocess.run([os.environ["CXX"], *flags, "empty.cpp"], cwd=folder, check=True)
            return self.compare(folder / "a.out", folder / "include")

    def test_the_library_can_stand_in_for_every_release(self):
        report = self.compare(os.environ["LIBRARY"], header.CURRENT.parent)
        self.assertFalse(report, report)

    def test_growth_is_allowed(self):
        report = self.compare_library_of(grown())
        self.assertFalse(report, report)

    def test_breaks_are_caught(self):
        wait = "MUON_API muon_status muon_step_wait(muon_step* step);"
        breaks = [
            ("muon_step_wait", edited(wait, "")),
            ("muon_step_wait", edited(wait, wait.replace(")", ", int32_t more)"))),
            ("muon_group_desc", edited("  double lr;", "  int64_t lr;")),
            ("muon_group_desc", edited("  double lr;", "  double extra;\n  double lr;")),
            ("muon_group_desc", edited("  double beta2;", "")),
            (
                "muon_tensor",
                edited("  void* data;             /**< The first", "  int64_t data; /**<"),
            ),
            (
                "muon_exchange_fn",
                edited("(*muon_exchange_fn)(void* user, ", "(*muon_exchange_fn)("),
            ),
            ("muon_group_desc", grown().replace("  double lr;", "  int64_t lr;")),
        ]
        for index, (culprit, text) in enumerate(breaks):
            with self.subTest(index):
                self.assertIn(culprit, self.compare_library_of(text))


if __name__ == "__main__":
    if sys.argv[1:] == ["--layout"]:
        print(*layout(TEXT), sep="\n")
    elif sys.argv[1:2] == ["--dump"]:
        print(dump(sys.argv[2], header.CURRENT.parent), end="")
    else:
        unittest.main()
