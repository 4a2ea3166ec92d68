"""What following a checkpoint's routing needs of an optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any, Protocol

from ._flat import FlatParams
from ._groups import ParamGroup


class Reroutable(Protocol):
    """A `ShardedOptimizer`, which describes these members."""

    _flat: FlatParams
    _set_call: FrameType | None

    @property
    def state(self) -> Any: ...

    @property
    def param_groups(self) -> list[ParamGroup]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    def _own_groups(self, saved: Sequence[ParamGroup]) -> tuple[list[ParamGroup], bool]: ...
