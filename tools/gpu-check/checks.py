"""The checks, in the order in which scarce time on a GPU is best spent."""

import importlib.util
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from building import BUILD
from host import find_tool, nvidia_folders
from judges import judge_gtest, judge_program, judge_pytest, judge_sanitizer
from runner import Check, Command, Round

PROGRAMS = Path(__file__).with_name("programs")
PYTORCH_TESTS = "bindings/python/tests/pytorch"
GRAPH_TESTS = "Graphs.*"
SEVERAL_RANK_TESTS = "RandomLayouts.*:DataParallel.*:Collectives.*:Strategies.*:Buckets.*"
ACCURACY_TESTS = "Accuracy.*"
RULE_TESTS = "EveryRule.*:Dion.*:AdaMuon.*:CautiousDecay.*:StochasticRounding.*"
PAIR_TESTS = f"{GRAPH_TESTS}:Placements.AFlat*:RandomLayouts.Equal*"
SANITIZED_TESTS = "Kernels.*:-Kernels.ANormOver*"
# Part of the mangled name of each kernel of ours, and of none of cuBLASLt's.
OUR_KERNELS = "4muon4cuda"

# The names for --only that stand for several checks.
FAMILIES = {
    "timing": ("llama3-8b", "small-many", "gram-newton-schulz"),
    "sanitizer": ("memcheck", "racecheck", "synccheck"),
    "hopper": ("hopper", "hopper-llama3-8b", "hopper-gram-newton-schulz"),
}

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
# With a NCCL_HOSTID each, two ranks can share a GPU: NCCL takes them for two hosts.
SHARED_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind((LOOPBACK["MASTER_ADDR"], 0))
        return str(probe.getsockname()[1])


def _joined(*paths: str | None) -> str:
    return os.pathsep.join(filter(None, paths))


@dataclass(frozen=True)
class Checks:
    device: str
    gpus: Sequence[str]
    meeting_folder: str
    has_hopper_kernel: bool = True

    def python(self, *words: str | Path, **settings: str) -> Command:
        path = _joined(str(BUILD / "python"), os.environ.get("PYTHONPATH"))
        # Checks share the cores, and JAX would take most of the GPU.
        sharing = {"OMP_NUM_THREADS": "2", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        return Command([sys.executable, *words], {"PYTHONPATH": path, **sharing, **settings})

    def program(self, name: str, script: str, *arguments: str, **settings: str) -> Check:
        words = (str(PROGRAMS / f"{script}.py"), *arguments, f"--device={self.device}")
        return Check(name, [self.python(*words, **settings)], judge_program)

    def pytest(self, name: str, file: str) -> Check:
        options = ("-q", "-p", "no:cacheprovider", "-m", "gpu")
        command = self.python("-m", "pytest", *options, f"{PYTORCH_TESTS}/{file}", **LOOPBACK)
        return Check(name, [command], judge_pytest)

    def gtest(self, name: str, program: str, tests: str, **settings: str) -> Check:
        # These don't import the package, which tells the plugins of the wheels' cuBLASLt and NCCL.
        wheels = _joined(os.environ.get("MUON_NVIDIA_PATH"), *nvidia_folders())
        paths = {"MUON_PLUGIN_PATH": str(BUILD / "lib"), "MUON_NVIDIA_PATH": wheels}
        words = [str(BUILD / "bin" / f"{program}_gpu_test"), f"--gtest_filter={tests}"]
        return Check(name, [Command(words, {**paths, **settings})], judge_gtest)

    def on_ranks(self, check: Check, size: int, rank_variable: str = "RANK") -> Check:
        """Not through torchrun, which cannot give each rank its own NCCL_HOSTID."""
        (command,) = check.commands
        job = {**command.environment, **LOOPBACK, "MASTER_PORT": _free_port()}
        sharing = len(self.gpus) < size

        def environment(rank: int) -> Mapping[str, str]:
            place = {rank_variable: str(rank), "WORLD_SIZE": str(size)}
            place["LOCAL_RANK"] = "0" if sharing else str(rank)
            hosts = {**SHARED_GPU, "NCCL_HOSTID": f"rank{rank}"} if sharing else {}
            return {**job, **place, **hosts, "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}

        return replace(
            check, commands=[Command(command.words, environment(r)) for r in range(size)]
        )

    def sanitized(self, tool: str) -> Check:
        sanitizer = find_tool("compute-sanitizer")
        if not sanitizer or self.device != "cuda":
            return Check(tool, [], lacking="it needs a GPU and compute-sanitizer")
        (command,) = self.gtest(tool, "cuda_device", SANITIZED_TESTS).commands
        options = ["--tool", tool, "--kernel-name", f"kns={OUR_KERNELS}", "--error-exitcode", "1"]
        # The library checks each call's status itself, and expects some to fail.
        options += ["--report-api-errors", "no"]
        words = [sanitizer, *options, *command.words]
        return Check(tool, [Command(words, command.environment)], judge_sanitizer)

    def on_hopper(self, check: Check) -> Check:
        if self.gpus[:1] != ["90"] or self.device != "cuda":
            return replace(check, lacking="it needs a Hopper GPU")
        if not self.has_hopper_kernel:
            return replace(check, lacking="the kernel was not built; it needs CUTLASS's headers")
        return check

    def self_check(self, name: str) -> Check:
        command = self.python("-m", "meshmuon", "check", f"--device={self.device}")
        return Check(name, [command], judge_program)

    def beside_pytorch(self, name: str, **settings: str) -> Check:
        goals = ("--goal=1.9", "--switch-goal=0")
        return self.program(name, "timing", "llama3-8b", *goals, **settings)

    def beside_gram(self, name: str, **settings: str) -> Check:
        goals = ("--goal=1.05", "--switch-goal=1.2")
        check = self.program(name, "timing", "llama3-8b", "--gram", *goals, **settings)
        if importlib.util.find_spec("gram_newton_schulz") is None:
            check = replace(check, lacking="it is not installed")
        return replace(check, about_peer=True)

    def while_building(self) -> list[Check]:
        """It also brings PyTorch's files into the page cache."""
        return [self.program("versions", "versions")]

    def rounds(self) -> list[Round]:
        steps = "cuda_steps"
        the_rest = f"-{GRAPH_TESTS}:{SEVERAL_RANK_TESTS}:{ACCURACY_TESTS}:{RULE_TESTS}"
        pair = {"MUON_TEST_RANKS": "pair", "MUON_TEST_FOLDER": self.meeting_folder}
        nccl = self.gtest("nccl", steps, PAIR_TESTS, MUON_TEST_SCENARIOS="4", **pair)
        segments = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
        timed = {"MUON_CUDA_HOPPER": "timed"}

        cheapest = [
            self.gtest("kernels", "cuda_device", "Kernels.*"),
            self.gtest("graphs", steps, GRAPH_TESTS),
        ]
        one_process = [
            self.self_check("check"),
            self.program("accuracy", "accuracy"),
            self.program("gpt2", "gpt2"),
            self.program("xla", "xla_handler"),
            self.pytest("pytorch", "test_gpu.py"),
            self.gtest("conformance", steps, the_rest, MUON_TEST_FULL_SIZE="1"),
            # Each spends most of its time on one core, in the fp64 reference.
            self.gtest("conformance-accuracy", steps, ACCURACY_TESTS, MUON_TEST_FULL_SIZE="1"),
            self.gtest("rules", steps, RULE_TESTS),
            self.gtest("threads", steps, SEVERAL_RANK_TESTS),
        ]
        # NCCL's kernels spin while they wait, which slows whatever shares their GPU.
        over_nccl = [
            self.on_ranks(nccl, 2, "MUON_TEST_RANK"),
            self.on_ranks(self.program("fsdp-1", "fsdp"), 1),
            self.on_ranks(self.program("fsdp-2", "fsdp", **segments), 2),
            self.on_ranks(self.self_check("check-2"), 2),
            self.pytest("pytorch-2", "test_distributed.py"),
        ]
        return [
            Round(20, cheapest),
            # Each timing has the GPU to itself.
            Round(55, [self.beside_pytorch("llama3-8b")]),
            Round(25, [self.program("small-many", "timing", "small-many", "--goal=1.3")]),
            Round(100, one_process),
            Round(70, over_nccl),
            Round(35, [self.sanitized(tool) for tool in FAMILIES["sanitizer"]]),
            Round(45, [self.beside_gram("gram-newton-schulz")]),
            # Last, because a kernel that has never run may hang the GPU.
            Round(15, [self.on_hopper(self.gtest("hopper", "cuda_device", "Hopper*"))]),
            Round(55, [self.on_hopper(self.beside_pytorch("hopper-llama3-8b", **timed))]),
            Round(45, [self.on_hopper(self.beside_gram("hopper-gram-newton-schulz", **timed))]),
        ]
