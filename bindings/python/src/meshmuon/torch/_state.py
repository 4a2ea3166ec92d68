"""Keeps each parameter's state in that parameter's layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import _tensors
from ._batch import MASTER_KEY, STATE_KEYS, States


def own_state(
    name: str,
    tensor: torch.Tensor,
    saved: Mapping[str, Any],
    current: Mapping[str, Any],
    state_dtype: torch.dtype | None,
) -> dict[str, Any]:
    """A parameter's own copy of saved state. What was loaded into `current` in place is kept."""
    state = dict(saved)
    for key in STATE_KEYS:
        value = saved.get(key)
        if value is None:
            continue
        dtype = value.dtype if value.dtype in _tensors.DTYPES else torch.float32
        dtype = torch.float32 if key == MASTER_KEY else state_dtype or dtype
        if value.dtype != dtype or value is not current.get(key):
            with _tensors.naming(name), torch.no_grad():
                state[key] = _tensors.copy_like(tensor, value, dtype)
    if "step" in state:
        state["step"] = torch.tensor(float(state["step"]), dtype=torch.float32, device="cpu")
    return state


def follow_swapped_params(
    states: States,
    old_params: Sequence[torch.Tensor],
    params: Sequence[torch.Tensor],
    state_dtype: torch.dtype | None,
) -> None:
    """Moves state to the parameter that took its owner's place, or to a new device."""
    before, now = set(old_params), set(params)
    for index, old in enumerate(old_params):
        state = None if old in now else states.pop(old, None)
        new = params[index] if len(params) >= len(old_params) else old
        if state and new not in before and new not in states and new.shape == old.shape:
            states[new] = own_state(f"parameter {index}", new, state, {}, state_dtype)
    for param in params:
        state = states.get(param, {})
        for key in STATE_KEYS:
            if key in state and state[key].device != param.device:
                state[key] = _tensors.copy_like(param, state[key], state[key].dtype)
