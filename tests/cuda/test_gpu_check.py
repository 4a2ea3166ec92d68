"""The parts of `./dev gpu-check` that need no GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools" / "gpu-check"
sys.path.insert(0, str(TOOLS))

import runner  # noqa: E402


def shell(script):
    return [runner.Command(["sh", "-c", script])]


def test_checks_go_on_after_any_failure_and_each_gets_one_row(tmp_path):
    checks = runner.Runner(tmp_path, 600, tmp_path)
    gtest = runner.judge_gtest
    checks.run("fails", shell("echo '[  FAILED  ] A.b (1 ms)'; exit 1"), 60, gtest)
    checks.run("crashes", shell("kill -SEGV $$"), 60)
    checks.run("absent", [runner.Command([tmp_path / "nothing"])], 60)
    checks.run("empty", shell("echo '[  PASSED  ] 0 tests.'"), 60, gtest)
    checks.run("one-rank-fails", shell("true") + shell("echo why; false"), 60)
    checks.run("no-gpu", shell("echo 'SKIPPED: no GPU'; exit 77"), 60, gtest)
    checks.run("all-skipped", shell("echo '3 skipped in 1s'"), 60, runner.judge_pytest)
    assert checks.run("passes", shell("echo '[  PASSED  ] 12 tests.'"), 60, gtest)
    assert [row.verdict for row in checks.rows] == 5 * ["FAILED"] + 2 * ["skipped"] + ["passed"]
    details = {row.name: row.detail for row in checks.rows}
    assert (details["fails"], details["one-rank-fails"]) == ("1 failed, first A.b", "why")
    assert (details["no-gpu"], details["passes"]) == ("no GPU", "12 tests")
    assert len(checks.table().splitlines()) == 9
    assert not checks.succeeded()


def test_a_hung_check_is_ended_with_its_children_and_the_whole_run_has_a_deadline(tmp_path):
    checks = runner.Runner(tmp_path, 0.5, tmp_path)
    checks.run("hangs", shell("(sleep 1; touch survived) & sleep 600"), 600)
    checks.run("late", shell("touch survived"), 600)
    time.sleep(1)
    assert [row.verdict for row in checks.rows] == 2 * ["TIMED OUT"]
    assert not (tmp_path / "survived").exists()


@pytest.mark.parametrize(
    ("workload", "shrink", "must"), [("llama3-8b", 64, 0), ("small-many", 4, 1e6)]
)
def test_the_timing_agrees_with_pytorch_on_the_cpu_and_fails_a_missed_ratio(workload, shrink, must):
    package = Path(os.environ["MUON_LIBRARY_DIR"]).parent / "python"
    if not package.exists():
        pytest.skip("the Python package is not built")
    options = ["--device=cpu", f"--shrink={shrink}", f"--must={must}"]
    result = subprocess.run(
        [sys.executable, TOOLS / "timing.py", workload, *options],
        env={**os.environ, "PYTHONPATH": str(package), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "x torch" in result.stdout, result.stdout + result.stderr
    assert result.returncode == (1 if must else 0)
