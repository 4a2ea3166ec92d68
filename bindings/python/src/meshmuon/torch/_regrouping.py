"""Reconciles a state dict and an optimizer whose groups divide the same parameters differently."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

from .._warnings import warn
from ._dialect import Dialect
from ._frozen import with_guests_apart
from ._groups import GUESTS_KEY, ParamGroup, from_saved, given_names, to_saved
from ._loading import is_keyed_by_name, rootless, saved_names, unwrapped
from ._routing import listed

_PLACE = ("params", "param_names", "view", "attention", GUESTS_KEY)


def as_saved(
    saved: Sequence[ParamGroup],
    groups: list[ParamGroup],
    waiting: Mapping[str, torch.Tensor],
    spare: Mapping[str, Any],
    dialect: Dialect,
) -> tuple[list[ParamGroup], list[str]] | None:
    """For a routed model: groups like the saved ones, and the names that those route otherwise.

    Parameters that are `waiting` may be among the saved, and those named in `spare` need not be.
    It is None if the state dict is another optimizer's, or of other parameters or rules.
    """
    if not saved or "algorithm" not in saved[0] or not all(map(dialect.is_own, saved)):
        return None
    held = {
        n: p for group in groups for n, p in zip(given_names(group), group["params"], strict=False)
    }
    params = {**waiting, **held}
    if (members := _matched(saved, list(params))) is None:
        return None
    if not held.keys() - spare.keys() <= {name for names in members for name in names}:
        return None
    rules = {dialect.algorithm(group): group for group in reversed(groups)}
    regrouped = []
    for theirs, names in zip(saved, members, strict=True):
        # What the saved group lacks comes from one of ours with its rule, if there is one.
        like = rules.get(dialect.algorithm(theirs), {})
        if not like and dialect.has_matrices(theirs) in map(dialect.has_matrices, groups):
            return None
        keys = {key: value for key, value in like.items() if key not in _PLACE} | from_saved(theirs)
        regrouped.append({**keys, "params": [params[name] for name in names], "param_names": names})
    before, now = _routes(regrouped, dialect), _routes(groups, dialect)
    return regrouped, [name for name in now if before.get(name, now[name]) != now[name]]


def sharing(saved: Sequence[ParamGroup], groups: Sequence[ParamGroup]) -> list[ParamGroup]:
    """Ours, in a state dict that joins several optimizers'."""
    names = {name for group in groups for name in group.get("param_names", ())}
    return [group for group in saved if names.intersection(group.get("param_names", ()))]


def is_alike(regrouped: Sequence[ParamGroup], groups: Sequence[ParamGroup]) -> bool:
    return [g["param_names"] for g in regrouped] == [g.get("param_names") for g in groups]


def notice(
    changed: Sequence[str], regrouped: Sequence[ParamGroup], groups: int, dialect: Dialect
) -> str:
    message, count = "Muon keeps the routing that the state dict was saved with", len(regrouped)
    if changed and {dialect.algorithm(group) for group in regrouped} == {"adamw"}:
        message += ", which trains everything with AdamW and nothing with Muon"
    if changed:
        message += f". A new run would route these otherwise: {listed(changed)}"
    if count != groups:
        message += f". It now has {count} group{'s' * (count > 1)} in place of {groups}"
    message += ". Make or load any learning-rate scheduler after this load"
    if changed:
        message += ". To train under the new routing, load the weights but not the optimizer"
    return message


def refit_schedulers(groups: list[ParamGroup], regrouped: Sequence[ParamGroup]) -> None:
    """Gives schedulers that have one function for all groups an entry for each of the new ones.

    Their state dicts leave the functions out. `Trainer` makes its scheduler before it loads, and an
    optimizer keeps no list of its schedulers, so they are searched for.
    """
    for each in gc.get_objects():
        if not issubclass(type(each), (LambdaLR, MultiplicativeLR)):
            continue
        is_ours = getattr(vars(each).get("optimizer"), "param_groups", None) is groups
        if is_ours and len(set(map(id, vars(each).get("lr_lambdas", ())))) == 1:
            each.lr_lambdas = each.lr_lambdas[:1] * len(regrouped)
            each.base_lrs = [group.get("initial_lr", group["lr"]) for group in regrouped]


def reassembled(saved: Mapping[str, Any], groups: Sequence[ParamGroup]) -> Mapping[str, Any]:
    """Undoes what torch.distributed.checkpoint does to groups that are not like the optimizer's.

    It lists our groups' parameters, and copies each saved group's other keys to the last of ours
    that shares a parameter with it. Their `param_names` still tell how they were divided, but one
    may be overwritten.
    """
    theirs = saved["param_groups"]
    if len(theirs) != len(groups) or not all(map(is_keyed_by_name, theirs)):
        return saved
    keys = [key for group in theirs for key in group["params"]]
    key_of = dict(zip(unwrapped(keys), keys, strict=True))
    whole: dict[tuple[str, ...], ParamGroup] = {}
    named = [(tuple(unwrapped(group.get("param_names", ()))), group) for group in theirs]
    for names, group in named:
        if names and all(name in key_of for name in names):
            whole.setdefault(names, {**group, "params": [key_of.pop(name) for name in names]})
    found = list(whole.values())
    bare = [index for index, group in enumerate(theirs) if group.keys() == {"params"}]
    left = set(key_of.values())
    bare = [index for index in bare if left.issuperset(theirs[index]["params"])]
    if left and (len(bare) != 1 or not found):
        if any(set(whole[n]["params"]) != set(g["params"]) for n, g in named if n in whole):
            raise ValueError(
                "the state dict was saved under another routing, and a group now has another's "
                "settings; call load_routing with the checkpoint before get_state_dict"
            )
        return saved
    if left:
        lost, other = to_saved(groups[bare[0]]), found[0]
        if "initial_lr" in lost and other.get("initial_lr"):
            lost["lr"] = lost["initial_lr"] * other["lr"] / other["initial_lr"]
        warn(
            f"Muon: torch.distributed.checkpoint dropped the saved settings of group {bare[0]}, "
            f"which goes on with this optimizer's, at lr={lost['lr']}"
        )
        found.insert(bare[0], {**lost, "params": list(key_of.values())})
    return {**saved, "param_groups": found}


def spread(saved: Mapping[str, Any], groups: Sequence[ParamGroup]) -> Mapping[str, Any]:
    """The state dict with its groups divided as `views` divided ours, if that is what differs."""
    theirs = saved["param_groups"]
    names = [name for group in groups for name in given_names(group)]
    if len(theirs) >= len(groups) or (members := _matched(theirs, names)) is None:
        return saved
    homes = {
        name: (index, key)
        for index, (group, each) in enumerate(zip(theirs, members, strict=True))
        for name, key in zip(each, group["params"], strict=True)
    }
    divided = []
    for group in groups:
        own = given_names(group)
        sources = {homes[name][0] if name in homes else None for name in own}
        if len(sources) != 1 or (source := sources.pop()) is None:
            return saved
        keys = {key: value for key, value in theirs[source].items() if key != "view"}
        divided.append({**keys, "params": [homes[name][1] for name in own], "param_names": own})
    return {**saved, "param_groups": divided}


def _matched(saved: Sequence[ParamGroup], ours: list[str]) -> list[list[str]] | None:
    """Our name for each saved parameter, group by group."""
    groups = list(map(saved_names, saved))
    theirs = [name for names in groups for name in names]
    if len(theirs) != sum(len(group["params"]) for group in saved):
        return None
    for plain in (list, unwrapped, lambda names: rootless(unwrapped(names))):
        name_of = dict(zip(plain(ours), ours, strict=True))
        found = [name_of[name] for name in plain(theirs) if name in name_of]
        if len(name_of) == len(ours) and len(set(found)) == len(theirs):
            each = iter(found)
            return [[next(each) for _ in names] for names in groups]
    return None


def _routes(groups: list[ParamGroup], dialect: Dialect) -> dict[str, tuple[Any, ...]]:
    """Decay counts only beside a group of the same rule, since a run may have changed it in all."""
    groups = with_guests_apart(groups)
    decayed = any(group["weight_decay"] for group in groups)
    return {
        name: (
            dialect.algorithm(group),
            group.get("view"),
            bool(group["weight_decay"]) or not decayed,
        )
        for group in groups
        for name in given_names(group)
    }
