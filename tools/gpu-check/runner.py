"""Runs checks as processes with deadlines, and gathers their verdicts in one table."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

PASSED, FAILED, SKIPPED, TIMED_OUT = "passed", "FAILED", "skipped", "TIMED OUT"
SKIP_STATUS = 77


@dataclass(frozen=True)
class Command:
    words: Sequence[str | Path]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    name: str
    verdict: str
    seconds: float
    detail: str


# From the output of a check that ended in status 0: its verdict, and what to say about it.
Judge = Callable[[str], tuple[str, str]]


def last_line(output: str) -> str:
    return ([line.strip() for line in output.splitlines() if line.strip()] or [""])[-1]


def judge_status(output: str) -> tuple[str, str]:
    return PASSED, ""


def judge_last_line(output: str) -> tuple[str, str]:
    return PASSED, last_line(output)


def judge_gtest(output: str) -> tuple[str, str]:
    counts = re.findall(r"^\[  PASSED  \] (\d+) test", output, re.MULTILINE)
    skipped = re.search(r"^\[  SKIPPED \] (\d+) test", output, re.MULTILINE)
    if not counts or "0" in counts:
        return FAILED, "no test ran"
    return PASSED, f"{counts[0]} tests" + (f", {skipped[1]} skipped" if skipped else "")


def judge_pytest(output: str) -> tuple[str, str]:
    summary = last_line(output)
    return (PASSED if " passed" in summary else SKIPPED), summary


def explain_failure(output: str) -> str:
    tests = dict.fromkeys(re.findall(r"^\[  FAILED  \] (\w+\.\w+)", output, re.MULTILINE))
    if tests:
        return f"{len(tests)} failed, first {next(iter(tests))}"
    cause = re.search(r"^.*(: error|CMake Error|ERROR SUMMARY: [1-9]).*$", output, re.MULTILINE)
    return cause[0].strip() if cause else last_line(output)


class Runner:
    def __init__(self, logs: Path, seconds: float, folder: Path) -> None:
        self.logs = logs
        self.folder = folder
        self.deadline = time.monotonic() + seconds
        self.rows: list[Row] = []
        logs.mkdir(parents=True, exist_ok=True)

    def note(self, name: str, verdict: str, detail: str, seconds: float = 0) -> None:
        self.rows.append(Row(name, verdict, seconds, detail))
        print(f"{name}: {verdict}", flush=True)

    def run(
        self, name: str, commands: Sequence[Command], limit: float, judge: Judge = judge_status
    ) -> bool:
        """Runs the commands at the same time, for at most `limit` seconds. Whether all passed."""
        start = time.monotonic()
        if start >= self.deadline:
            self.note(name, TIMED_OUT, "no time was left to start it")
            return False
        log = self.logs / f"{name}.log"
        log.write_text("")
        try:
            statuses = self._execute(commands, log, min(start + limit, self.deadline))
        except OSError as error:
            self.note(name, FAILED, str(error))
            return False
        output = log.read_text(errors="replace")
        if statuses is None:
            verdict, detail = TIMED_OUT, last_line(output)
        elif set(statuses) == {0}:
            verdict, detail = judge(output)
        elif set(statuses) == {SKIP_STATUS}:
            verdict, detail = SKIPPED, last_line(output).removeprefix("SKIPPED: ")
        else:
            verdict, detail = FAILED, explain_failure(output) or f"status {statuses}"
        self.note(name, verdict, detail, time.monotonic() - start)
        return verdict == PASSED

    def _execute(self, commands: Sequence[Command], log: Path, deadline: float) -> list[int] | None:
        processes: list[subprocess.Popen[bytes]] = []
        try:
            with log.open("a") as output:
                for command in commands:
                    process = subprocess.Popen(
                        command.words,
                        cwd=self.folder,
                        env={**os.environ, **command.environment},
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
                    processes.append(process)
            return [process.wait(max(0, deadline - time.monotonic())) for process in processes]
        except subprocess.TimeoutExpired:
            return None
        finally:
            # With their children, which would keep the GPU from the checks that follow.
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)

    def table(self) -> str:
        width = max(len(row.name) for row in self.rows)
        lines = [f"{'check':{width}}  {'result':9}  seconds  detail"]
        for row in self.rows:
            line = f"{row.name:{width}}  {row.verdict:9}  {row.seconds:7.0f}  {row.detail[:200]}"
            lines.append(line.rstrip())
        return "\n".join(lines)

    def succeeded(self) -> bool:
        return all(row.verdict in (PASSED, SKIPPED) for row in self.rows)
