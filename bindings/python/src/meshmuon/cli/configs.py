"""Builds a transformers model on the meta device. No code from the model's folder is run."""

from __future__ import annotations

import contextlib
import difflib
import reprlib
import time
import warnings
from copy import deepcopy
from typing import Any

from . import limits
from .errors import InputError, require, shorten, summary
from .layout import Heads

_SECONDS_TO_FIND_CULPRIT = 10


class UnknownModelError(InputError):
    """transformers cannot build this kind of model, but its safetensors files would do."""


def build(content: dict[str, Any], where: str) -> tuple[str, Any]:
    """The model's class name, and the model."""
    advice = "give the model's safetensors files instead"
    kind = content.get("model_type")
    if not isinstance(kind, str):
        raise UnknownModelError(
            f'{where} has no "model_type", so is no transformers config; {advice}'
        )
    limits.check_config(content, where)
    require("torch", "plan", "reading a model")
    try:
        transformers = require("transformers", "plan", "reading a config")
    except InputError as error:
        raise UnknownModelError(str(error)) from None
    if kind not in transformers.CONFIG_MAPPING:
        kind = shorten(kind)
        close = difflib.get_close_matches(kind.lower(), transformers.CONFIG_MAPPING.keys(), 1, 0.8)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise UnknownModelError(
            f"{where}: transformers {transformers.__version__} does not know the model_type "
            f"{kind!r}{hint}; {advice}"
        )

    _prepare(content)
    transformers.logging.set_verbosity_error()
    try:
        model = _on_meta_device(transformers, content)
    except ImportError as error:
        raise UnknownModelError(f"{where}: {summary(error)}") from None
    except Exception as error:  # A bad value can fail anywhere in a model's constructor.
        cause = _culprit(transformers, content) + summary(error)
        raise InputError(f"{where} does not describe a valid {kind} model: {cause}") from None
    return type(model).__name__, model


def heads_of(model: Any) -> Heads | None:
    """The attention heads of its language model, if it has a config that gives them."""

    def count(name: str) -> int:
        # A config raises if its layers differ, or if it has several language models.
        with contextlib.suppress(Exception):
            return max(int(getattr(model.config.get_text_config(decoder=True), name)), 0)
        return 0

    query = count("num_attention_heads")
    key = count("num_key_value_heads") or query
    return Heads(query, key) if query else None


def _on_meta_device(transformers: Any, content: dict[str, Any]) -> Any:
    import torch

    with warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")
        config = transformers.CONFIG_MAPPING[content["model_type"]].from_dict(deepcopy(content))
        model = _instantiate(transformers, config)
        model.tie_weights()  # transformers 5.0 leaves them apart on the meta device.
        return model


def _culprit(transformers: Any, content: dict[str, Any]) -> str:
    """Names a key without which the model builds, since a constructor's own error seldom does."""
    deadline = time.monotonic() + _SECONDS_TO_FIND_CULPRIT
    for key, value in content.items():
        if time.monotonic() > deadline:
            break
        with contextlib.suppress(Exception):
            _on_meta_device(transformers, {k: v for k, v in content.items() if k != key})
            return f"check {shorten(key)}, which is {reprlib.repr(value)}: "
    return ""


def _prepare(content: dict[str, Any]) -> None:
    """Keeps the shapes, and drops what would need weights, kernels or a network."""
    for key in ("quantization_config", "attn_implementation", "_attn_implementation"):
        content.pop(key, None)
    for key, value in content.items():
        if isinstance(value, dict):
            _prepare(value)
        elif key == "use_pretrained_backbone":
            content[key] = False


def _instantiate(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if getattr(kind, "config_class", None) is type(config):
            return kind(config)  # type: ignore[misc]
    is_language_model = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_language_model else transformers.AutoModel
    return auto.from_config(config, trust_remote_code=False)
