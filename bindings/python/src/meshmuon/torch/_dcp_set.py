"""Lets `set_state_dict` hand over a state dict that was saved under other routing.

Before it calls `load_state_dict`, it rearranges the saved groups to match the optimizer's, which
mixes them up or fails if they differ. So when it first reads the optimizer, that finds the state
dict among its callers' arguments, and takes on the saved routing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ._dcp_reader import blank
from ._groups import ParamGroup, all_params
from ._loading import is_keyed_by_name
from ._reroutable import Reroutable

_MODULE = "torch.distributed.checkpoint.state_dict"
_FUNCTIONS = ("set_state_dict", "set_optimizer_state_dict")


class _Shape(NamedTuple):
    size: Sequence[int]
    dtype: torch.dtype


def is_near(frame: FrameType) -> bool:
    """Whether that module reads the optimizer, itself or through a wrapper such as accelerate's."""
    outer = frame.f_back or frame
    return _MODULE in (frame.f_globals.get("__name__"), outer.f_globals.get("__name__"))


def take_routing(optimizer: Reroutable, frame: FrameType | None) -> None:
    """Once in each call. Under `broadcast_from_rank0` it is collective, as that call is."""
    while frame is not None and not (
        frame.f_code.co_name in _FUNCTIONS and frame.f_globals.get("__name__") == _MODULE
    ):
        frame = frame.f_back
    if frame is None or frame is optimizer._set_call:
        return
    optimizer._set_call, arguments = frame, frame.f_locals
    outline = [_outline(arguments.get("optim_state_dict") or {})]
    if getattr(arguments.get("options"), "broadcast_from_rank0", False):
        if optimizer._flat:
            return  # FSDP1 runs collectives before the other ranks come here.
        dist.broadcast_object_list(outline, src=0)
    groups, shapes = outline[0]
    saved, differs = optimizer._own_groups(groups)
    if not differs:
        return
    # It makes state for an optimizer that has none, and lays the saved tensors out like that.
    keys: list[Any] = all_params(saved) if optimizer.state and not optimizer._flat else []
    states = {
        key: {name: blank(*v) if isinstance(v, _Shape) else v for name, v in shapes[key].items()}
        for key in keys
        if key in shapes
    }
    optimizer.load_state_dict({"state": states, "param_groups": saved})
    optimizer._set_call = frame


def _outline(saved: Mapping[str, Any]) -> tuple[list[ParamGroup], dict[str, dict[str, Any]]]:
    """Its groups, and its state with shapes for tensors. Numbered state is handed over as it is."""
    groups = [dict(group) for group in saved.get("param_groups", ())]
    if not all(map(is_keyed_by_name, groups)):
        return [], {}
    shapes = {
        key: {k: _Shape(v.shape, v.dtype) if torch.is_tensor(v) else v for k, v in state.items()}
        for key, state in saved.get("state", {}).items()
        if isinstance(state, Mapping)
    }
    return groups, shapes
