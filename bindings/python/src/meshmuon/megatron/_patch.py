"""Puts wrappers in the place of the functions that build Megatron's optimizer, and undoes it."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..torch._machine import Machine, checked_machine
from ._build import LAYER_WISE, build, has_registry
from ._release_1 import wrap_load

_GENERAL = "get_megatron_optimizer"
# Releases up to 0.17 build Muon in this one. In later ones it only calls the other.
_MUON_ONLY = "get_megatron_muon_optimizer"
_LOAD = "load"
_MODULES = {
    _GENERAL: "megatron.core.optimizer",
    _MUON_ONLY: "megatron.core.optimizer.muon",
    _LOAD: "megatron.core.dist_checkpointing",
}
_MARK = "_meshmuon_original"
_OPTIONS = "_meshmuon_options"


def install(*, machine: Machine | None = None, offload_state: bool | None = None) -> None:
    """Makes `get_megatron_optimizer` use MeshMuon when `config.optimizer` contains "muon".

    So does `get_megatron_muon_optimizer`, which older releases call instead. Modules that have
    already imported either get the new one too. A second call is harmless.
    `dist_checkpointing.load` is wrapped as well, to open what MeshMuon 1.0 saved.

    `machine` is as in `meshmuon.torch.Muon`, with the axes "dp" and "tp", and so is
    `offload_state`. The last value given holds.
    """
    given: dict[str, Any] = {} if machine is None else {"machine": checked_machine(machine)}
    if offload_state is not None:
        given["offload_state"] = offload_state
    general = _current(_GENERAL)
    options = getattr(general, _OPTIONS, {})
    options.update(given)
    if has_registry():
        general = _install(_GENERAL, general, functools.partial(_wrap, options=options))
    elif (muon_only := _current(_MUON_ONLY)) is not None:
        _install(_MUON_ONLY, muon_only, functools.partial(_wrap_muon_only, options=options))
        general = _install(_GENERAL, general, _redirect)
    else:
        raise RuntimeError("this Megatron has no Muon to replace; use megatron-core 0.16 or later")
    setattr(general, _OPTIONS, options)
    if (load := _current(_LOAD)) is not None:
        _install(_LOAD, load, wrap_load)


def uninstall() -> None:
    """Undoes `install()`. Optimizers that were built meanwhile keep working."""
    for name in _MODULES:
        current = _current(name)
        if hasattr(current, _MARK):
            _replace(name, current, getattr(current, _MARK))


def _current(name: str) -> Any:
    """The function, or None if this release has none."""
    if importlib.util.find_spec(_MODULES[name]) is None:
        return None
    return getattr(importlib.import_module(_MODULES[name]), name, None)


def _install(name: str, current: Any, wrap: Callable[[Any], Any]) -> Any:
    wrapper = current
    if not hasattr(current, _MARK):
        wrapper = functools.wraps(current)(wrap(current))
        setattr(wrapper, _MARK, current)
    _replace(name, getattr(wrapper, _MARK), wrapper)
    return wrapper


def _replace(name: str, old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        # Through the dictionary, since some modules import things when an attribute is asked for.
        names = getattr(module, "__dict__", {})
        if names.get(name) is old:
            names[name] = new


def _wants_muon(config: Any) -> bool:
    return "muon" in (config.optimizer or "")


def _wrap(original: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    def wrapper(config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        def call(config: Any) -> Any:
            return original(config, model_chunks, *args, **kwargs)

        return build(config, model_chunks, call, options) if _wants_muon(config) else call(config)

    return wrapper


def _wrap_muon_only(original: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """This function has an argument for what later releases have in the config."""
    argument = "layer_wise_distributed_optimizer"
    # Not from its signature, which Primus hides behind a wrapper of its own.
    names = ("config_overrides", "use_gloo_process_groups", argument, "pg_collection")

    def wrapper(config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(zip(names[: len(args)], args, strict=True))
        config = copy.copy(config)
        config.optimizer = config.optimizer if _wants_muon(config) else "muon"
        setattr(config, LAYER_WISE, kwargs.get(argument, False))

        def call(config: Any) -> Any:
            return original(
                config, model_chunks, **kwargs | {argument: getattr(config, LAYER_WISE)}
            )

        return build(config, model_chunks, call, options)

    return wrapper


def _redirect(original: Callable[..., Any]) -> Callable[..., Any]:
    """Up to 0.17, the general function knows no Muon."""
    signature = inspect.signature(original)

    def wrapper(config: Any, *args: Any, **kwargs: Any) -> Any:
        if not _wants_muon(config):
            return original(config, *args, **kwargs)
        arguments = dict(signature.bind(config, *args, **kwargs).arguments)
        arguments.pop("dump_param_to_param_group_map", None)
        return _current(_MUON_ONLY)(**arguments)

    return wrapper
