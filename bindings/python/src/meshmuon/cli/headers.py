"""Reads shapes from safetensors headers, and stands a module in for the model that saved them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .errors import InputError, require, summary
from .files import refuse_placeholder

# A tensor's name, and its dtype and shape.
Tensors = dict[str, tuple[str, tuple[int, ...]]]

_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")
_PACKED = re.compile(r"(qweight|weight_packed|absmax|_blocks|quant_state\..*)$")
_NOT_TRAINED = re.compile(
    r"(running_mean|running_var|inv_freq|masked_bias|(weight|input)_scale(_inv)?)$"
)
_EMBEDDING = re.compile(r"embed(?!_out)|(^|_)(emb|wte|wpe|shared|relative_attention_bias)$")
_NORM = re.compile(r"norm|^(ln|bn)(_|\d|$)", re.IGNORECASE)


def is_safetensors(path: Path) -> bool:
    """By its suffix, or by its header where it has none, as in a download cache."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    return path.suffix.lower() == ".safetensors" or start[4:] == b"\0\0\0\0{"


def read_files(paths: Sequence[Path]) -> Tensors:
    """The tensors of these files, and of the other shards that their names imply."""
    tensors: Tensors = {}
    homes: dict[str, Path] = {}
    for path in dict.fromkeys(shard for given in paths for shard in _shards(given)):
        for name, entry in _read(path).items():
            if homes.setdefault(name, path) != path:
                raise InputError(f"{name} is in both {homes[name]} and {path}; give one copy")
            tensors[name] = entry
    return tensors


def read_index(path: Path, index: Mapping[str, Any]) -> Tensors:
    """The tensors that a `*.safetensors.index.json` lists."""
    homes = index.get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise InputError(f'{path}: "weight_map" must map tensor names to file names')
    files = {home: _read(path.parent / home) for home in dict.fromkeys(homes.values())}
    for name, home in homes.items():
        if name not in files[home]:
            raise InputError(f"{path} says that {name} is in {home}, but it is not")
    return {name: files[home][name] for name, home in homes.items()}


def _shards(path: Path) -> list[Path]:
    match = _SHARD.fullmatch(path.name)
    if match is None or not 1 <= int(match[2]) <= int(match[4]) <= 99_999:
        return [path]
    numbers = (str(number + 1).zfill(len(match[2])) for number in range(int(match[4])))
    return [path.with_name(match[1] + number + match[3]) for number in numbers]


def _read(path: Path) -> Tensors:
    if not path.is_file():
        raise InputError(f"{path} is one of the model's files, but is missing")
    with path.open("rb") as file:
        refuse_placeholder(path, file.read(1024))
    safetensors = require("safetensors", "plan", "reading safetensors files")
    try:
        with safetensors.safe_open(path, framework="numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            return {
                name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()
            }
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is cut short, or is not safetensors: {summary(error)}") from None


def build(tensors: Tensors) -> tuple[str, Any]:
    """A module for `meshmuon.torch.route`. Only its layers' kinds are guessed here, from names."""
    torch = require("torch", "plan", "routing a model")
    nn = torch.nn
    root = nn.Module()
    # Files don't record the order of the layers, so none may be taken for a head by being last.
    vars(root)["base_model"] = root
    for name in sorted(tensors, key=_in_layer_order):
        dtype, shape = tensors[name]
        is_float = dtype.startswith(("F", "BF"))
        if _PACKED.search(name) or (not is_float and name.endswith(".weight")):
            raise InputError(f"{name} is quantised, which hides its shape; give the config.json")
        is_mask = name.endswith(".bias") and len(shape) == 4
        if not is_float or is_mask or 0 in shape or _NOT_TRAINED.search(name):
            continue
        *path, attribute = name.split(".")
        module = root
        for depth, part in enumerate(path, 1):
            if part not in module._modules:
                weight = tensors.get(".".join([*path[:depth], "weight"]))
                module._modules[part] = _blank(nn, part, weight[1] if weight else ())
            module = module._modules[part]
        module._parameters[attribute] = nn.Parameter(torch.empty(shape, device="meta"))
    return "safetensors", root


def _in_layer_order(name: str) -> list[tuple[int, str]]:
    return [(len(part), part) if part.isdigit() else (0, part) for part in name.split(".")]


def _blank(nn: Any, name: str, weight_shape: Sequence[int]) -> Any:
    """A layer with no parameters yet, of the kind that its name and its weight suggest."""
    kind = nn.Module
    if weight_shape and _NORM.search(name):
        kind = nn.LayerNorm
    elif len(weight_shape) == 2:
        kind = nn.Embedding if _EMBEDDING.search(name) else nn.Linear
    elif len(weight_shape) > 2 and "expert" not in name:
        kind = nn.Conv1d
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    return layer
