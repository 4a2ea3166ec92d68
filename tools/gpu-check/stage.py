"""Copies what an offline GPU host lacks into build/gpu-stage.

That is GoogleTest, NCCL's and CUTLASS's headers, and the output of SWIG.
"""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STAGE = ROOT / "build" / "gpu-stage"
LIMIT_BYTES = 50_000_000
FINGERPRINT = STAGE / "swig" / "fingerprint"

# Takes SWIG's place in the build.
SWIG_STAND_IN = """#!/bin/sh
set -eu
staged="$(dirname "$0")"
while [ $# -gt 0 ]; do
  case "$1" in
    -o) cp "$staged/muon_wrap.cpp" "$2" ;;
    -outdir) cp "$staged/_capi.py" "$2" ;;
  esac
  shift
done
"""


def swig_interface() -> Path:
    return next((ROOT / "bindings" / "python").glob("*/muon.i"))


def swig_fingerprint() -> str:
    """Of the files from which the staged wrapper was made."""
    inputs = [ROOT / "include" / "muon.h", swig_interface()]
    inputs += sorted(swig_interface().parent.glob("*.hpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()


def copy_from(prefix: Path, *patterns: str) -> None:
    for pattern in patterns:
        sources = list(prefix.glob(pattern))
        if not sources:
            sys.exit(f"{prefix} has no {pattern}")
        for source in sources:
            target = STAGE / source.relative_to(prefix)
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target)
            else:
                shutil.copy(source, target)


def stage_swig() -> None:
    folder = FINGERPRINT.parent
    folder.mkdir()
    options = ["-python", "-c++", "-fastproxy", "-interface", "_muon", f"-I{ROOT / 'include'}"]
    outputs = ["-outdir", str(folder), "-o", str(folder / "muon_wrap.cpp")]
    subprocess.run(["swig", *options, *outputs, "muon.i"], cwd=swig_interface().parent, check=True)
    (folder / "swig").write_text(SWIG_STAND_IN)
    (folder / "swig").chmod(0o755)
    FINGERPRINT.write_text(swig_fingerprint())


def main(main_environment: Path, cuda_environment: Path) -> None:
    shutil.rmtree(STAGE, ignore_errors=True)
    copy_from(
        main_environment, "include/gtest", "lib/cmake/GTest", "lib/libgtest*", "lib/libgmock*"
    )
    copy_from(cuda_environment, "include/nccl.h", "include/cutlass", "include/cute")
    stage_swig()
    size = sum(path.stat().st_size for path in STAGE.rglob("*") if path.is_file())
    if size > LIMIT_BYTES:
        sys.exit(f"{size / 1e6:.0f} MB were staged, more than {LIMIT_BYTES / 1e6:.0f} MB")
    print(f"Staged {size / 1e6:.0f} MB in build/gpu-stage. Copy it along with the sources.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
