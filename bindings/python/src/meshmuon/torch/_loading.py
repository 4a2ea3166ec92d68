"""Fits a saved state dict to an optimizer's groups and parameters."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ._frozen import with_guests_apart
from ._groups import ParamGroup, from_saved, given_names, named
from ._slots import States
from ._state import Keeper

# What DDP, torch.compile, activation checkpointing and FSDP1 add to a name.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_(?:checkpoint|fsdp)_wrapped_module)\.")


def fitted(
    saved: Mapping[str, Any],
    groups: Sequence[ParamGroup],
    states: States,
    keeper: Keeper,
) -> dict[str, Any] | None:
    """The state dict with each state under its parameter itself, or None if the groups differ.

    PyTorch takes such state as it is, where it would cast any other to the parameter's dtype.
    """
    saved_groups = saved["param_groups"]
    if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
        return None  # The base class says what differs.
    theirs_named = list(map(saved_names, saved_groups))
    everywhere = {name for names in theirs_named for name in unwrapped(names)}
    merged, others, placed = [], dict(saved["state"]), {}
    for index, (ours, theirs) in enumerate(zip(groups, saved_groups, strict=True)):
        keys = _in_our_order(index, ours, theirs["params"], theirs_named[index], everywhere)
        group = from_saved(theirs)
        if "param_names" in ours or is_keyed_by_name(theirs):
            group.pop("param_names", None)
        merged.append(keeper.dialect.merged(index, ours, group))
        parts = with_guests_apart([{**merged[-1], "params": ours["params"]}])
        group_of = {tensor: part for part in parts for tensor in part["params"]}
        for (name, tensor), key in zip(named(index, ours), keys, strict=True):
            if key in others:
                state = keeper.dialect.adopt_state(others.pop(key), theirs)
                keeper.dialect.check_state(name, state, group_of[tensor])
                placed[tensor] = keeper.loaded(
                    name, tensor, group_of[tensor], state, states.get(tensor, {})
                )
    return {**saved, "state": {**others, **placed}, "param_groups": merged}


def is_keyed_by_name(group: ParamGroup) -> bool:
    """As by torch.distributed.checkpoint, which reorders the keys but not `param_names`."""
    return all(isinstance(key, str) for key in group["params"])


def saved_names(group: ParamGroup) -> list[str]:
    return list(group["params"]) if is_keyed_by_name(group) else given_names(group)


def unwrapped(names: Sequence[str]) -> list[str]:
    return [_WRAPPERS.sub("", name) for name in names]


def rootless(names: list[str]) -> list[str]:
    """Without the modules that they all start with."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    depth = len(list(itertools.takewhile(lambda modules: len(set(modules)) == 1, levels)))
    return [name.split(".", depth)[-1] for name in names]


def _by_name(names: list[str], saved: list[str], keys: Sequence[Any]) -> list[Any] | None:
    key_of = dict(zip(saved, keys, strict=True))
    if len(key_of) == len(saved) and key_of.keys() == set(names):
        return [key_of[name] for name in names]
    return None


def _in_our_order(
    index: int, ours: ParamGroup, keys: Sequence[Any], saved: list[str], everywhere: set[str]
) -> Sequence[Any]:
    """A group's saved keys. Only names that the two sides do not share go by position."""
    given, given_saved = given_names(ours), saved
    if not given or not saved:
        return keys
    names, saved = unwrapped(given), unwrapped(saved)
    if matched := _by_name(given, given_saved, keys) or _by_name(names, saved, keys):
        return matched
    known = set(names)
    for name, saved_name in zip(names, saved, strict=True):
        if name != saved_name and (name in everywhere or saved_name in known):
            raise ValueError(
                f"group {index} has {name!r} where the state dict has {saved_name!r}, and their "
                "names differ in more than order. Build the groups as they were saved, or remove "
                "'param_names' from the saved groups to load by position"
            )
    return _by_name(rootless(names), rootless(saved), keys) or keys
