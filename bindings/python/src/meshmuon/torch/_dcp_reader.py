"""Reads optimizers' groups, and the shapes of their state, from a torch.distributed.checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ._groups import ParamGroup
from ._slots import State

# The keys and indices that lead to a value of a nested state dict.
Path = tuple[Any, ...]

_GROUPS = "param_groups"


def blank(size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Zeros that take no memory."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(size)


class Checkpoint:
    """A `StorageReader` and its `Metadata`. Nothing here is collective."""

    def __init__(self, reader: Any, metadata: Any) -> None:
        self._reader, self._metadata = reader, metadata
        paths = metadata.planner_data
        self._paths: dict[str, Path] = paths if isinstance(paths, dict) else {}

    def homes(self) -> list[Path]:
        """Where it has an optimizer's state dict."""
        found = (
            path[:depth]
            for path in self._paths.values()
            for depth, part in enumerate(path)
            if str(part).partition(".")[0] == _GROUPS
        )
        return list(dict.fromkeys(found))

    def has_list_of_groups(self, home: Path) -> bool:
        """A flattened state dict has none."""
        return bool(self._below((*home, _GROUPS)))

    def groups(self, home: Path) -> list[ParamGroup]:
        """Those whose parameters are named. A flattened state dict has a copy for each member."""
        places: dict[str, tuple[Any, Sequence[Any]]] = {}
        for key, (first, *rest) in self._below(home).items():
            if first == _GROUPS and len(rest) > 1:
                places[key] = (rest[0], rest[1:])
            elif str(first).startswith(f"{_GROUPS}."):
                member, _, field = first.rpartition(".")
                places[key] = (member, [field, *rest])
        named = {owner for owner, inner in places.values() if inner == ["param_names"]}
        groups: dict[Any, ParamGroup] = {}
        for key, value in self._read([key for key in places if places[key][0] in named]).items():
            owner, (*outer, last) = places[key]
            table = groups.setdefault(owner, {})
            for part in outer:
                table = table.setdefault(part, {})
            table[last] = value
        distinct = {
            (*group["param_names"], *group.get("params", ())): group for group in groups.values()
        }
        return [{"params": list(group["param_names"]), **group} for group in distinct.values()]

    def blank_states(self, home: Path) -> dict[str, State]:
        """Each parameter's state, as `blank` tensors. Its key is always a string."""
        states: dict[str, State] = {}
        for key, path in self._below((*home, "state")).items():
            if len(path) == 2:
                states.setdefault(path[0], {})[path[1]] = self._blank(key)
        return states

    def _below(self, home: Path) -> dict[str, Path]:
        depth = len(home)
        return {k: p[depth:] for k, p in self._paths.items() if p[depth:] and p[:depth] == home}

    def _blank(self, key: str) -> Any:
        entry = self._metadata.state_dict_metadata[key]
        return blank(entry.size, entry.properties.dtype) if hasattr(entry, "size") else 0

    def _read(self, keys: Sequence[str]) -> dict[str, Any]:
        from torch.distributed.checkpoint import DefaultLoadPlanner

        blanks = {key: self._blank(key) for key in keys}
        values = {k: v.clone() if torch.is_tensor(v) else v for k, v in blanks.items()}
        if values:
            planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
            planner.set_up_planner(values, self._metadata)
            self._reader.set_up_storage_reader(self._metadata, False)
            plan = self._reader.prepare_local_plan(planner.create_local_plan())
            self._reader.read_data(plan, planner).wait()
        return values
