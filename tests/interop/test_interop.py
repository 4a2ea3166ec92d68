"""C, Python, Rust and Julia agree bit for bit, and read each other's checkpoints.

Each language has a worker for the same model, run as `WORKER INPUTS OUTPUT FIRST END [CHECKPOINT]`.
It starts from INPUTS/weights or the checkpoint, steps with INPUTS/gradsN for FIRST <= N < END, and
writes OUTPUT/weights and OUTPUT/checkpoint. A file holds every parameter as row-major fp32.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
SHAPES = [(37, 11), (6, 29), (37,)]
STEPS = 6
JULIA_OPTIONS = ["--startup-file=no", "--compiled-modules=existing", "-O0", "--compile=min"]


def command(language):
    if language == "python":
        return [sys.executable, HERE / "worker.py"]
    program = os.environ[f"MUON_INTEROP_{language.upper()}"]
    return [program, *JULIA_OPTIONS, HERE / "worker.jl"] if language == "julia" else [program]


def read(path):
    ends = np.cumsum([np.prod(shape) for shape in SHAPES])
    parts = np.split(np.fromfile(path, np.float32).astype(np.float64), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, SHAPES, strict=True)]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    random = np.random.default_rng(7)
    for name in ["weights", *(f"grads{step}" for step in range(STEPS))]:
        count = sum(np.prod(shape) for shape in SHAPES)
        random.standard_normal(count, np.float32).tofile(folder / name)
    return folder


@pytest.fixture(scope="module")
def run(inputs, tmp_path_factory):
    def run(language, first, end, previous=None):
        output = tmp_path_factory.mktemp(language)
        resume = [previous / "checkpoint"] if previous else []
        arguments = [inputs, output, str(first), str(end), *resume]
        subprocess.run([*command(language), *arguments], check=True, timeout=300)
        return output

    return run


@pytest.fixture(scope="module")
def from_c(run):
    return run("c", 0, STEPS) / "weights"


def muon(weight, grads):
    momentum = 0
    for grad in grads:
        momentum = 0.95 * momentum + 0.05 * grad
        x = 0.05 * grad + 0.95 * momentum
        x /= np.linalg.norm(x)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        scale = max(1, grad.shape[0] / grad.shape[1]) ** 0.5
        weight = (1 - 0.05 * 0.1) * weight - 0.05 * scale * x
    return weight


def adamw(weight, grads):
    mean = square = 0
    for step, grad in enumerate(grads, 1):
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        weight = (1 - 0.01 * 0.01) * weight - 0.01 * direction
    return weight


def test_c_follows_the_fp64_reference(inputs, from_c):
    grads = zip(*(read(inputs / f"grads{step}") for step in range(STEPS)), strict=True)
    for start, end, own in zip(read(inputs / "weights"), read(from_c), grads, strict=True):
        expected = (muon if start.ndim == 2 else adamw)(start, own)
        assert np.linalg.norm(end - expected) < 1e-3 * np.linalg.norm(expected - start)


@pytest.mark.parametrize("language", ["python", "rust", "julia"])
def test_each_language_gives_the_bits_of_c(run, from_c, language):
    assert (run(language, 0, STEPS) / "weights").read_bytes() == from_c.read_bytes()


def test_two_rust_ranks_resume_in_julia_and_then_in_python(run, from_c):
    rust = run("rust", 0, 2)
    assert len(list(rust.glob("checkpoint/*.safetensors"))) == 2
    julia = run("julia", 2, 4, rust)
    python = run("python", 4, STEPS, julia)
    assert (python / "weights").read_bytes() == from_c.read_bytes()


def test_python_resumes_in_c_and_then_on_two_rust_ranks(run, from_c):
    rust = run("rust", 4, STEPS, run("c", 2, 4, run("python", 0, 2)))
    assert (rust / "weights").read_bytes() == from_c.read_bytes()
