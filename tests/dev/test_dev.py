"""./dev's handling of environments, in a copy of its scripts with a mock of micromamba."""

import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[2]
SYSTEM_TOOLS = (
    "bash",
    "basename",
    "cat",
    "cmp",
    "cp",
    "dirname",
    "mkdir",
    "rm",
    "rmdir",
    "sed",
    "tr",
)
INSTALLER = """#!/bin/sh
while [ "$1" != --prefix ]; do shift; done
echo "$2" >> "$HOME/installs"
mkdir -p "$2/conda-meta" "$2/bin"
[ -z "$INSTALL_FAILS" ]
"""


class Dev(unittest.TestCase):
    def setUp(self):
        self.root = Path(tempfile.mkdtemp(prefix="dev test "))
        self.addCleanup(shutil.rmtree, self.root)
        shutil.copy(ROOT / "dev", self.root)
        shutil.copytree(ROOT / "tools" / "dev", self.root / "tools" / "dev")
        (self.root / "env").mkdir()
        (self.root / "env" / "julia.yml").write_text("julia=1\n")
        (self.root / "installs").touch()
        self.path = self.root / "path"
        self.path.mkdir()
        for tool in SYSTEM_TOOLS:
            (self.path / tool).symlink_to(shutil.which(tool))

    def add_installer(self, name="micromamba"):
        (self.path / name).write_text(INSTALLER)
        (self.path / name).chmod(0o755)

    def dev(self, *arguments, **variables):
        return subprocess.run(
            [self.root / "dev", *arguments],
            env={"PATH": str(self.path), "HOME": str(self.root), **variables},
            cwd="/",
            capture_output=True,
            text=True,
            check=False,
        )

    def installs(self):
        return (self.root / "installs").read_text().splitlines()

    def test_an_environment_is_installed_again_only_when_its_file_changes(self):
        self.add_installer()
        self.assertIn("export MUON_ENV_JULIA=", self.dev("env").stdout)
        self.assertIn("export MUON_ENV_JULIA=", self.dev("env").stdout)
        self.assertEqual(self.installs(), [str(self.root / ".dev" / "julia")])
        (self.root / "env" / "julia.yml").write_text("julia=2\n")
        self.dev("env")
        self.assertEqual(len(self.installs()), 2)

    def test_conda_serves_as_well_and_the_home_can_move(self):
        self.add_installer("conda")
        self.dev("env", MUON_DEV_HOME="elsewhere")
        self.assertEqual(self.installs(), [str(self.root / "elsewhere" / "julia")])

    def test_a_failed_install_is_reported_and_tried_again(self):
        self.add_installer()
        failed = self.dev("env", INSTALL_FAILS="1")
        self.assertIn("skipped the julia environment: it did not install", failed.stderr)
        self.assertEqual(failed.stdout, "")
        self.assertIn("export MUON_ENV_JULIA=", self.dev("env").stdout)
        self.assertEqual(len(self.installs()), 2)

    def test_a_folder_that_is_no_environment_is_not_overwritten(self):
        self.add_installer()
        notes = self.root / ".dev" / "julia" / "notes.txt"
        notes.parent.mkdir(parents=True)
        notes.touch()
        self.assertIn("exists and is not an environment", self.dev("env").stderr)
        self.assertTrue(notes.exists())

    def test_without_an_installer_it_goes_on_and_names_what_it_skipped(self):
        result = self.dev("env")
        self.assertEqual(result.returncode, 0)
        self.assertIn("skipped the julia environment: none of micromamba", result.stderr)

    def test_without_apt_it_goes_on_and_names_what_it_skipped(self):
        (self.root / "env" / "abigail.apt").write_text("abigail-tools\n")
        result = self.dev("env")
        self.assertEqual(result.returncode, 0)
        self.assertIn("skipped the abigail environment: it needs apt-get", result.stderr)

    def test_in_ci_a_missing_environment_is_a_failure(self):
        result = self.dev("env", CI="true")
        self.assertEqual(result.returncode, 1)
        self.assertIn("the julia environment is required", result.stderr)

    def test_the_quick_run_installs_only_its_own_tools(self):
        self.add_installer()
        shutil.copytree(ROOT / "env", self.root / "env", dirs_exist_ok=True)
        result = self.dev("test", "--quick")
        self.assertEqual(self.installs(), [str(self.root / ".dev" / "quick" / "core")])
        self.assertIn("CMake is not installed", result.stderr)

    def test_the_quick_run_has_the_tools_of_the_whole_run(self):
        quick, main = (
            {line for line in (ROOT / "env" / name).read_text().splitlines() if "=" in line}
            for name in ("quick/core.yml", "main.yml")
        )
        self.assertTrue(quick)
        self.assertLess(quick, main)

    def test_help_describes_every_command(self):
        lines = self.dev("help").stdout.splitlines()
        for script in (self.root / "tools" / "dev").glob("*.sh"):
            usages = [
                i for i, line in enumerate(lines) if line.split()[:2] == ["./dev", script.stem]
            ]
            self.assertEqual(len(usages), 1, script.name)
            self.assertRegex(lines[usages[0] + 1], r"^    [A-Z]")

    def test_an_unknown_command_fails_and_lists_the_real_ones(self):
        for name in ("tset", "lib/common"):
            result = self.dev(name)
            self.assertEqual(result.returncode, 2)
            self.assertIn(f"there is no command '{name}'", result.stderr)
            self.assertIn("./dev test", result.stderr)


if __name__ == "__main__":
    unittest.main()
