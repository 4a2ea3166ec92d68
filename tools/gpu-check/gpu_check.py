"""Builds the CUDA back end with this host's tools, checks it on the GPU, and times it.

It goes on after a failure, and ends with one table. Each check's output is kept in a log.
"""

import argparse
import importlib.util
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from runner import (
    FAILED,
    SKIPPED,
    Command,
    Runner,
    judge_gtest,
    judge_last_line,
    judge_pytest,
)
from stage import FINGERPRINT, ROOT, STAGE, swig_fingerprint

BUILD = ROOT / "build" / "gpu-check"
TIMING = Path(__file__).with_name("timing.py")
GRAPH_TESTS = "Graphs.*"
SEVERAL_RANK_TESTS = "RandomLayouts.*:DataParallel.*:Collectives.*:Strategies.*:Buckets.*"
PAIR_TESTS = "Graphs.TheCallers*:Graphs.TheLibrarys*:Placements.AFlat*:RandomLayouts.Equal*"
SANITIZED_TESTS = "Kernels.*:-Kernels.ANormOver*"

# Lets two ranks share a GPU: NCCL takes them for two hosts, which talk over the loopback interface.
SHARED_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


def compute_capabilities() -> list[str]:
    """Of each GPU, such as "90"."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        output = subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=30
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return output.replace(".", "").split()


def in_nvidia_wheels(pattern: str) -> Path | None:
    """A file of the libraries that PyTorch's wheels bring."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or []:
        for path in Path(folder).glob(pattern):
            return path
    return None


def find_tool(name: str) -> str | None:
    nvcc = os.environ.get("CUDACXX") or shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    return shutil.which(name) or shutil.which(name, path=Path(nvcc).parent)


class Checks:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.gpus = compute_capabilities()
        self.python = {"PYTHONPATH": str(BUILD / "python")}
        self.native = {"MUON_PLUGIN_PATH": str(BUILD / "lib")}
        # The native suites do not load PyTorch, whose NCCL may be the only one here.
        nccl = in_nvidia_wheels("*/lib/libnccl.so.2")
        if nccl and "MUON_NCCL_LIBRARY" not in os.environ:
            self.native["MUON_NCCL_LIBRARY"] = str(nccl)

    def configure(self) -> bool:
        # Without a GPU there is still a build to check.
        architectures = sorted({f"{gpu}-real" for gpu in self.gpus}) or ["90-real"]
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "MUON_BUILD_TESTS": "ON",
            "MUON_BUILD_PYTHON": "ON",
            "MUON_BUILD_EXAMPLES": "OFF",
            "MUON_WITH_CUDA": "ON",
            "MUON_WITH_MPI": "OFF",
            "MUON_WITH_HOPPER": "OFF",
            "MUON_CUDA_ARCHITECTURES": ";".join(architectures),
            "Python_EXECUTABLE": sys.executable,
        }
        prefixes = [STAGE]
        if header := in_nvidia_wheels("*/include/nccl.h"):
            prefixes.insert(0, header.parents[1])
        settings["CMAKE_PREFIX_PATH"] = ";".join(map(str, prefixes))
        if nvcc := find_tool("nvcc"):
            settings["CMAKE_CUDA_COMPILER"] = nvcc
        if FINGERPRINT.exists() and FINGERPRINT.read_text() == swig_fingerprint():
            # Copying may have dropped its mode.
            FINGERPRINT.with_name("swig").chmod(0o755)
            settings["SWIG_EXECUTABLE"] = str(FINGERPRINT.with_name("swig"))
        elif not shutil.which("swig"):
            advice = "build/gpu-stage is missing or stale; run ./dev gpu-check --stage when online"
            self.runner.note("stage", FAILED, advice)
        options = [f"-D{name}={value}" for name, value in settings.items()]
        command = Command(["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *options])
        return self.runner.run("configure", [command], math.inf)

    def build(self, name: str, *targets: str) -> bool:
        jobs = os.environ.get("MUON_JOBS") or str(len(os.sched_getaffinity(0)))
        command = Command(["ninja", "-C", BUILD, "-k", "0", "-j", jobs, *targets])
        return self.runner.run(name, [command], math.inf)

    def suite(self, program: str, tests: str, **settings: str) -> Command:
        words = [str(BUILD / "bin" / f"{program}_gpu_test"), f"--gtest_filter={tests}"]
        return Command(words, {**self.native, **settings})

    def gtest(self, name: str, limit: float, *commands: Command) -> bool:
        return self.runner.run(name, commands, limit, judge_gtest)

    def kernels(self) -> None:
        self.gtest("kernels", 30, self.suite("cuda_device", "Kernels.*"))

    def conformance(self) -> None:
        tests = f"-{GRAPH_TESTS}:{SEVERAL_RANK_TESTS}"
        self.gtest("conformance", 100, self.suite("cuda_steps", tests, MUON_TEST_FULL_SIZE="1"))

    def sanitizer(self) -> None:
        sanitizer = find_tool("compute-sanitizer")
        if not sanitizer:
            self.runner.note("sanitizer", SKIPPED, "compute-sanitizer was not found")
            return
        suite = self.suite("cuda_device", SANITIZED_TESTS)
        for tool in ("memcheck", "racecheck", "synccheck"):
            words = [sanitizer, "--tool", tool, "--error-exitcode", "1", *suite.words]
            self.gtest(tool, 30, Command(words, suite.environment))

    def graphs(self) -> None:
        self.gtest("graphs", 20, self.suite("cuda_steps", GRAPH_TESTS))

    def threads(self) -> None:
        self.gtest("threads", 60, self.suite("cuda_steps", SEVERAL_RANK_TESTS))

    def nccl(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            ranks = []
            for rank in "01":
                settings = {"MUON_TEST_RANKS": "pair", "MUON_TEST_RANK": rank}
                settings |= {"MUON_TEST_FOLDER": folder, "MUON_TEST_SCENARIOS": "4"}
                if len(self.gpus) < 2:
                    settings |= {**SHARED_GPU, "NCCL_HOSTID": f"rank{rank}"}
                ranks.append(self.suite("cuda_steps", PAIR_TESTS, **settings))
            self.gtest("nccl", 60, *ranks)

    def pytorch(self) -> None:
        words = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu"]
        command = Command([*words, "bindings/python/tests"], self.python)
        self.runner.run("pytorch", [command], 70, judge_pytest)

    def time(self, name: str, *arguments: str, **settings: str) -> None:
        command = Command([sys.executable, TIMING, *arguments], {**self.python, **settings})
        self.runner.run(name, [command], 50, judge_last_line)

    def timing(self) -> None:
        self.time("llama3-8b", "llama3-8b", "--must", "1.6")
        self.time("small-many", "small-many", "--must", "1.3")

    def hopper(self) -> None:
        """Last, because a kernel that has never run may hang the GPU."""
        if self.gpus and self.gpus[0] != "90":
            self.runner.note("hopper", SKIPPED, "the GPU is not a Hopper")
            return
        command = Command(["cmake", "-B", BUILD, "-S", ROOT, "-DMUON_WITH_HOPPER=ON"])
        if not self.runner.run("hopper-configure", [command], 30):
            return
        if not self.build("hopper-build", "muon_cuda_plugin", "cuda_device_gpu_test"):
            return
        if self.gtest("hopper", 30, self.suite("cuda_device", "Hopper.*")):
            self.time("hopper-llama3-8b", "llama3-8b", "--must", "1.9", MUON_CUDA_HOPPER="timed")

    def in_order(self) -> list[Callable[[], None]]:
        checks = [self.kernels, self.conformance, self.sanitizer, self.graphs, self.threads]
        return [*checks, self.nccl, self.pytorch, self.timing, self.hopper]


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev gpu-check", description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.8, help="the limit for the whole run")
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", help="build, and run only these checks"
    )
    parser.add_argument("--logs", type=Path, default=BUILD / "logs", help="the folder for the logs")
    options = parser.parse_args()
    runner = Runner(options.logs, options.minutes * 60, ROOT)
    checks = Checks(runner)
    names = [check.__name__ for check in checks.in_order()]
    if unknown := set(options.only or []) - set(names):
        parser.error(f"there is no check {sorted(unknown)[0]}; choose from {', '.join(names)}")

    if not checks.gpus:
        runner.note("gpu", FAILED, "nvidia-smi shows no GPU")
    if checks.configure():
        # Apart, so that a missing GoogleTest or Python leaves the other's checks to run.
        checks.build("build", "cuda_device_gpu_test", "cuda_steps_gpu_test")
        checks.build("build-python", "muon_python")
        for check in checks.in_order():
            if not options.only or check.__name__ in options.only:
                check()
    print(f"\n{runner.table()}\n\nLogs: {options.logs}")
    return 0 if runner.succeeded() else 1


if __name__ == "__main__":
    sys.exit(main())
