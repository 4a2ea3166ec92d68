"""The parts of `./dev gpu-check` that need no GPU. `./dev gpu-check --device cpu` runs the rest."""

import fnmatch
import json
import os
import re
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tools" / "gpu-check"))

import building  # noqa: E402
import checks  # noqa: E402
import gpu_check  # noqa: E402
import host  # noqa: E402
import judges  # noqa: E402
import report  # noqa: E402
from runner import Check, Command, Round, Runner  # noqa: E402

H100 = checks.Checks("cuda", ["90"], "")


def shell(name, *scripts, **options):
    return Check(name, [Command(["sh", "-c", script]) for script in scripts], **options)


def runner_in(folder, seconds=600):
    return Runner("title", folder, folder / "logs", folder / "out" / "all.zip", seconds)


def archived(folder, name):
    with zipfile.ZipFile(folder / "out" / "all.zip") as archive:
        return archive.read(name).decode()


def test_checks_go_on_after_any_failure_and_none_passes_without_proof(tmp_path):
    gtest = {"judge": judges.judge_gtest}
    twelve = "echo '[  PASSED  ] 12 tests.'"
    none = "echo '[  PASSED  ] 0 tests.'"
    failing = [
        shell("fails", "echo '[  FAILED  ] A.b (1 ms)'; exit 1", **gtest),
        shell("crashes", "kill -SEGV $$"),
        Check("absent", [Command([tmp_path / "nothing"])]),
        shell("empty", none, **gtest),
        shell("one-rank-fails", "sleep 600", "echo why; false"),
        shell("silent", "true", judge=judges.judge_program),
        shell("unsanitized", twelve, judge=judges.judge_sanitizer),
    ]
    skipped = [
        shell("no-gpu", "echo 'SKIPPED: no GPU'; exit 77", **gtest),
        shell("pytest", "echo '3 skipped in 1s'", judge=judges.judge_pytest),
        shell("gtest", f"{none}; echo '[  SKIPPED ] 2 tests'", **gtest),
        shell("lacking", "true", lacking="no tool"),
    ]
    runner = runner_in(tmp_path)
    assert not runner.run([*failing, *skipped, shell("passes", twelve, **gtest)])
    rows = runner.rows
    assert [row.verdict for row in rows.values()] == 7 * ["FAILED"] + 4 * ["skipped"] + ["passed"]
    assert rows["fails"].detail == "1 failed, first A.b (status 1)"
    assert (rows["no-gpu"].detail, rows["passes"].detail) == ("no GPU", "12 tests")
    assert report.faults(rows) == [check.name for check in failing]
    assert "1 of 12 checks passed" in archived(tmp_path, "report.txt")
    assert archived(tmp_path, "one-rank-fails.log").endswith("why\n")


def test_a_missed_goal_and_a_broken_peer_are_no_faults(tmp_path):
    timing = {"mode": "step", "peer": "p", "goal": 1.6, "ours_ms": 4, "host_ms": 1, "peer_ms": 5}
    slow = shell("slow", f"echo 'TIMING {json.dumps(timing)}'")
    runner = runner_in(tmp_path)
    runner.run([slow, shell("peer", "echo broken; false", about_peer=True)])
    correctness, speed = runner.save().split("Speed")
    assert not report.faults(runner.rows)
    assert "1 of 1 checks passed" in correctness
    assert "1.25x  missed 1.6x" in speed
    assert "peer: FAILED: broken" in speed


def test_a_hung_check_ends_with_its_children_and_leaves_later_rounds_their_time(tmp_path):
    runner = runner_in(tmp_path, 600)
    hangs = shell("hangs", "(sleep 3; touch survived) & sleep 600")
    runner.run_rounds([Round(0.1, [hangs]), Round(599.9, [shell("later", "sleep 3.5")])])
    runner.deadline = 0
    runner.run([shell("late", "touch survived")])
    assert [row.verdict for row in runner.rows.values()] == ["TIMED OUT", "passed", "TIMED OUT"]
    assert not (tmp_path / "survived").exists()


def test_the_archive_is_whole_and_current_when_the_run_is_killed(tmp_path):
    script = """
from test_gpu_check import *
runner = runner_in(Path.cwd())
runner.expect([shell("never", "true")])
runner.run([shell("floods", "yes | head -c 9000000; echo end")])
runner.run([shell("running", "echo so far; while [ ! -e stop ]; do sleep 0.1; done")])
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment) as process:
        while process.poll() is None:
            with suppress(FileNotFoundError, KeyError):
                if archived(tmp_path, "running.log").endswith("so far\n"):
                    process.kill()
            time.sleep(0.05)
    (tmp_path / "stop").touch()
    assert process.returncode == -signal.SIGKILL
    flood = archived(tmp_path, "floods.log")
    assert flood.endswith("end\n") and len(flood) < 1e6
    assert "NOT PASSED: never, running." in archived(tmp_path, "report.txt")


def test_the_limits_fit_the_deadline_and_the_timings_come_early_and_alone():
    rounds = H100.rounds()
    assert building.SECONDS + sum(each.seconds for each in rounds) <= gpu_check.MINUTES * 60 < 600
    names = [[check.name for check in each.checks] for each in rounds]
    assert names[:3] == [["kernels", "graphs"], ["llama3-8b"], ["small-many"]]
    chosen = gpu_check.chosen(rounds, ["timing", "xla"])
    assert {check.name for each in chosen for check in each.checks} == {
        *checks.FAMILIES["timing"],
        "xla",
    }


def test_every_test_and_program_that_a_check_names_exists():
    """Otherwise a renamed one would be missed only on a GPU, or not at all."""
    sources = [*ROOT.glob("tests/conformance/*.cpp"), *ROOT.glob("tests/cuda/*.cpp")]
    declared = re.findall(
        r"^TEST(?:_F)?\((\w+), (\w+)", "".join(map(Path.read_text, sources)), re.M
    )
    tests = list(map(".".join, declared))
    commands = [c for each in H100.rounds() for check in each.checks for c in check.commands]
    words = [str(word) for command in commands for word in command.words]
    filters = [word.partition("=")[2] for word in words if word.startswith("--gtest_filter=")]
    patterns = re.findall(r"[^:-]+", ":".join([*filters, checks.SANITIZED_TESTS]))
    assert filters and [each for each in patterns if not fnmatch.filter(tests, each)] == []
    scripts = [ROOT / word for word in words if word.endswith(".py")]
    assert scripts and [script for script in scripts if not script.exists()] == []
    suites = [script for script in scripts if script.name.startswith("test_")]
    assert suites and all("pytest.mark.gpu" in suite.read_text() for suite in suites)


@pytest.mark.parametrize(("gpus", "hosts", "indices"), [(["90"], 2, 1), (["90"] * 2, 1, 2)])
def test_two_ranks_pose_as_two_hosts_only_to_share_a_gpu(gpus, hosts, indices):
    pair = checks.Checks("cuda", gpus, "").on_ranks(shell("pair", "true"), 2)
    settings = [command.environment for command in pair.commands]
    assert len({each.get("NCCL_HOSTID") for each in settings}) == hosts
    assert len({each["LOCAL_RANK"] for each in settings}) == indices


def test_only_the_visible_gpus_are_counted(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '9.0\\n9.0\\n9.0\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert host.compute_capabilities() == ["90"] * 3
    for visible, count in {"2": 1, "GPU-a,GPU-b": 2, "": 0}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert host.compute_capabilities() == ["90"] * count


def test_a_peer_that_is_not_installed_has_no_time_set_aside(monkeypatch):
    monkeypatch.setitem(sys.modules, "gram_newton_schulz", None)
    assert not any(each.seconds for each in gpu_check.chosen(H100.rounds(), ["gram-newton-schulz"]))


def test_the_sanitizers_filter_matches_every_kernel_of_the_plugin():
    """With a filter that matched nothing, they would find no error."""
    plugin = Path(os.environ["MUON_LIBRARY_DIR"], "libmuon_cuda.so")
    usage = subprocess.check_output([os.environ["MUON_CUOBJDUMP"], "-res-usage", plugin], text=True)
    kernels = re.findall(r"Function (\S+):", usage)
    assert kernels and [name for name in kernels if checks.OUR_KERNELS not in name] == []


def test_a_build_goes_on_without_a_stage_and_without_a_hopper_kernel_that_fails(
    tmp_path, monkeypatch
):
    mocks = {
        "cmake": 'echo "$@" > options; printf "\\nbuild muon_python: phony" > build.ninja',
        "ninja": "grep -q HOPPER=OFF options && mkdir lib && touch lib/libmuon_cuda.so",
    }
    for name, script in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(building, "BUILD", tmp_path)
    runner = runner_in(tmp_path)
    assert building.build(runner, ["90"], [])
    assert report.faults(runner.rows) == ["stage", "build"]
    assert "cuda_steps_gpu_test" in runner.rows["stage"].detail
    assert runner.rows["build-without-hopper"].verdict == "passed"


def run_program(script, *arguments, plant=""):
    """`plant` is Python that runs first."""
    package = Path(os.environ["MUON_LIBRARY_DIR"]).parent / "python"
    if not package.exists():
        pytest.skip("the Python package is not built")
    path = os.pathsep.join(map(str, (package, checks.PROGRAMS)))
    result = subprocess.run(
        [sys.executable, "-c", f"{plant}\nimport {script}; {script}.main()", *arguments],
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    return result.returncode, result.stdout + result.stderr


def test_the_timing_has_a_line_for_each_peer_and_passes_at_any_speed():
    goals = ("--goal=1e6", "--switch-goal=2e6")
    status, output = run_program("timing", "small-many", "--device=cpu", *goals)
    timings = [json.loads(line[7:]) for line in output.splitlines() if line.startswith("TIMING")]
    assert status == 0, output
    assert [timing["peer"] for timing in timings] == 2 * ["torch.optim.Muon", "batched PyTorch"]
    with_goals = [(timing["mode"].split(",")[0], timing["goal"]) for timing in timings]
    assert [each for each in with_goals if each[1]] == [("step", 1e6), ("Polar Switch", 2e6)]


@pytest.mark.parametrize("words", [("timing", "llama3-8b"), ("accuracy",)])
def test_a_wrong_result_fails_a_program(words):
    status, output = run_program(*words, "--device=cpu", plant="import common; common.STEPS = 4")
    assert status == 1 and "Failed: " in output and "TIMING" not in output, output
