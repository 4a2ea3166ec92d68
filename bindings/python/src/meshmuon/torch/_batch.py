"""Finds a step's tensors. This is most of a step's time in Python, so it works on whole lists."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from .._groups import Group
from .._params import Param
from . import _tensors

States = MutableMapping[torch.Tensor, dict[str, Any]]

MASTER_KEY = "master_weight"
_MUON_KEYS = {"momenta": "momentum_buffer"}
_ADAMW_KEYS = {"momenta": "exp_avg", "variances": "exp_avg_sq"}
STATE_KEYS = (*_MUON_KEYS.values(), *_ADAMW_KEYS.values(), MASTER_KEY)
_HAS_EXCHANGE_API = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
_NO_STATE: dict[str, Any] = {}


@dataclass(frozen=True)
class Slot:
    """A parameter, its description, and the keys of its state by the argument that takes each.

    It is `counted` if its update depends on the number of steps.
    """

    tensor: torch.Tensor
    param: Param
    keys: Mapping[str, str]
    counted: bool

    @classmethod
    def make(cls, tensor: torch.Tensor, param: Param, rule: Group) -> Slot:
        adamw = rule.algorithm == "adamw"
        keys = dict(_ADAMW_KEYS if adamw else _MUON_KEYS)
        if param.master_weights:
            keys["masters"] = MASTER_KEY
        return cls(tensor, param, keys, adamw or rule.momentum_form == "bias_corrected")


@dataclass
class Batch:
    """What a step borrows, as arguments of `Optimizer.step`, and the tensors that it will write."""

    arrays: dict[str, list[Any]]
    written: list[torch.Tensor]


class Gatherer:
    """Reads every pointer afresh at each step, so that nothing it keeps can go stale."""

    def __init__(self, slots: Sequence[Slot], state_dtype: torch.dtype | None) -> None:
        self._slots = slots
        self._state_dtype = state_dtype
        self._params: list[Any] = [slot.tensor for slot in slots]
        self._grad_specs = {
            i: p._spec for i, p in enumerate(self._params) if _tensors.is_dtensor(p)
        }
        roles = sorted({role for slot in slots for role in slot.keys})
        self._keys = {role: [slot.keys.get(role, "") for slot in slots] for role in roles}

    def gather(self, states: States, logits: Mapping[torch.Tensor, torch.Tensor]) -> Batch:
        """Makes any state that is missing. Frozen parameters get none, and are left out."""
        grads = [param.grad for param in self._params]
        weights = [
            param if grad is not None or param.requires_grad else None
            for param, grad in zip(self._params, grads, strict=True)
        ]
        columns = {"weights": weights, **self._states(states, weights)}
        columns["grads"] = self._conformed(grads)
        if logits:
            given = map(logits.get, self._params)
            columns["logits"] = [None if x is None else x.float().contiguous() for x in given]
        dense = torch.strided
        try:
            local = {role: _tensors.all_local(column) for role, column in columns.items()}
            local["grads"] = [
                grad
                if grad is None or (grad.layout is dense and not grad.is_neg())
                else _plain(grad)
                for grad in local["grads"]
            ]
            arrays = {role: _readable(column) for role, column in local.items()}
        except Exception:
            self._blame(columns)
            raise

        # A DTensor and its local tensor each have a version counter.
        both = (weights,) if local["weights"] is weights else (weights, local["weights"])
        pairs = (zip(column, grads, strict=True) for column in both)
        return Batch(arrays, [weight for pair in pairs for weight, g in pair if g is not None])

    def _states(self, states: States, weights: Sequence[Any]) -> dict[str, list[Any]]:
        found = [_NO_STATE if weight is None else states[weight] for weight in weights]
        columns = {}
        for role, keys in self._keys.items():
            column = columns[role] = list(map(dict.get, found, keys))
            for index in [i for i, tensor in enumerate(column) if tensor is None and keys[i]]:
                if weights[index] is not None:
                    column[index] = found[index][keys[index]] = self._zeros(index, keys[index])
        return columns

    def _zeros(self, index: int, key: str) -> torch.Tensor:
        param = self._params[index]
        with _tensors.naming(self._slots[index].param.name):
            if param.dtype not in _tensors.DTYPES:
                raise TypeError(f"it is {param.dtype}; use float32, bfloat16 or float16")
            dtype = torch.float32 if key == MASTER_KEY else self._state_dtype or param.dtype
            return _tensors.zeros_like(param, dtype)

    def _conformed(self, grads: list[Any]) -> list[Any]:
        """Gives each DTensor's gradient its layout. Most have the spec that they had last time."""
        for index, known in self._grad_specs.items():
            grad = grads[index]
            if grad is None or (spec := getattr(grad, "_spec", None)) is known:
                continue
            if spec and (spec.mesh, spec.placements) == (known.mesh, known.placements):
                self._grad_specs[index] = spec
                continue
            with _tensors.naming(self._slots[index].param.name):
                grads[index] = _tensors.grad_like(self._params[index], grad)
        return grads

    def _blame(self, columns: Mapping[str, Sequence[Any]]) -> None:
        """Goes over the tensors one by one, to name the parameter that has a bad one."""
        for column in columns.values():
            for slot, tensor in zip(self._slots, column, strict=True):
                with _tensors.naming(slot.param.name):
                    if tensor is not None:
                        _readable([_plain(_tensors.local(tensor))])


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout is not torch.strided:
        raise RuntimeError("Muon does not support sparse gradients")
    return tensor.resolve_neg()


def _readable(column: list[Any]) -> list[Any]:
    """Without the exchange API, capsules are much quicker than each tensor's `__dlpack__`."""
    if _HAS_EXCHANGE_API:
        return column
    return [None if tensor is None else to_dlpack(tensor) for tensor in column]
