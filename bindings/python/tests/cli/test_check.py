"""`meshmuon check` passes on a right library, and on nothing else."""

import itertools
import json
import re
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from support import child_environment, require, surface, torchrun

from meshmuon import library_info
from meshmuon.cli.check import cases, layouts, machine, reference, timing


@pytest.fixture
def few_cases(monkeypatch):
    monkeypatch.setattr(cases, "recipes", lambda on_gpu: [cases.Recipe("Gaussian", (21, 50))])
    monkeypatch.setitem(timing._WIDTHS, "cpu", (16, 32))


@pytest.fixture
def check(command):
    return lambda *words, status=0: json.loads(command("check", *words, "--json", status=status))


def failures(report):
    return {(c["name"], c["precision"]): c for c in report["checks"] if not c["passed"]}


def test_one_process_passes_every_kind_of_check(check, monkeypatch):
    torch = require("torch")
    monkeypatch.setitem(timing._WIDTHS, "cpu", (16, 32))
    report = check("--device", "cpu")
    assert report["passed"] and report["versions"]["torch"] == [torch.__version__]
    errors = {c["name"]: c["error"] for c in report["checks"] if c["precision"] == "fp32"}
    for name in ("rank 1,", "1/k^2", "37 x 101", "2311", "FSDP,", "HSDP,", "torch.optim.Muon"):
        assert any(name in each and error > 0 for each, error in errors.items()), name
    assert errors["HSDP: replicas agree"] == 0
    timed = [step["optimizer"] for step in report["timing"]["steps"]]
    assert timed == ["meshmuon", "torch.optim.Muon"]
    assert surface.breaks("check_json", sorted(surface.json_keys(report, "check"))) == []


def test_two_ranks_pass_and_print_one_table():
    require("torch", load=False)
    output = torchrun(2, "--module", "meshmuon", "check", "--device=cpu", "--no-timing")
    assert len(re.findall(r"^Passed: \d+ checks on the CPU, with 2 processes", output, re.M)) == 1
    for layout in ("FSDP, shard=2", "DDP, replicate=2", r"HSDP, replicate=2,shard=2 \(threads\)"):
        assert re.search(rf"^  {layout}  .* ok$", output, re.M), output


def test_a_library_with_a_wrong_coefficient_fails_on_every_rank(tmp_path):
    require("torch", load=False)
    library = Path(re.search(r"/.*/libmuon\.so\S*", Path("/proc/self/maps").read_text())[0])
    right, wrong = struct.pack("d", 3.4445), struct.pack("d", 3.4545)
    assert right in library.read_bytes()
    planted = tmp_path / "libmuon.so.1"
    planted.write_bytes(library.read_bytes().replace(right, wrong))

    script = Path(__file__).with_name("check_ranks.py")
    output = torchrun(2, script, tmp_path, env=child_environment(LD_PRELOAD=str(planted)))
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["1", "1"]
    assert re.search(r"^  Gaussian, 192 x 768 .* FAILED", output, re.M), output
    assert re.search(r"^  FSDP, shard=2 .* FAILED", output, re.M)
    assert re.search(r"^  quintic table.* ok$", output, re.M)
    assert re.search(r"under DDP\n  meshmuon in fp32 .*\n  torch.optim.Muon in bf16", output)


@pytest.mark.parametrize("fault", ["one bit", "not a number"])
def test_one_wrong_element_on_one_replica_fails(few_cases, check, monkeypatch, fault):
    calls = itertools.count()

    def to_host(array):
        # Both precisions of one rank and of four under FSDP come before HSDP.
        if next(calls) == 2 * 1 + 2 * 4:
            array[0, 0] = np.nextafter(array[0, 0], np.float32(1)) if fault == "one bit" else np.nan
        return array

    monkeypatch.setattr(machine, "to_host", to_host)
    failed = failures(check("--device=cpu", "--no-timing", status=1))
    assert re.match(
        r"ranks \d and \d differ", failed.pop(("HSDP: replicas agree", "fp32"))["detail"]
    )
    assert [c["error"] for c in failed.values()] == ([] if fault == "one bit" else [None])


def test_without_pytorch_the_comparison_is_reported_as_skipped(few_cases, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    output = command("check", "--device", "cpu")
    assert re.search(r"torch +not installed", output) and "meshmuon in fp32" in output
    assert "comparison with it was skipped" in output and "Passed" in output


@pytest.mark.parametrize(
    "files",
    [
        {"dev/nvidia0": ""},
        {"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x030200\n"},
    ],
    ids=["device file", "no driver"],
)
def test_a_gpu_that_cannot_be_used_is_not_passed_as_a_cpu(
    few_cases, check, command, monkeypatch, tmp_path, files
):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    info = library_info()
    cuda = next(device for device in info["devices"] if device["name"] == "cuda")
    cuda |= {"available": False, "detail": "the driver is too old"}
    monkeypatch.setattr(machine, "library_info", lambda: info)
    assert check("--no-timing")["device"] == "cpu"
    assert "driver is too old" in check("--device", "cuda", status=1)["error"]

    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    output = command("check", status=1)
    assert re.search(r"FAILED: .* GPU that cannot be used: the driver is too old.*--device", output)
    assert re.search(r"numpy +\d", output)
    cuda["available"] = True
    assert "needs PyTorch" in check(status=1)["error"]
    assert check("--no-timing", "--device", "cpu")["passed"]


@pytest.mark.gpu
def test_a_gpu_passes(check):
    assert check()["device"] == "cuda"


def test_every_number_of_processes_forms_each_layout():
    for size in range(1, 50):
        for layout in layouts.sharded(size):
            assert min(layout.axes.values()) > 1
            assert layout.on_threads or np.prod(list(layout.axes.values())) == size


def test_the_fp16_limit_is_the_error_of_pytorchs_own_iteration():
    torch = require("torch")
    case = cases.Recipe("1/k", (48, 100)).make(seed=1)
    weight = torch.nn.Parameter(torch.tensor(case.weight))
    weight.grad = torch.tensor(case.grads[0])
    torch.optim.Muon([weight], lr=case.group.lr, weight_decay=case.group.weight_decay).step()
    error = reference.error(weight.detach().numpy() - case.weight, case.expected)
    assert case.limits["fp16"] == pytest.approx(error, rel=0.2)
