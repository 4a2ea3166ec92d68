"""What the suites share."""

import importlib.util
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parents[2]


def lacking(reason):
    """Skips the test or module, or fails it where every component is required."""
    if os.environ.get("MUON_REQUIRE_ALL") == "ON":
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def require(module, load=True):
    """Imports an optional package, or with `load=False` only looks for it."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        lacking(f"{module} is not installed")
    return importlib.import_module(module) if load else None


def require_mpi():
    """mpi4py, and a library that was built with MPI."""
    from meshmuon import library_info

    require("mpi4py")
    [mpi] = (each for each in library_info()["transports"] if each["name"] == "mpi")
    if not mpi["available"]:
        lacking(f"the library has no MPI: {mpi['detail']}")


def require_trainer():
    """transformers, if its `Trainer` takes a factory, which the oldest that we test does not."""
    require("accelerate")
    if not hasattr(require("transformers.trainer"), "is_optimizer_factory"):
        pytest.skip("Trainer takes a factory since transformers 5.2", allow_module_level=True)
    return require("transformers")


def child_environment(**extra):
    """For a process that can import this package, uses one thread and stays on loopback."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    fixed = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return {**os.environ, **fixed, **extra}


def run(*command, timeout=600, env=None, cwd=None):
    """The output of a command that must succeed."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=env or child_environment(),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # A launcher passes this on to its ranks.
            output, _ = process.communicate()
            pytest.fail(f"no end after {timeout} s:\n{output}")
    assert process.returncode == 0, f"status {process.returncode}:\n{output}"
    return output


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def torchrun(ranks, script, *arguments, **options):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(*launcher, *rendezvous, script, *arguments, **options)


def on_threads(axes, body, **options):
    """The results of `body(mesh)` on every rank of a mesh of threads."""
    from meshmuon import Mesh

    meshes = Mesh.threads(axes, **{"num_threads": 1, "timeout": 60, **options})
    with ThreadPoolExecutor(len(meshes)) as pool:
        return list(pool.map(body, meshes))
