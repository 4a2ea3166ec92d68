"""Builds a transformers model on the meta device. No code from the model's folder is run."""

from __future__ import annotations

import warnings
from typing import Any

from .errors import InputError, require, summary

# Building more would take minutes, and is surely a slip.
_MAX_LAYERS = 10_000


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
    torch = require("torch", "plan", "reading a model")
    try:
        transformers = require("transformers", "plan", "reading a config")
    except InputError as error:
        raise UnknownModelError(str(error)) from None
    if kind not in transformers.CONFIG_MAPPING:
        version = transformers.__version__
        raise UnknownModelError(
            f"{where}: transformers {version} does not know the model_type {kind!r}; {advice}"
        )

    _prepare(content, where)
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(), torch.device("meta"):
            warnings.simplefilter("ignore")
            config = transformers.CONFIG_MAPPING[kind].from_dict(content)
            model = _instantiate(transformers, config)
    except ImportError as error:
        raise UnknownModelError(f"{where}: {summary(error)}") from None
    except Exception as error:  # A bad value can fail anywhere in a model's constructor.
        raise InputError(
            f"{where} does not describe a valid {kind} model: {summary(error)}"
        ) from None
    return type(model).__name__, model


def _prepare(content: dict[str, Any], where: str) -> None:
    """Keeps the shapes, and drops what would need weights, kernels or a network."""
    for key in ("quantization_config", "attn_implementation", "_attn_implementation"):
        content.pop(key, None)
    for key, value in content.items():
        if isinstance(value, dict):
            _prepare(value, where)
        elif key == "use_pretrained_backbone":
            content[key] = False
        elif key.endswith(("_layers", "_layer")) and type(value) is int and value > _MAX_LAYERS:
            raise InputError(f"{where}: {key} is {value}, but the limit is {_MAX_LAYERS}")


def _instantiate(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if getattr(kind, "config_class", None) is type(config):
            return kind(config)  # type: ignore[misc]
    is_language_model = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_language_model else transformers.AutoModel
    return auto.from_config(config, trust_remote_code=False)
