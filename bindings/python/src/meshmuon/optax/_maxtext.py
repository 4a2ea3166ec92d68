"""Muon from a MaxText-style config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import optax

from ._layout import shard_dimension_numbers
from ._transform import muon

# The config's keys, and the arguments that they become. One that is absent keeps optax's default.
_ARGUMENTS = {
    "muon_beta": "beta",
    "muon_weight_decay": "weight_decay",
    "muon_consistent_rms": "consistent_rms",
    "adam_b1": "adam_b1",
    "adam_b2": "adam_b2",
    "adam_eps": "eps",
    "adam_eps_root": "adam_eps_root",
    "adam_weight_decay": "adam_weight_decay",
    "mu_dtype": "mu_dtype",
}


def from_config(
    config: Any,
    learning_rate: Any,
    mesh: Any,
    params: Any,
    *,
    dimension_numbers: Any = None,
    shardings: Any = None,
    **options: Any,
) -> optax.GradientTransformation:
    """The Muon that `config.muon_type` names: "maxtext_muon" (the default) or "optax_muon".

    Args:
        config: An object or a mapping with any of `muon_type`, `muon_use_all_to_all`, `muon_beta`,
            `muon_weight_decay`, `muon_consistent_rms`, the `adam_*` keys and `mu_dtype`.
        learning_rate: A rate or a schedule.
        mesh, params, dimension_numbers, shardings: As in `shard_dimension_numbers`. `params` may be
            abstract.
        options: Further arguments of `muon`, such as `weight_decay_mask`.
    """

    def setting(key: str) -> Any:
        value = config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)
        return None if isinstance(value, str) and not value else value

    given = {name: setting(key) for key, name in _ARGUMENTS.items() if setting(key) is not None}
    arguments = {**given, **options}
    kind, all_to_all = setting("muon_type") or "maxtext_muon", setting("muon_use_all_to_all")
    if kind == "optax_muon":
        if all_to_all:
            raise ValueError("muon_use_all_to_all needs muon_type 'maxtext_muon', not 'optax_muon'")
        return optax.contrib.muon(
            learning_rate, muon_weight_dimension_numbers=dimension_numbers, **arguments
        )
    if kind != "maxtext_muon":
        raise ValueError(f"muon_type is {kind!r}; use 'maxtext_muon' or 'optax_muon'")
    if all_to_all is not None:
        arguments["use_all_to_all"] = bool(all_to_all)
    sharded = shard_dimension_numbers(dimension_numbers, params, mesh, shardings=shardings)
    return muon(learning_rate, muon_weight_dimension_numbers=sharded, **arguments)
