"""Matches the caller's arrays to an optimizer's parameters."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ._arrays import Arrays, new_table
from ._marshal import capi

_ROLES = {
    "weights": capi.MUON_ROLE_WEIGHT,
    "grads": capi.MUON_ROLE_GRAD,
    "momenta": capi.MUON_ROLE_MOMENTUM,
    "variances": capi.MUON_ROLE_VARIANCE,
    "masters": capi.MUON_ROLE_MASTER,
    "updates": capi.MUON_ROLE_UPDATE,
    "logits": capi.MUON_ROLE_LOGITS,
    "full_weights": capi.MUON_ROLE_FULL_WEIGHT,
    "full_grads": capi.MUON_ROLE_FULL_GRAD,
}
_WRITTEN_BY_STEPS = frozenset({"weights", "momenta", "variances", "masters", "updates"})


class Borrower:
    """Makes the `TensorTable`s that keep arrays alive while the library uses them."""

    def __init__(self, device: str, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._device = device
        self._indices = {name: index for index, name in enumerate(names)}

    def index(self, param: str | int) -> int:
        if isinstance(param, str):
            if param not in self._indices:
                raise KeyError(f"the optimizer has no parameter named {param!r}")
            return self._indices[param]
        if not 0 <= operator.index(param) < len(self.names):
            raise IndexError(f"there is no parameter {param}: the optimizer has {len(self.names)}")
        return operator.index(param)

    def borrow(
        self, stream: int, arrays: Mapping[str, Arrays | None], written: Collection[str]
    ) -> Any:
        """`arrays` and `written` go by the names of the arguments that take the arrays."""
        table = new_table(self._device, self.names, stream)
        for what, given in arrays.items():
            if given is not None:
                table.add_all(_ROLES[what], self._listed(what, given), what in written)
        return table

    def borrow_for_step(self, stream: int, **arrays: Arrays | None) -> Any:
        weights, updates = arrays["weights"], arrays["updates"]
        if weights is None or updates is None:
            return self.borrow(stream, arrays, _WRITTEN_BY_STEPS)
        # A weight that has an update array is only read.
        table = self.borrow(stream, {**arrays, "weights": None}, _WRITTEN_BY_STEPS)
        pairs = zip(self._listed("weights", weights), self._listed("updates", updates), strict=True)
        for index, (weight, update) in enumerate(pairs):
            table.add(index, capi.MUON_ROLE_WEIGHT, weight, update is None)
        return table

    def _listed(self, what: str, arrays: Arrays) -> Sequence[Any]:
        if isinstance(arrays, Mapping):
            listed = [None] * len(self.names)
            for param, array in arrays.items():
                listed[self.index(param)] = array
            return listed
        if not isinstance(arrays, (list, tuple)):
            raise TypeError(f"{what} must be a list or a dict of arrays, not a {type(arrays)}")
        if len(arrays) != len(self.names):
            raise ValueError(
                f"{what} has {len(arrays)} entries, but the optimizer has {len(self.names)} "
                "parameters; give None for one that has none"
            )
        return arrays
