"""Lets `torch.distributed.checkpoint.load` fill a state dict that was saved under other routing.

It reads only the keys that the state dict already has, and those depend on the routing. It calls
nothing of the optimizer's between opening the checkpoint and listing the keys, but it does go
through the state dict. So the first group notices that, finds the checkpoint among its callers'
arguments, and changes the optimizer and the state dict to the saved routing. Wherever it finds no
such caller, it is an ordinary dict.
"""

from __future__ import annotations

import copy
import os
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils import _pytree

from ._dcp_reader import Checkpoint, Path
from ._flat_state import KEYS, MEMBERS_KEY
from ._groups import ParamGroup, all_params
from ._loading import is_keyed_by_name
from ._reroutable import Reroutable


class _FirstGroup(dict[str, Any]):
    optimizer: weakref.ref[Reroutable] | None = None

    def items(self) -> Any:
        optimizer = None if self.optimizer is None else self.optimizer()
        if optimizer is not None and (load := _load_above(sys._getframe(1))) is not None:
            self.optimizer = None
            root, checkpoint = load
            for home, template in _holders(root, self, ()):
                _refit(optimizer, template, self, checkpoint, home)
        return super().items()

    def __deepcopy__(self, memo: dict[int, Any]) -> _FirstGroup:
        """FSDP1 copies the groups."""
        twin = _FirstGroup(copy.deepcopy(dict(self), memo))
        twin.optimizer = self.optimizer
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """`torch.load` accepts no other class of dict by name."""
        return OrderedDict, (), None, None, iter(super().items())


_DICT = _pytree.SUPPORTED_NODES[dict]
_pytree.register_pytree_node(
    _FirstGroup,
    _DICT.flatten_fn,
    _DICT.unflatten_fn,
    flatten_with_keys_fn=_DICT.flatten_with_keys_fn,
)


def watch(groups: list[ParamGroup], optimizer: Reroutable) -> None:
    """For the groups of a new state dict."""
    groups[0] = first = _FirstGroup(groups[0])
    first.optimizer = weakref.ref(optimizer)


def load_routing(optimizer: Reroutable, source: Any) -> None:
    from torch.distributed.checkpoint import FileSystemReader

    reader = FileSystemReader(source) if isinstance(source, (str, os.PathLike)) else source
    checkpoint = Checkpoint(reader, reader.read_metadata())
    for home in checkpoint.homes():
        saved, differs = optimizer._own_groups(checkpoint.groups(home))
        if differs:
            optimizer.load_state_dict({"state": {}, "param_groups": saved})
        if saved:
            return
    raise ValueError(
        "the checkpoint has no groups with this optimizer's parameters and update rules. Both "
        "optimizers must come from for_model, for the same model"
    )


def _load_above(frame: FrameType | None) -> tuple[Any, Checkpoint] | None:
    """The arguments of `LoadPlanner.set_up_planner`, and the reader of the `load` that called it.

    Only a reader of files is known to allow one more read, by one rank.
    """
    if (dcp := sys.modules.get("torch.distributed.checkpoint")) is None:
        return None
    callers = []
    while frame is not None:
        callers.append(frame)
        frame = frame.f_back
    setups = [caller.f_locals for caller in callers if caller.f_code.co_name == "set_up_planner"]
    if not setups or not isinstance(metadata := setups[0].get("metadata"), dcp.Metadata):
        return None
    if not isinstance(setups[0].get("self"), dcp.LoadPlanner):
        return None
    loads = (caller for caller in callers if "storage_reader" in _variables(caller))
    reader = next((caller.f_locals.get("storage_reader") for caller in loads), None)
    if not isinstance(reader, dcp.FileSystemReader):
        return None
    return setups[0].get("state_dict"), Checkpoint(reader, metadata)


def _variables(frame: FrameType) -> tuple[str, ...]:
    return (*frame.f_code.co_varnames, *frame.f_code.co_freevars)


def _holders(value: Any, first: _FirstGroup, path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The optimizer's state dict that has this group, and where it lies in `value`."""
    if isinstance(value, list):
        for index, each in enumerate(value):
            yield from _holders(each, first, (*path, index))
    elif isinstance(value, dict):
        groups = value.get("param_groups")
        if not isinstance(groups, list):
            for key in list(value):
                yield from _holders(value[key], first, (*path, str(key)))
        elif "state" in value and any(group is first for group in groups):
            yield path, value


def _refit(
    optimizer: Reroutable,
    template: dict[str, Any],
    first: _FirstGroup,
    checkpoint: Checkpoint,
    home: Path,
) -> None:
    """In place, since the planner is partway through it. It may hold other optimizers' groups."""
    if not checkpoint.has_list_of_groups(home):
        return
    saved, differs = optimizer._own_groups(checkpoint.groups(home))
    lacks_members = MEMBERS_KEY in first and not any(MEMBERS_KEY in group for group in saved)
    if not saved or not (differs or lacks_members):
        return
    if all(map(is_keyed_by_name, saved)) != all(map(is_keyed_by_name, template["param_groups"])):
        return

    groups, states = template["param_groups"], template["state"]
    start = next(index for index, group in enumerate(groups) if group is first)
    own = slice(start, start + len(optimizer.param_groups))
    blanks = checkpoint.blank_states(home)
    stored = {key: blanks[str(key)] for key in all_params(saved) if str(key) in blanks}
    if optimizer._flat:
        # FSDP1 has laid out a tensor for each moment already, whatever the rule.
        optimizer.load_state_dict({"state": {}, "param_groups": saved})
        for key in stored.keys() & states.keys():
            old = states[key]
            states[key] = {
                name: old[name] if name in old else copy.deepcopy(old[KEYS["momentum"]])
                for name in stored[key]
            }
    else:
        optimizer.load_state_dict({"state": stored, "param_groups": saved})
        for key in all_params(groups[own]):
            states.pop(key, None)
        for key, param in zip(all_params(saved), all_params(optimizer.param_groups), strict=True):
            if key in stored:
                states[key] = dict(optimizer.state[param])
    first.clear()
    first.update(saved[0])
    groups[own] = [first, *saved[1:]]
