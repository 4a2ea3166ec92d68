"""Keeps each parameter's state with that parameter, and in its layout."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._algorithms import MASTER, STATES
from .._groups import Group
from .._mesh import Mesh
from .._optimizer import Optimizer
from .._params import MatrixView, Param
from . import _tensors
from ._counts import new_step
from ._dialect import Dialect
from ._groups import ParamGroup, given_names
from ._homes import Home, NeuronHome, pins
from ._moments import mend_variance, required_dtype
from ._settings import Settings
from ._sharding import Sharding
from ._slots import State, States

# Every parameter in order, with its name if it has one.
Roster = list[tuple[str | None, torch.Tensor]]


def roster_of(groups: Sequence[ParamGroup]) -> Roster:
    return [
        pair
        for group in groups
        for pair in itertools.zip_longest(given_names(group), group["params"])
    ]


class Keeper:
    """Places state where there may be no plan: as it is loaded, or as its parameter moves."""

    def __init__(self, dialect: Dialect, settings: Settings) -> None:
        self.dialect = dialect
        self._settings = settings
        self._roles = dialect.roles()

    def loaded(
        self,
        name: str,
        tensor: torch.Tensor,
        group: ParamGroup,
        saved: Mapping[str, Any],
        current: Mapping[str, Any],
    ) -> State:
        """A parameter's own copy of saved state. What was loaded into `current` in place stays."""
        state = dict(saved)
        for key, role in self._roles.items():
            value = saved.get(key)
            if value is None:
                continue
            dtype = value.dtype if value.dtype in _tensors.DTYPES else torch.float32
            dtype = required_dtype(STATES[role], self._settings.state_dtype) or dtype
            if value.dtype != dtype or value is not current.get(key):
                with _tensors.naming(name):
                    state[key] = self._home_of(key, tensor, group).copy(value, dtype)
        if self.dialect.step_key in state:
            state[self.dialect.step_key] = new_step(state[self.dialect.step_key])
        # A float16 parameter's state may have been widened on its way here.
        squares = (saved.get(key) for key, role in self._roles.items() if STATES[role].power == 2)
        if torch.float16 in (tensor.dtype, *(getattr(value, "dtype", None) for value in squares)):
            mend_variance(state, self.dialect.rule(group), self.dialect, torch.float32)
        return state

    def follow_params(self, states: States, before: Roster, groups: Sequence[ParamGroup]) -> Roster:
        """Follows parameters that were reordered, replaced or moved since `before`."""
        _reorder_names(before, groups)
        roster = roster_of(groups)
        group_of = {param: group for group in groups for param in group["params"]}
        old_params = {param for _, param in before}
        by_name = {name: param for name, param in roster if name is not None}
        for index, (name, old) in enumerate(before):
            if old in group_of:
                continue
            new = by_name.get(name or "", roster[index][1] if len(roster) >= len(before) else old)
            state = states.get(old)
            if state and new not in old_params and new not in states and new.shape == old.shape:
                states[new] = self.loaded(
                    name or f"parameter {index}", new, group_of[new], state, {}
                )
            states.pop(old, None)
        for param, group in group_of.items():
            state = states.get(param, {})
            for key in self._roles:
                if state.get(key) is not None and not self._home(param).has_memory_of(state[key]):
                    state[key] = self._home_of(key, param, group).copy(state[key], state[key].dtype)
        return roster

    def drop_needless_masters(self, states: States) -> None:
        """A parameter that was cast to float32 is its own master."""
        for param, state in states.items():
            if getattr(param, "dtype", None) == torch.float32:
                state.pop(self.dialect.matrix_keys[MASTER.role], None)

    def _home(self, tensor: torch.Tensor) -> Home:
        return Home(tensor, pins(tensor.device, self._settings.offload_state))

    def _home_of(self, key: str, tensor: torch.Tensor, group: ParamGroup) -> Home:
        home, role = self._home(tensor), self._roles[key]
        if STATES[role].layout == "like_weight":
            return home
        view, shape = self.dialect.view_of(key, tensor, group), None
        # Under a framework's own sharding, the tensor's shape need not be the parameter's.
        if type(self._settings.sharding).place is Sharding.place:
            shape = state_shapes(tuple(tensor.shape), view, self.dialect.rule(group)).get(role)
        return NeuronHome(tensor, home.pinned, view, shape)


@functools.lru_cache(maxsize=1024)
def state_shapes(
    shape: tuple[int, ...], view: MatrixView | None, rule: Group
) -> dict[str, tuple[int, ...]]:
    with Optimizer([Param("it", shape, view=view)], rule, mesh=Mesh.plan_only({})) as optimizer:
        return {info.role: info.shape for info in optimizer.state_info(0)}


def _reorder_names(before: Roster, groups: Sequence[ParamGroup]) -> None:
    """Where a group's parameters were reordered without their names, the names follow."""
    name_of = {param: name for name, param in before}
    for group in groups:
        names, own = given_names(group), [name_of.get(param) for param in group["params"]]
        if names and own != names and set(own) == set(names):
            group["param_names"] = own
