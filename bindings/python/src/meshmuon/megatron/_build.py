"""Lets Megatron build its optimizer, while our class stands in for its Muon.

So the groups, the master weights, the division among replicas and the checkpoints are all its own.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..torch._tensors import is_dtensor
from . import _release_1, _settings
from ._optimizer import MegatronMuon

_PACKAGE = "megatron.core.optimizer"
_REGISTRY = "_EMERGING_OPTIMIZERS"
_NAMES = ("muon", "adaptive_muon")
LAYER_WISE = "use_layer_wise_distributed_optimizer"


def has_registry() -> bool:
    """Since 0.18 Megatron looks Muon up by name. Before, it had a function for it."""
    return hasattr(importlib.import_module(_PACKAGE), _REGISTRY)


def build(
    config: Any,
    model_chunks: Sequence[Any],
    original: Callable[[Any], Any],
    options: Mapping[str, Any],
) -> Any:
    """`original` is Megatron's function, of a config. `options` are those of `Muon`."""
    _settings.check_config(config)
    names = {
        tensor: f"chunk{index}.{name}" if index else name
        for index, chunk in enumerate(model_chunks)
        for name, tensor in chunk.named_parameters()
        if tensor.requires_grad
    }
    _check_model(config, model_chunks, names)
    asked = _is_set(LAYER_WISE, config)
    config, divides = _resolved(config, model_chunks)

    opted_out = [tensor for tensor in names if not _wants_muon(tensor)]
    disguises = contextlib.ExitStack()

    def make(groups: list[dict[str, Any]], **arguments: Any) -> MegatronMuon:
        disguises.close()  # Before Adam's groups are made, where embeddings may have another rate.
        request = _settings.Request.of(arguments, config)
        return MegatronMuon(groups, names, request, divides, **options)

    try:
        with disguises, _standing_in(make, bool(opted_out)), _release_1.noting_peers() as peers:
            # Up to 0.17, only this mark keeps a matrix from Muon.
            for tensor in () if has_registry() else opted_out:
                disguises.enter_context(_as_embedding(tensor))
            optimizer = original(config)
    finally:
        for tensor in names:  # Older releases freeze some meanwhile, and leave them so on an error.
            tensor.requires_grad_(True)
    _check_replaced(optimizer)
    if not _is_tagged(model_chunks):
        _release_1.accept_state(optimizer, peers)
    if asked and divides:
        _add_state_files(optimizer)
    return optimizer


def _add_state_files(chain: Any) -> None:
    """With `--ckpt-format torch`, the training loop calls these on what it takes for layer-wise."""
    chain.save_state_dict_to_file = lambda path: torch.save(chain.state_dict(), path)
    chain.load_state_dict_from_file = lambda path: chain.load_state_dict(torch.load(path))


def _wants_muon(tensor: Any) -> bool:
    """Megatron itself reads this attribute only since 0.20."""
    return bool(getattr(tensor, "use_muon", True))


@contextlib.contextmanager
def _as_embedding(tensor: Any) -> Iterator[None]:
    before = getattr(tensor, "is_embedding_or_output_parameter", False)
    tensor.is_embedding_or_output_parameter = True
    try:
        yield
    finally:
        tensor.is_embedding_or_output_parameter = before


def _is_tagged(model_chunks: Sequence[Any]) -> bool:
    """Whether the model's buffers give each data-parallel rank whole matrices."""
    tensors = (tensor for chunk in model_chunks for tensor in chunk.parameters())
    return any(hasattr(tensor, "is_managed_by_layer_wise_optimizer") for tensor in tensors)


def _is_set(name: str, *sources: Any) -> bool:
    return any(getattr(source, name, False) for source in sources)


def _in_training_loop() -> bool:
    """Whether Megatron has read its command line, and so writes the checkpoints itself."""
    return _is_set("_GLOBAL_ARGS", sys.modules.get("megatron.training.global_vars"))


def _ddp_configs(model_chunks: Sequence[Any]) -> list[Any]:
    return [getattr(chunk, "ddp_config", None) for chunk in model_chunks]


def _check_model(config: Any, model_chunks: Sequence[Any], names: Mapping[Any, str]) -> None:
    ddp = _ddp_configs(model_chunks)
    if _is_set("use_megatron_fsdp", config, *ddp):
        raise ValueError("MeshMuon does not support use_megatron_fsdp with Muon; turn it off")
    for tensor, name in names.items():
        if is_dtensor(tensor) or getattr(tensor, "is_gtp_weight_remat", False):
            raise ValueError(
                f"{name}: MeshMuon does not support Megatron's FSDP or GTP weight sharding"
            )
        if not _wants_muon(tensor) and getattr(tensor, "is_managed_by_layer_wise_optimizer", False):
            raise ValueError(
                f"{name} has use_muon=False, but lies in the layer-wise optimizer's buffers; set "
                "it before the model is wrapped, with megatron-core 0.20 or later"
            )
    scatters = _is_set("use_distributed_optimizer", config, *ddp)
    if scatters and names and not _is_tagged(model_chunks):
        raise ValueError(
            "MeshMuon does not support use_distributed_optimizer on this model, whose buffers cut "
            "through matrices. Wrap it for the layer-wise optimizer, as Megatron's training loop "
            "does, or turn that off and give optimizer='dist_muon'"
        )


def _resolved(config: Any, model_chunks: Sequence[Any]) -> tuple[Any, bool]:
    """A config that Megatron takes, and whether replicas that all keep the state divide the work.

    They do where a name with "dist", or Megatron's flag, does not lead to its layer-wise optimizer.
    """
    name, asked = config.optimizer, _is_set(LAYER_WISE, config)
    known = getattr(importlib.import_module(_PACKAGE), _REGISTRY, ())
    if name not in _NAMES and name in known:
        raise ValueError(f"MeshMuon does not support optimizer={name!r}; use one of {_NAMES}")
    bare = "adaptive_muon" if "adaptive" in name else "muon"
    if bare == "adaptive_muon" and not has_registry():
        raise ValueError(f"this Megatron has no optimizer={name!r}")
    distributes = asked or "dist" in name
    ddp = _ddp_configs(model_chunks)
    layer_wise = _is_tagged(model_chunks) or _is_set("use_distributed_optimizer", *ddp)
    module = importlib.import_module(f"{_PACKAGE}.layer_wise_optimizer")
    if distributes and not hasattr(module, "configure_ddp_for_layer_wise_optimizer"):
        # Up to 0.20 that optimizer takes a model that is not wrapped for it, though it cannot save
        # an fp32 one. Outside Megatron's loop the state stays whole: a script may save one replica.
        may_divide = bool(asked and config.bf16) and _in_training_loop()
        layer_wise |= may_divide or _is_set("overlap_param_gather", *ddp)
    if not has_registry() or (name, asked) != (bare, layer_wise):
        config = copy.copy(config)  # Up to 0.17, Megatron also overwrites the name.
        config.optimizer = bare
        setattr(config, LAYER_WISE, layer_wise)
    return config, distributes and not layer_wise


@contextlib.contextmanager
def _standing_in(make: Callable[..., MegatronMuon], any_opted_out: bool) -> Iterator[None]:
    """Megatron's Muon needs emerging-optimizers, in a version that pip may not have. Ours does not.

    So Megatron is also told that this package is there.
    """
    module = importlib.import_module(_PACKAGE if has_registry() else f"{_PACKAGE}.muon")
    changes: dict[str, Any] = {"HAVE_EMERGING_OPTIMIZERS": True}
    if has_registry():
        entries = getattr(module, _REGISTRY)
        ours = {
            name: _entry(entries[name], make, any_opted_out) for name in _NAMES if name in entries
        }
        # Megatron's modules share the registry, so it changes in place.
        with _changed(entries, ours), _changed(vars(module), changes):
            yield
    else:
        find = module._get_param_groups
        changes["_get_param_groups"] = lambda *args, **kwargs: _Groups(find(*args, **kwargs))
        with _changed(vars(module), {**changes, "TensorParallelMuon": make}):
            yield


class _Groups(list[dict[str, Any]]):
    """Up to 0.17, Megatron removes the experts' groups from this list while it loops over it.

    A plain list would skip a group, and fail by comparing the tensors of two groups of one size.
    """

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self[:])

    def remove(self, group: dict[str, Any]) -> None:
        self[:] = [other for other in self if other is not group]


def _entry(entry: Any, make: Callable[..., MegatronMuon], any_opted_out: bool) -> Any:
    more: dict[str, Any] = {"config_to_cls": None} if hasattr(entry, "config_to_cls") else {}
    if any_opted_out:
        module = importlib.import_module(f"{_PACKAGE}.optimizer_config")
        predicate = module.ParamPredicate(name="use_muon", fn=lambda p: not _wants_muon(p))
        to_adam = {module.ParamKey(predicate=predicate): {"optimizer": "adam"}}
        more["default_param_overrides"] = entry.default_param_overrides | to_adam
    return dataclasses.replace(
        entry, optimizer_cls=make, init_state_fn=MegatronMuon.init_state, **more
    )


@contextlib.contextmanager
def _changed(mapping: dict[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    before = {key: mapping[key] for key in changes if key in mapping}
    mapping.update({key: changes[key] for key in before})
    try:
        yield
    finally:
        mapping.update(before)


def _check_replaced(optimizer: Any) -> None:
    """A release that makes its Muon in some other way must not go unnoticed."""
    if hasattr(optimizer, "chained_optimizers"):
        for inner in optimizer.chained_optimizers:
            _check_replaced(inner)
        return
    inner = vars(optimizer).get("optimizer", optimizer)
    if "Muon" in type(inner).__name__ and not isinstance(inner, MegatronMuon):
        raise RuntimeError(
            f"this Megatron has built its own {type(inner).__name__} in a way that MeshMuon cannot "
            "replace; use a release that MeshMuon's manual lists, or do not call install()"
        )
