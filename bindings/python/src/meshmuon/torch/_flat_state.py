"""The form of a state dict of flat buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._algorithms import MASTER, algorithm_info
from ._dialect import Dialect
from ._groups import ParamGroup
from ._loading import is_keyed_by_name, unwrapped

# The key of each role under any rule: FSDP1 and DeepSpeed reshard only what looks like Adam's.
KEYS = {"momentum": "exp_avg", "variance": "exp_avg_sq", MASTER.role: "master_weight"}
STEP = "step"
# In a saved group: the state that all ranks hold alike, by name. No framework reshards a group.
MEMBERS_KEY = "member_states"


def check_groups(groups: Sequence[ParamGroup], saved: Sequence[ParamGroup]) -> None:
    """A buffer's state has no names, so each parameter must be where it was."""
    if len(saved) != len(groups):
        raise ValueError(
            f"the state dict has {len(saved)} groups, but there are {len(groups)} here. Build the "
            "groups as they were saved"
        )
    for index, pair in enumerate(zip(groups, saved, strict=True)):
        ours, theirs = (unwrapped(group.get("param_names", ())) for group in pair)
        if ours and theirs and ours != theirs:
            odd = sorted(set(ours) ^ set(theirs))
            what = f"only one side has {odd[0]!r}" if odd else "their order differs"
            raise ValueError(
                f"group {index} was saved with other parameters: {what}. Build the groups as they "
                "were saved"
            )


def unflattened_state(saved: Mapping[str, Any], dialect: Dialect) -> Mapping[str, Any]:
    """What FSDP1 has gathered by name, for a model that is not flat. Any other is left as it is."""
    groups = saved["param_groups"]
    if not any(MEMBERS_KEY in group for group in groups):
        return saved
    if not all(map(is_keyed_by_name, groups)):
        raise ValueError(
            "the state dict is of flat buffers, and this optimizer has none. Load what "
            "FSDP.optim_state_dict gives, or load through DeepSpeed's engine"
        )
    states, plain = dict(saved["state"]), []
    known = [name for group in groups for name in group["params"]]
    key_of = dict(zip(unwrapped(known), known, strict=True))
    for group in groups:
        algorithm = dialect.algorithm(group)
        roles = {MASTER.role, *(state.role for state in algorithm_info(algorithm).states)}
        keys = {KEYS[r]: key for r, key in dialect.keys(algorithm).items() if r in roles & {*KEYS}}
        for name, shared in group.get(MEMBERS_KEY, {}).items():
            if (state := states.get(key_of.get(name))) is not None:
                own = {keys[key]: value for key, value in state.items() if key in keys}
                states[key_of[name]] = {**own, **shared}
        names = [key_of[name] for name in group.get("param_names", ()) if name in key_of]
        plain.append({**group, "params": names or group["params"]})
        plain[-1].pop(MEMBERS_KEY, None)
    return {**saved, "state": states, "param_groups": plain}
