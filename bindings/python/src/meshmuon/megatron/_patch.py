"""Puts a wrapper in the place of Megatron's `get_megatron_optimizer`, and takes it out again."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ._build import build

_NAME = "get_megatron_optimizer"
_MARK = "_meshmuon_original"


def install() -> None:
    """Makes `get_megatron_optimizer` use MeshMuon when `config.optimizer` contains "muon".

    Modules that have already imported the function get the new one too. A second call is harmless.
    """
    current = _current()
    wrapper = current if hasattr(current, _MARK) else _wrap(current)
    _replace(getattr(wrapper, _MARK), wrapper)


def uninstall() -> None:
    """Undoes `install()`. Optimizers that were built meanwhile keep working."""
    current = _current()
    if hasattr(current, _MARK):
        _replace(current, getattr(current, _MARK))


def _current() -> Any:
    return getattr(importlib.import_module("megatron.core.optimizer"), _NAME)


def _replace(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        # Through the dictionary, since some modules import things when an attribute is asked for.
        names = getattr(module, "__dict__", {})
        if names.get(_NAME) is old:
            names[_NAME] = new


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        arguments = dict(bound.arguments)
        if "muon" not in (arguments["config"].optimizer or ""):
            return original(*args, **kwargs)

        def call_original(config: Any) -> Any:
            bound.arguments["config"] = config
            return original(*bound.args, **bound.kwargs)

        groups = arguments.get("pg_collection")
        return build(arguments["config"], arguments["model_chunks"], groups, call_original)

    setattr(wrapper, _MARK, original)
    return wrapper
