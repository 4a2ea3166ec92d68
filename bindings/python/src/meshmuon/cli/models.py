"""Finds a model's parameters and routes them. No weights are read or downloaded."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import configs, headers
from .errors import InputError, require, summary
from .files import read_json
from .layout import Heads, Weight

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OTHER_FORMATS = (".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth")


@dataclass(frozen=True)
class Model:
    """`source` says where the shapes came from."""

    name: str
    source: str
    weights: list[Weight]
    heads: Heads | None


def read(arguments: Sequence[str], adamw: Sequence[str], split_fused: str | None) -> Model:
    """The model that the command line names. Globs in `adamw` override its routing."""
    source, module = _build(arguments)
    route = importlib.import_module("meshmuon.torch").route
    try:
        routes = route(module, adamw=adamw, split_fused=split_fused)
    except ValueError as error:
        raise InputError(f"--adamw: {error}") from None
    weights = [
        Weight(
            r.name, r.shape, r.algorithm, r.reason, r.view, ", ".join(r.fused) or None, r.guessed
        )
        for r in routes
    ]
    heads = configs.heads_of(module)
    name = arguments[0] + (f" and {len(arguments) - 1} more" if len(arguments) > 1 else "")
    if not any(weight.has_matrices for weight in weights):
        raise InputError(f"{name}: none of its {len(weights)} parameters is a matrix for Muon")
    return Model(name, source, weights, heads)


def _build(arguments: Sequence[str]) -> tuple[str, Any]:
    """The source, and a torch module on the meta device."""
    # Unlike Path's method, this leaves a `~name` that is no user's as it is, as a shell does.
    paths = [Path(os.path.expanduser(argument)) for argument in arguments]
    first = paths[0]
    looks_local = first.suffix.lower() in (".json", ".safetensors", *_OTHER_FORMATS)
    if (
        len(paths) == 1
        and not (first.exists() or looks_local)
        and _HUB_NAME.fullmatch(arguments[0])
    ):
        return _from_hub(arguments[0])
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or folder")
        if path.suffix.lower() in _OTHER_FORMATS and not path.is_dir():
            raise InputError(f"{path}: {path.suffix} files are not read; give the config.json")

    if all(headers.is_safetensors(path) for path in paths):
        return headers.build(headers.read_files(paths))
    if len(paths) > 1:
        raise InputError("several arguments must all be the safetensors files of one model")
    if first.is_dir():
        return _from_folder(first)
    content = read_json(first)
    if "weight_map" in content:
        return headers.build(headers.read_index(first, content))
    return configs.build(content, str(first))


def _from_folder(folder: Path) -> tuple[str, Any]:
    config = folder / "config.json"
    indices = sorted(folder.glob("*.safetensors.index.json"))
    files = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if config.exists():
        try:
            return configs.build(read_json(config), str(config))
        except configs.UnknownModelError:
            if not files and not indices:
                raise
    if len(indices) > 1:
        raise InputError(f"{folder} has several indices; name one: {_names(indices)}")
    if indices:
        return headers.build(headers.read_index(indices[0], read_json(indices[0])))
    if not files:
        inner = sorted(path.parent for path in folder.glob("*/config.json"))
        hint = f"; name one of its folders: {_names(inner)}" if inner else ""
        raise InputError(f"{folder} has no config.json and no safetensors files{hint}")
    return headers.build(headers.read_files(files))


def _names(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths)


def _from_hub(name: str) -> tuple[str, Any]:
    hub = require("huggingface_hub", "plan", f"{name} is not a file or folder, and looking it up")
    try:
        try:
            config = read_json(Path(hub.hf_hub_download(name, "config.json")))
            return configs.build(config, f"{name}'s config.json")
        except (configs.UnknownModelError, hub.errors.RemoteEntryNotFoundError):
            files = hub.get_safetensors_metadata(name).files_metadata.values()
    except InputError:
        raise
    except Exception as error:  # The client's errors, and its HTTP library's, share no base.
        raise InputError(
            f"{name} is not a file or folder, and Hugging Face did not give it: {summary(error)}"
        ) from None
    tensors = (item for file in files for item in file.tensors.items())
    return headers.build({key: (info.dtype, tuple(info.shape)) for key, info in tensors})
