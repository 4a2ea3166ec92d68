"""Follows the manual's C and C++ as a reader would, against an installation of this build."""

import functools
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from pages import ROOT, Page, losses

README = Page.read("README.md")
CONCEPTS = Page.read("docs/concepts.md")
C = Page.read("docs/c.md")
MINIMAL = {"minimal.c": README.block("C", "c")}
SCRATCH = tempfile.TemporaryDirectory()
PREFIX = Path(SCRATCH.name, "prefix")


def setUpModule():
    unittest.addModuleCleanup(SCRATCH.cleanup)
    pack = 'cpack --config "$BUILD/CPackConfig.cmake" -B "$PWD/dist"\n'
    shell(pack + C.block("From the SDK archive", "sh"), {})
    if not (PREFIX / "lib").exists():
        (PREFIX / "lib").symlink_to(os.environ["LIBDIR"])


def shell(script, files):
    """Runs a script in a new folder that holds the files, and returns what it prints."""
    folder = tempfile.mkdtemp(dir=SCRATCH.name)
    for name, text in files.items():
        Path(folder, name).write_text(text)
    path = f"{Path(os.environ['CMAKE']).parent}:{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-e", "-c", script],
        cwd=folder,
        env={**os.environ, "PREFIX": str(PREFIX), "PATH": path},
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert result.returncode == 0 and "warning" not in result.stderr, result.stdout + result.stderr
    return result.stdout


def follow(heading, name, language):
    """Saves the block under a heading of docs/c.md as `name`, and runs the commands beside it."""
    return shell(C.block(heading, "sh"), {**MINIMAL, name: C.block(heading, language)})


def through_pkg_config(source):
    return shell(C.block("With pkg-config", "sh"), {"minimal.c": source})


@functools.cache
def readme_losses():
    (command,) = re.findall(r"`(cc .*?)`", README.text)
    return losses(shell(f"{command}; ./a.out", MINIMAL))


def first_step(lr):
    """Muon's first step from zero on diag(3, -4), whose singular values iterate as numbers."""
    weights = []
    for x in (3 / 5, -4 / 5):
        for _ in range(5):
            x = 3.4445 * x - 4.7750 * x**3 + 2.0315 * x**5
        weights.append(-lr * x)
    return weights


class Manual(unittest.TestCase):
    def assert_prints(self, output, expected):
        numbers = map(float, re.findall(r"-?[\d.]+", output))
        for number, value in zip(numbers, expected, strict=True):
            self.assertAlmostEqual(number, value, delta=1e-5)

    def test_the_readme_shows_the_minimal_example_and_it_converges(self):
        self.assertEqual(MINIMAL["minimal.c"], (ROOT / "examples/c/minimal.c").read_text())
        first, *_, last = readme_losses()
        self.assertLess(last, first / 20)

    def test_the_plan_in_concepts_is_as_printed_there(self):
        output = through_pkg_config(CONCEPTS.block("An example", "c"))
        self.assertEqual(output, CONCEPTS.block("An example", "text"))

    def test_cmake_links_the_shared_library(self):
        self.assertEqual(losses(follow("With CMake", "CMakeLists.txt", "cmake")), readme_losses())

    def test_cmake_links_the_static_library(self):
        lists = C.block("With CMake", "cmake").replace("meshmuon::muon", "meshmuon::muon_static")
        script = C.block("With CMake", "sh") + "ldd build/minimal"
        output = shell(script, {**MINIMAL, "CMakeLists.txt": lists})
        self.assertEqual(losses(output), readme_losses())
        self.assertNotIn("libmuon.so", output)

    def test_pkg_config_links_it(self):
        self.assertEqual(losses(through_pkg_config(MINIMAL["minimal.c"])), readme_losses())

    def test_dlopen_takes_a_step(self):
        self.assert_prints(follow("With dlopen", "load.c", "c"), first_step(0.02))

    def test_four_ranks_end_where_one_does(self):
        output = follow("A sharded program", "sharded.c", "c")
        self.assertEqual(losses(output), readme_losses()[-1:])

    def test_cpp_takes_a_step_and_reads_the_norm(self):
        self.assert_prints(follow("From C++", "step.cpp", "cpp"), [*first_step(0.1), 5])

    def test_no_program_is_left_out(self):
        programs = [
            heading
            for page in (README, CONCEPTS, C)
            for language in ("c", "cpp", "cmake")
            for heading, _ in page.blocks(language)
        ]
        tested = ["C", "An example", "With dlopen", "A sharded program", "From C++", "With CMake"]
        self.assertEqual(programs, tested)


if __name__ == "__main__":
    unittest.main()
