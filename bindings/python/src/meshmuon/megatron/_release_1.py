"""Opens the state that MeshMuon 1.0 saved for a model without a layer-wise parameter layout.

1.0 chained Muon, Muon for experts, Adam and Adam for experts, each whole on every replica. Megatron
may chain the same groups in another order, or leave each replica a share of them.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

State = dict[Any, Any]
# Each weight's group, before the layer-wise optimizer divided it.
Peers = dict[Any, Sequence[Any]]

_MASTERS = "fp32_from_fp16_params"
# 1.0 saved these in each of Muon's groups. Megatron takes them from the command line.
_FORMER_KEYS = ("options", "nesterov", "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn")
# Where our tensors wait during a load, so that Megatron does not merge them into 1.0's chain.
_ASIDE = "meshmuon"


class _Template(dict[Any, Any]):
    """The sharded state dict of an optimizer whose state 1.0 may have saved."""


@dataclass(frozen=True)
class _Source:
    """A saved group, by its optimizer's place in the chain and its own in that optimizer."""

    link: int
    index: int
    entry: State

    @property
    def group(self) -> State:
        group: State = _inner(self.entry)["param_groups"][self.index]
        return group


def without_former_keys(group: State) -> State:
    former = _FORMER_KEYS if _is_former(group) else ()
    return {key: value for key, value in group.items() if key not in former}


@contextlib.contextmanager
def noting_peers() -> Iterator[Peers]:
    """Filled if Megatron builds its layer-wise optimizer meanwhile."""
    module = importlib.import_module("megatron.core.optimizer.layer_wise_optimizer")
    kind = module.LayerWiseDistributedOptimizer
    peers: Peers = {}
    original = kind.shard_params

    def shard_params(self: Any, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            peers.update(dict.fromkeys(group["params"], tuple(group["params"])))
        return original(self, optimizers, *args, **kwargs)

    kind.shard_params = shard_params
    try:
        yield peers
    finally:
        kind.shard_params = original


def accept_state(chain: Any, peers: Peers) -> None:
    """Lets Megatron's chained optimizer load 1.0's state dict, and mark what `wrap_load` needs."""
    load, shard = chain.load_state_dict, chain.sharded_state_dict

    @functools.wraps(load)
    def load_state_dict(state_dict: Any) -> Any:
        if isinstance(state_dict, list):
            links = chain.chained_optimizers
            if sources := _sources([link.param_groups for link in links], state_dict):
                state_dict = _chained(
                    [_shares(link, own, peers) for link, own in zip(links, sources, strict=True)]
                )
            elif peers:  # Another replica's share may fit this one's shapes.
                raise ValueError(
                    "the layer-wise optimizer's state dict holds one replica's share. Save a file "
                    "on every replica, and load each with load_state_dict_from_file"
                )
        return load(state_dict)

    chain.load_state_dict = load_state_dict
    chain.sharded_state_dict = functools.wraps(shard)(lambda *a, **k: _Template(shard(*a, **k)))


def wrap_load(original: Callable[..., Any]) -> Callable[..., Any]:
    """`dist_checkpointing.load`, which alone knows where a template's checkpoint lies."""

    def load(sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        request, found = sharded_state_dict, []
        for path, template in _templates(sharded_state_dict):
            module = importlib.import_module("megatron.core.dist_checkpointing")
            saved = _at(module.load_common_state_dict(str(checkpoint_dir)), path)
            entries = _entries(template)
            groups = [_inner(entry)["param_groups"] for entry in entries]
            if isinstance(saved, dict) and (sources := _sources(groups, _entries(saved))):
                links = dict(enumerate(zip(entries, sources, strict=True)))
                tensors = {number: _tensors(*link) for number, link in links.items()}
                request = _replaced(request, path, {_ASIDE: tensors})
                found.append((path, links))
        result = original(request, checkpoint_dir, *args, **kwargs)
        # Some kinds of strictness also return the keys that did not match.
        state, *mismatches = result if isinstance(result, tuple) else (result,)
        for path, links in found:
            parts = [_loaded(_at(state, (*path, _ASIDE, n)), *link) for n, link in links.items()]
            state = _replaced(state, path, _chained(parts))
        return (state, *mismatches) if mismatches else state

    return load


def _is_former(group: State) -> bool:
    return "adjust_lr_fn" in group


def _inner(entry: State) -> State:
    """A link of the chain holds its optimizer's state dict, and around it any master weights."""
    inner: State = entry.get("optimizer", entry)
    return inner


def _entries(state: State) -> list[State]:
    """A chain of one optimizer has that optimizer's state."""
    return [state[link] for link in sorted(k for k in state if isinstance(k, int))] or [state]


def _sources(wanted: Sequence[Sequence[State]], saved: list[State]) -> list[list[_Source]] | None:
    """For each group of each link. None unless 1.0 saved this, and for the same groups."""
    left = [
        _Source(link, index, entry)
        for link, entry in enumerate(saved)
        for index in range(len(_inner(entry).get("param_groups", ())))
    ]
    if not any(_is_former(source.group) for source in left) or len(left) != sum(map(len, wanted)):
        return None
    keys = importlib.import_module("megatron.core.optimizer.optimizer").param_group_identifier_keys

    def kind(group: State) -> tuple[bool, bool]:
        return "betas" in group, group["is_expert_parallel"]

    sources: list[list[_Source]] = [[] for _ in wanted]
    for own, groups in zip(sources, wanted, strict=True):
        for group in groups:
            alike = [i for i, source in enumerate(left) if kind(source.group) == kind(group)]
            if not alike:
                return None
            # If even the nearest differs in these keys, Megatron says so when it loads the group.
            scores = [sum(left[i].group.get(key) == group.get(key) for key in keys) for i in alike]
            own.append(left.pop(alike[scores.index(max(scores))]))
    return sources


def _entry(sources: Sequence[_Source], states: list[list[Any]], masters: list[list[Any]]) -> State:
    """A link's state dict, from each group's states (None for no state) and master weights."""
    numbers = itertools.count()
    groups = [
        {**without_former_keys(source.group), "params": [next(numbers) for _ in own]}
        for source, own in zip(sources, states, strict=True)
    ]
    state: State = {n: own for n, own in enumerate(itertools.chain(*states)) if own is not None}
    # A distributed checkpoint has one step count for all the parameters.
    if "common_step" in (shared := _inner(sources[0].entry).get("state", {})):
        state["common_step"] = shared["common_step"]
    inner = {"state": state, "param_groups": groups}
    return {"optimizer": inner, _MASTERS: masters} if "optimizer" in sources[0].entry else inner


def _chained(entries: list[State]) -> State:
    return entries[0] if len(entries) == 1 else dict(enumerate(entries))


def _shares(link: Any, sources: Sequence[_Source], peers: Peers) -> State:
    """This rank's part of whole groups."""
    halves = getattr(link, "float16_groups", ())
    copies = getattr(link, "fp32_from_float16_groups", ())
    weight_of = dict(zip(itertools.chain(*copies), itertools.chain(*halves), strict=True))
    states, masters = [], []
    for group, source in zip(link.param_groups, sources, strict=True):
        own = [weight_of.get(tensor, tensor) for tensor in group["params"]]
        whole = peers.get(own[0], own) if own else []
        keys = source.group["params"]
        if own and len(keys) != len(whole):
            raise ValueError(
                f"MeshMuon 1.0 saved a group of {len(keys)} parameters where this model has "
                f"{len(whole)}; load the state into the model that it was saved from"
            )
        key_of = dict(zip(whole, keys, strict=False))
        states.append([_inner(source.entry)["state"].get(key_of[weight]) for weight in own])
        stored = source.entry[_MASTERS][source.index] if _MASTERS in source.entry else ()
        master_of = dict(zip((w for w in whole if w.element_size() < 4), stored, strict=False))
        masters.append([master_of[weight] for weight in own if weight in master_of])
    return _entry(sources, states, masters)


def _tensors(entry: State, sources: Sequence[_Source]) -> State:
    """A link's sharded tensors, by the names that they have in 1.0's chain."""
    state, tensors = _unwrapped(_inner(entry)["state"]), {}
    for index, source in enumerate(sources):
        states = [state.get(key, {}) for key in _keys(entry, index)]
        masters = _unwrapped(entry[_MASTERS][index]) if _MASTERS in entry else ()
        tensors[index] = {
            "states": {
                place: {name: _moved(tensor, source.link) for name, tensor in own.items()}
                for place, own in enumerate(states)
            },
            "masters": {place: _moved(master, source.link) for place, master in enumerate(masters)},
        }
    return tensors


def _loaded(tensors: State, entry: State, sources: Sequence[_Source]) -> State:
    """From what `_tensors` asked for, of which Megatron drops every empty dictionary."""
    states, masters = [], []
    for index in range(len(sources)):
        own, copies = (_at(tensors, (index, name)) for name in ("states", "masters"))
        states.append([own.get(place) for place in range(len(_keys(entry, index)))])
        masters.append([copies[place] for place in sorted(copies)])
    return _entry(sources, states, masters)


def _keys(entry: State, index: int) -> Any:
    return _unwrapped(_inner(entry)["param_groups"][index]["params"])


def _unwrapped(value: Any) -> Any:
    return value.unwrap() if hasattr(value, "unwrap") else value


def _moved(tensor: Any, link: int) -> Any:
    tensor = copy.copy(tensor)
    tensor.key = re.sub(r"\bchained_\d+\.", f"chained_{link}.", tensor.key, count=1)
    return tensor


def _templates(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], State]]:
    if isinstance(tree, _Template):
        yield path, tree
    elif isinstance(tree, dict | list):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _templates(child, (*path, key))


def _at(tree: Any, path: tuple[Any, ...]) -> Any:
    """An empty dictionary if nothing is there."""
    try:
        return functools.reduce(lambda node, key: node[key], path, tree)
    except LookupError:
        return {}


def _replaced(tree: Any, path: tuple[Any, ...], value: Any) -> Any:
    if not path:
        return value
    tree = copy.copy(tree)
    tree[path[0]] = _replaced(tree[path[0]], path[1:], value)
    return tree
