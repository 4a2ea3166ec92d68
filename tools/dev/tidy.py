"""Runs clang-tidy on C and C++ files in parallel, with the flags that the build gives them.

A file that the build compiles several times is checked once, and a header is checked with the
files that include it. Files that the build compiles as one are checked as one, if all are named.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

SOURCE_SUFFIXES = {".c", ".cc", ".cpp", ".cu"}
FLAGS_WITH_VALUE = {"-isystem", "-include"}
# What decides the meaning of the code. Other flags may be ones that only GCC knows.
MEANINGFUL_FLAG = re.compile(r"-(D|U|I|std=|m|pthread)")
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    """A source file and how to parse it."""

    path: Path
    flags: tuple[str, ...]
    # The file through which the build compiles it with others, and all of those.
    bundle: Path | None = None
    members: frozenset[Path] = frozenset()


def meaningful_flags(command: list[str]) -> tuple[str, ...]:
    flags: list[str] = []
    for previous, word in pairwise(command):
        if word in FLAGS_WITH_VALUE or previous in FLAGS_WITH_VALUE or MEANINGFUL_FLAG.match(word):
            flags.append(word)
    return tuple(flags)


def cuda_flags(nvcc: Path, build: Path) -> tuple[str, ...]:
    """Parses as CUDA. The host's pass reads the kernels' bodies too."""
    prefix = nvcc.resolve().parents[1]
    toolkit = next(prefix.glob("targets/*/bin"), prefix / "bin").parent
    # Clang's CUDA prelude includes one header of cuRAND, which the project doesn't install.
    stand_ins = build.resolve() / "tidy-include"
    stand_ins.mkdir(exist_ok=True)
    (stand_ins / "curand_mtgp32_kernel.h").touch()
    return (
        "-xcuda",
        "--cuda-host-only",
        "-nocudalib",
        f"--cuda-path={toolkit}",
        f"-isystem{toolkit}/include/cccl",
        f"-idirafter{stand_ins}",
    )


def compiled_units(build: Path) -> dict[Path, Unit]:
    units: dict[Path, Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"]).resolve()
        command = shlex.split(entry["command"])
        flags = meaningful_flags(command)
        if Path(command[0]).name == "nvcc":
            flags += cuda_flags(Path(command[0]), build)
        elif path.suffix == ".cu":
            flags += ("-xc++",)
        if path.parent.name == "Unity":
            members = frozenset(Path(name).resolve() for name in INCLUDE.findall(path.read_text()))
            for member in members:
                units.setdefault(member, Unit(member, flags, path, members))
        else:
            units.setdefault(path, Unit(path, flags))
    return units


def nearest_unit(path: Path, units: dict[Path, Unit]) -> Unit:
    """Gives a file that this build doesn't compile the flags of its closest relative."""
    suffix = {".h": ".cpp", ".hpp": ".cpp", ".cuh": ".cu"}.get(path.suffix, path.suffix)
    relatives = [unit for unit in units.values() if unit.path.suffix == suffix]
    for folder in path.parents:
        for unit in relatives:
            if unit.path.is_relative_to(folder):
                return Unit(path, unit.flags)
    return Unit(path, ())


def included_headers(paths: list[Path], headers: list[Path]) -> set[Path]:
    """The headers that the files include, directly or through one another."""
    found: set[Path] = set()
    pending = list(paths)
    while pending:
        for name in INCLUDE.findall(pending.pop().read_text()):
            matches = {h for h in headers if h.as_posix().endswith("/" + name)} - found
            found |= matches
            pending += matches
    return found


def select_units(paths: list[Path], compiled: dict[Path, Unit]) -> list[Unit]:
    sources = [p for p in paths if p.suffix in SOURCE_SUFFIXES or p in compiled]
    headers = [p for p in paths if p not in sources]
    units = {
        replace(unit, path=unit.bundle) if unit.bundle and unit.members <= set(sources) else unit
        for unit in (compiled.get(path) or nearest_unit(path, compiled) for path in sources)
    }
    for path in set(headers) - included_headers(sources, headers):
        units.add(Unit(path, ("-xc++-header", *nearest_unit(path, compiled).flags)))
    # The largest first, so that the run doesn't end with one long file on one core.
    return sorted(
        units, key=lambda unit: -sum(p.stat().st_size for p in unit.members or [unit.path])
    )


def system_target() -> str:
    """The system compiler's target, through which clang finds the build's standard library."""
    return subprocess.check_output(["c++", "-dumpmachine"], text=True).strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang-tidy", required=True)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()
    common = [f"--target={system_target()}", "--sysroot=/", "--no-default-config", "-w"]

    def is_clean(unit: Unit) -> bool:
        command = [options.clang_tidy, "--quiet", str(unit.path), "--", *common, *unit.flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout or result.stderr, end="", flush=True)
        return result.returncode == 0

    units = select_units([path.resolve() for path in options.files], compiled_units(options.build))
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(is_clean, units))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
