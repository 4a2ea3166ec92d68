"""Reconciles an FSDP1 model's optimizer and a state dict that was saved under other routing.

Release 1.0 is one source of those. It routed the flat shards as it saw them, and so to AdamW.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import _regrouping
from ._dialect import Dialect
from ._flat import FlatParams
from ._flat_state import MEMBERS_KEY
from ._groups import ParamGroup, all_params
from ._loading import unwrapped


def as_saved(
    saved: Sequence[ParamGroup], groups: Sequence[ParamGroup], flat: FlatParams, dialect: Dialect
) -> tuple[list[ParamGroup], list[str]] | None:
    """As `_regrouping.as_saved`. The groups hold parameters as `route` gives them, not buffers."""
    ours = flat.as_routed(groups)
    pairs = [pair for g in ours for pair in zip(g["param_names"], g["params"], strict=True)]
    frozen = {name: param for name, param in pairs if not flat.trains(param)}
    found = _regrouping.as_saved(_by_member(saved, flat), ours, {}, frozen, dialect)
    if found is None:
        return None
    regrouped, last = found[0], found[0][-1]
    for name in (name for group in regrouped for name in group["param_names"]):
        frozen.pop(name, None)
    # Groups never change here, so what may be unfrozen needs one. It must not move the others.
    if frozen and dialect.has_matrices(last):
        return None
    last["params"] += frozen.values()
    last["param_names"] += frozen
    for group in regrouped:
        group.pop(MEMBERS_KEY, None)
    return found


def renumbered(
    saved: Mapping[str, Any], groups: Sequence[ParamGroup], regrouped: Sequence[ParamGroup]
) -> dict[str, Any]:
    """The state dict as an optimizer with the buffers of `regrouped` would have saved it."""
    before, now = all_params(groups), all_params(regrouped)
    state = saved["state"]
    if not _is_as_it_was_saved(saved, now):
        number_of = {tensor: number for number, tensor in enumerate(now)}
        state = {number_of[t]: state[key] for key, t in enumerate(before) if key in state}
    theirs = zip(_named(saved["param_groups"]), regrouped, strict=True)
    named = [{**group, "param_names": ours["param_names"]} for group, ours in theirs]
    return {**saved, "state": state, "param_groups": named}


def _is_as_it_was_saved(saved: Mapping[str, Any], tensors: Sequence[torch.Tensor]) -> bool:
    """Whether it is one rank's own state dict, which numbers the buffers in its groups' order.

    Otherwise FSDP1 has numbered them as the loading optimizer does. It then lists their state in
    the model's order, and leaves out those of which this rank has no element. So if all the
    numbers count up here too, both numberings are the same.
    """
    groups, keys = saved["param_groups"], list(saved["state"])
    numbers = all_params(groups)
    trained = {number for number, tensor in enumerate(tensors) if tensor.requires_grad}
    return (
        len(_named(groups)) == len(groups)
        and numbers == list(range(len(numbers)))
        and keys == [number for number in numbers if number in saved["state"]]
        and trained <= set(keys)
    )


def _named(saved: Sequence[ParamGroup]) -> list[ParamGroup]:
    """`set_state_dict` adds a group without names for each of ours that it has no keys for."""
    return [group for group in saved if "param_names" in group]


def _by_member(saved: Sequence[ParamGroup], flat: FlatParams) -> list[ParamGroup]:
    """The groups with the names of the model's own parameters, also as their `params`."""
    members, groups = flat.members_by_flat_name(), []
    for group in _named(saved):
        pairs = zip(group["param_names"], unwrapped(group["param_names"]), strict=True)
        names = [each for name, plain in pairs for each in members.get(plain, [name])]
        groups.append({**group, "params": names, "param_names": names})
    return groups
