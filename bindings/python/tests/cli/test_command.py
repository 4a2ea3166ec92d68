"""`meshmuon info` and `meshmuon plan`."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest
from model_configs import GPT2, LAYER_ELEMENTS, LLAMA, MIXTRAL, routes
from support import python, require, surface

from meshmuon import library_info
from meshmuon.cli.arguments import duration, quantity
from meshmuon.cli.text import amount, library, shown_plans


def test_info_lists_every_component_and_imports_no_framework(command):
    script = "import sys, meshmuon.cli as c; c.main(['info']); print('torch' in sys.modules)"
    output = python("-c", script)
    assert output.endswith("False\n")
    info = library_info()
    for entry in info["devices"] + info["transports"]:
        state = "found" if entry["available"] else "(not )?installed"
        assert re.search(rf"{entry['name']} +{state}", output)
    assert json.loads(python("-m", "meshmuon", "info", "--json")) == info


@pytest.mark.parametrize(
    ("driver", "changes", "words"),
    [
        (None, {}, "installed +the plugin is there; only the NVIDIA driver is missing\n.*/cuda.so"),
        (None, {"library": None}, "installed +the plugin is there; the NVIDIA.*\n.*needs cuBLASLt"),
        ("11.8", {}, "installed +the reason"),
        (None, {"installed": False}, "not installed +the reason"),
    ],
)
def test_info_tells_a_missing_driver_from_a_missing_plugin(driver, changes, words):
    cuda = {"name": "cuda", "available": False, "installed": True, "detail": "the reason"}
    cuda |= {"plugin": "/cuda.so", "library": "cuBLASLt 13"} | changes
    info = library_info() | {"cuda_driver": driver, "devices": [cuda]}
    assert re.search(f"cuda +{words}", library(info))


def test_a_config_gives_the_models_shapes_and_routes(config, plan):
    report = plan(config())
    found = routes(report)
    assert report["elements"] == 2 * (LAYER_ELEMENTS + 2 * 32) + 2 * 100 * 32 + 32
    assert found["model.layers.1.self_attn.k_proj.weight"] == ([16, 32], "muon")
    assert found["model.embed_tokens.weight"] == found["lm_head.weight"] == ([100, 32], "adamw")
    assert sum(algorithm == "muon" for _, algorithm in found.values()) == 14


def test_traffic_and_state_are_what_the_shapes_imply(config, plan):
    ranks = plan(config(), "--mesh", "shard=4")["ranks"]
    # Three quarters of each matrix go to its owner and back, in 16 bits.
    assert sum(rank["bytes_sent"] for rank in ranks) == 2 * LAYER_ELEMENTS * 0.75 * 2 * 2
    moments = 2 * LAYER_ELEMENTS + 2 * (2 * 100 * 32 + 5 * 32)
    assert [rank["state_bytes"] for rank in ranks] == [moments * 4 / 4] * 4
    assert sum(rank["num_matrices"] for rank in ranks) == 14


def test_the_rule_decides_the_state_and_the_arithmetic(tensors, plan, command):
    path = tensors({"layers.0.up.weight": (64, 256)})
    words = ["--algorithm=muon", "--algorithm=normuon", "--algorithm=dion3 --fraction=0.5"]
    words += ["--coefficients=polar_express", "--coefficients=polar_switch"]
    reports = [plan(path, "--mesh=shard=2", *each.split()) for each in words]
    assert [each["params"][0]["algorithm"] for each in reports[:3]] == ["muon", "normuon", "dion3"]
    muon, normuon, dion3, express, switch = reports
    assert normuon["ranks"][0]["state_bytes"] == muon["ranks"][0]["state_bytes"] + 64 * 4
    assert dion3["matrix_flops"] < muon["matrix_flops"] / 4
    assert switch["matrix_flops"] < express["matrix_flops"]
    assert "not a fraction" in command("plan", path, "--fraction=2", status=2)


def test_one_matrix_takes_its_gather_its_arithmetic_and_its_scatter(tensors, plan):
    path = tensors({"layers.0.up.weight": (64, 64)})
    machine = ["--flops=1G", "--bandwidth=shard=1MB/s,replicate=2MB/s", "--latency=1ms"]
    report = plan(path, "--mesh", "replicate=1,shard=4", "--device=cpu", *machine)
    # Five steps of three products: 2 n^3 for one, and half that for each of two symmetric ones.
    compute = 20 * 64**3 / 1e9
    exchange = 64 * 64 * 4 * 0.75 / 1e6 + 1e-3
    seconds = {name: step["step_seconds"] for name, step in report["modelled"].items()}
    owned = dict.fromkeys(seconds, 2 * exchange + compute)
    assert seconds == pytest.approx(owned | {"repeated": exchange + compute})


def test_repeating_the_work_costs_each_rank_the_whole_model(config, plan):
    alone = plan(config(), "--device=cpu")["modelled"]["meshmuon"]
    modelled = plan(config(), "--device=cpu", "--mesh", "replicate=2,shard=2")["modelled"]
    assert alone["step_seconds"] == pytest.approx(alone["compute_seconds"])
    assert modelled["repeated"]["compute_seconds"] == pytest.approx(alone["compute_seconds"])


def test_replicas_repeat_the_work_only_across_a_slow_link(tensors, plan, command):
    path = tensors({f"layers.{number}.up.weight": (64, 64) for number in range(3)})
    words = [path, "--mesh", "dp=3", "--flops", "1G"]
    shared = plan(*words, "--bandwidth", "dp=1GB")["modelled"]
    assert shared["meshmuon"]["max_bytes_sent"] == 2 * 64 * 64 * 2
    assert shared["meshmuon"]["compute_seconds"] == pytest.approx(20 * 64**3 / 1e9)
    assert shared["per_replica"]["step_seconds"] == pytest.approx(3 * 20 * 64**3 / 1e9)
    assert plan(*words, "--bandwidth", "dp=1kB")["modelled"]["meshmuon"]["exchange_seconds"] == 0
    assert "Replicas add 200.0%" in command("plan", *words, "--bandwidth", "dp=1kB")


def test_the_precision_and_the_steps_change_the_traffic_and_the_load(tensors, plan):
    words = [tensors({"layers.0.up.weight": (64, 64)}), "--mesh", "shard=2"]
    report = plan(*words, "--precision", "fp32", "--ns-steps", "3")
    assert report["ranks"][0]["bytes_sent"] == 32 * 64 * 4
    assert report["matrix_flops"] == 3 * 4 * 64**3


def test_each_scheme_has_its_own_load_on_unequal_matrices(tensors, plan):
    shapes = {f"layers.{index}.weight": (16, 16) for index in range(1, 5)}
    path = tensors(shapes | {"layers.0.weight": (32, 32)})
    report = plan(path, "--mesh", "shard=2", "--flops", "20")
    compute = {name: step["compute_seconds"] for name, step in report["modelled"].items()}
    expected = {"meshmuon": 8, "megatron": 8, "per_replica": 8}
    expected |= {"dion": 8 + 2, "round_robin": 8 + 2, "repeated": 8 + 4}
    assert compute == pytest.approx({name: count * 16**3 for name, count in expected.items()})
    assert report["lower_bound_flops"] == 20 * 32**3


def test_tensor_parallelism_cuts_outputs_on_the_way_up_and_inputs_on_the_way_down(config, plan):
    def cuts(content, *names):
        params = plan(config(content), "--mesh", "FSDP=2, tp=2")["params"]
        return [next(p["placements"].get("tp") for p in params if n in p["name"]) for n in names]

    assert cuts(LLAMA, "q_proj", "down_proj", "norm") == ["shard(0)", "shard(1)", None]
    assert cuts(GPT2, "c_fc.weight", "c_proj.weight") == ["shard(1)", "shard(0)"]


def test_experts_stay_on_their_ranks_whether_stacked_or_numbered(config, saved, plan):
    stacked = plan(config(MIXTRAL), "--mesh", "ep=2")
    numbered = plan(saved(MIXTRAL) / "model.safetensors", "--mesh", "ep=2")
    assert stacked["elements"] == numbered["elements"]
    for report in (stacked, numbered):
        experts = [p for p in report["params"] if ".experts." in p["name"]]
        assert {strategy for p in experts for strategy in p["strategies"]} == {"local"}
        owners = [owner for p in experts for owner in p["owner_ranks"]]
        assert owners.count(0) == owners.count(1) >= 8


@pytest.mark.parametrize("content", [LLAMA, GPT2], ids=["llama", "tied_gpt2"])
def test_every_form_of_a_saved_model_gives_the_same_routes(saved, plan, content):
    folder = saved(content, max_shard_size="20KB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    expected = routes(plan(folder))
    for words in ([folder / "model.safetensors.index.json"], shards, shards[1:2]):
        assert routes(plan(*words)) == expected
    (folder / "config.json").write_text('{"model_type": "from_the_future"}')
    assert routes(plan(folder)) == expected


def test_buffers_in_a_file_are_not_parameters(tensors, plan):
    buffers = {"h.0.attn.bias": (1, 1, 8, 8), "bn.running_mean": (8,), "rotary.inv_freq": (4,)}
    report = plan(tensors(buffers | {"h.10.fc.weight": (8, 4), "h.9.conv.weight": (8, 4, 3)}))
    shapes = [(param["name"], param["matrix_shape"]) for param in report["params"]]
    assert shapes == [("h.9.conv.weight", [8, 12]), ("h.10.fc.weight", [8, 4])]


def test_a_name_is_looked_up_in_the_hub_cache_and_only_its_config_is_needed(
    transformers, tmp_path, monkeypatch, plan, command
):
    repository, revision = tmp_path / "models--someone--tiny", "0" * 40
    (repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "snapshots" / revision / "config.json").write_text(json.dumps(LLAMA))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    constants = require("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert routes(plan("someone/tiny"))["lm_head.weight"] == ([100, 32], "adamw")
    assert "someone/absent is not a file or folder" in command("plan", "someone/absent", status=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_saved_on_windows_is_read(config, plan, encoding):
    expected = routes(plan(config()))
    saved = json.dumps(LLAMA | {"note": "é"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert routes(plan(config(saved.encode(encoding)))) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b" \n", "is empty"),
        (b'{"model_type": "llama",}', "remove the comma"),
        (b'{"model_type": "llama" // mine\n}', "remove the comment"),
        (b'{"model_type": ', "cut short"),
        (b'{"note": "\xe9"}', "save it as UTF-8"),
        (b'{"n_layer": 1, "n_layer": 2}', "'n_layer' twice, as 1 and 2"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version 1 of git-lfs\noid sha256:0", "git lfs pull"),
        (b"[" * 100_000, "nested deeper than the limit"),
        ([LLAMA], "holds a list"),
        ({"hidden_size": 8}, "model_type"),
        (LLAMA | {"model_type": "lama"}, "model_type 'lama' (did you mean 'llama'?)"),
        (LLAMA | {"rope_theta": "n/a"}, "check rope_theta, which is 'n/a'"),
        (LLAMA | {"hidden_size": "big"}, "hidden_size"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        (LLAMA | {"num_hidden_layers": 0}, "none of its 3 parameters is a matrix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_gets_a_message_that_names_the_file_and_the_cause(
    config, command, content, words
):
    message = command("plan", config(content), status=1)
    assert words in message and "config.json" in message and message.count("\n") == 1


def test_bad_safetensors_files_get_a_message_that_names_the_cause(saved, tensors, command):
    folder = saved(max_shard_size="20KB")
    first, second, *_ = sorted(folder.glob("*.safetensors"))
    (folder / "config.json").unlink()
    copy = first.with_name("copy.safetensors")
    copy.write_bytes(first.read_bytes())
    assert "give one copy" in command("plan", first, copy, status=1)
    second.write_bytes(second.read_bytes()[:-1])
    assert f"{second} is cut short" in command("plan", folder, status=1)
    second.unlink()
    assert f"{second} is one of the model's files" in command("plan", first, status=1)
    packed = tensors({"layers.0.fc.qweight": (4, 8)}, "int32")
    assert "quantised" in command("plan", packed, status=1)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--mesh", "8"], 2, "AXIS=VALUE"),
        (["--mesh", "shard=0"], 2, "positive whole number"),
        (["--mesh", "sp=2"], 2, "not one of replicate, shard, ep, tp, cp, pp"),
        (["--mesh", "pp=3"], 1, "the model has 2"),
        (["--latency", "10"], 2, "such as 10us"),
        (["--ranks-per-node", "0"], 2, "positive whole number"),
        (["--mesh", "shard=2,fsdp=2"], 2, "twice"),
        (["--flops", "fast"], 2, "not an amount"),
        (["--bandwidth", "shard=100Gb/s"], 2, "not an amount"),
        (["--mesh", "shard=65536,tp=2"], 1, "65536"),
        (["--bandwidth", "tp=1G"], 1, "which --mesh lacks"),
        (["--adamw", "*.nothing"], 1, "matches no parameter"),
        (["--max-workspace", "1kB"], 1, "workspace"),
        (["--no-comp"], 2, "unrecognized"),
        (["--plot", "picture.doc"], 1, ".png"),
        (["absent.safetensors"], 1, "no such file"),
    ],
)
def test_bad_options_are_refused_with_the_cause(config, command, words, status, cause):
    assert cause in command("plan", config(), *words, status=status)


def test_a_tilde_is_a_home_folder_only_if_there_is_one(config, plan, command, monkeypatch):
    path = config()
    monkeypatch.setenv("HOME", str(path.parent))
    assert routes(plan("~/config.json")) == routes(plan(path))
    assert "no such file" in command("plan", "~no-such-user/config.json", status=1)


def test_a_missing_package_names_its_extra(config, command, monkeypatch):
    path = config()
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "[plan]" in command("plan", path, status=1)
    assert "[plot]" in command("plan", path, "--plot", path.with_suffix(".png"), status=1)


def test_the_text_folds_layers_and_labels_its_times_as_modelled(config, command):
    words = ["plan", config(), "--mesh", "shard=32", "--adamw", "*.v_proj.*"]
    output = command(*words)
    assert re.search(r"layers\.\*\.mlp\.up_proj\.weight +2 +\[80, 32\] +muon .* owner\n", output)
    assert re.search(r"v_proj\.weight +2 +\[16, 32\] +adamw \(asked for\)", output)
    assert re.search(r"Modelled step time\n.*\n +MeshMuon .*\n +Megatron .*\n +dion ", output)
    assert "for 4 nodes of 8" in output and "round" not in output
    in_full = command(*words, "--all", "--no-compare")
    assert "layers.1.mlp.up_proj" in in_full and "Megatron" not in in_full
    assert re.findall(r"^  (\d+) ", in_full, re.MULTILINE) == [str(rank) for rank in range(32)]


def test_the_plot_has_a_lane_for_each_rank_and_the_reports_times(config, plan, tmp_path):
    with require("matplotlib").rc_context({"svg.fonttype": "none"}):
        report = plan(config(), "--mesh", "shard=3", "--plot", tmp_path / "step.svg")
    labels = {
        text.strip() for text in ElementTree.parse(tmp_path / "step.svg").getroot().itertext()
    }
    times = {amount(step["step_seconds"], "s") for step in shown_plans(report).values()}
    assert {"exchanges", "rank 0", "rank 2", "dion", *times} <= labels
    assert "rank 3" not in labels


def test_amounts_are_read_and_written_with_prefixes():
    texts = ["25e9", "25GB/s", "256MiB", "1.5 TFLOP/s"]
    assert [quantity(text) for text in texts] == [25e9, 25e9, 256 * 2**20, 1.5e12]
    assert [duration(t) for t in ("1e-5", "10 µs", ".01ms")] == pytest.approx([1e-5] * 3)
    values = [0, 0.0123, 999.7, 1.5e9]
    assert [amount(value, "s") for value in values] == ["0 s", "12.3 ms", "1 ks", "1.5 Gs"]


def test_the_json_has_the_keys_of_every_release(config, plan):
    keys = surface.json_keys(plan(config(), "--mesh", "shard=2"), "plan")
    keys |= surface.json_keys(library_info(), "info")
    assert surface.breaks("json", sorted(keys)) == []
