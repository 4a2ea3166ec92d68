"""Finds a step's tensors, and borrows them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from .._algorithms import STATE_ROLES
from .._borrowing import Borrower
from .._groups import Group
from .._marshal import capi
from .._turn import Counters
from . import _moments, _tensors
from ._counts import StepCounts
from ._dialect import Dialect
from ._slots import Slot, State, States

_HAS_EXCHANGE_API = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
_NO_STATE: State = {}

# A tensor or None for each parameter, under the name of an argument or of a role of state.
Columns = dict[str, list[Any]]


@dataclass
class Batch:
    """The `TensorTable` of what a step borrows, and the tensors that it will write."""

    table: Any
    written: list[torch.Tensor]
    counters: Counters

    @property
    def arrays(self) -> dict[str, Any]:
        """As `Optimizer._describe_step` takes them."""
        return {"_table": self.table}

    def uncount(self) -> None:
        """Takes back a first step."""
        for step in self.counters.owners:
            step.zero_()


@dataclass(frozen=True)
class _Remembered:
    """What else holds for a step whose tensors the `Rereader` finds as it remembers them."""

    suit_bf16: list[bool]
    counters: Counters
    stand_ins: list[tuple[int, str, torch.Tensor]]


class Gatherer:
    """Reads every pointer afresh at each step, so that nothing it keeps can go stale.

    Most steps are like the one before, and a native `Rereader` then does that in one pass.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        dialect: Dialect,
        state_dtype: torch.dtype | None,
        counts: StepCounts,
        borrower: Borrower,
    ) -> None:
        self._slots = slots
        self._dialect = dialect
        self._state_dtype = state_dtype
        self._counts = counts
        self._borrower = borrower
        # The types and strides of the state when it was last completed.
        self._form: list[Any] = []
        self._params: list[Any] = [slot.tensor for slot in slots]
        self._grad_specs = {
            i: p._spec for i, p in enumerate(self._params) if _tensors.is_dtensor(p)
        }
        keys = [{info.role: key for key, (info, _) in slot.states.items()} for slot in slots]
        roles = sorted({role for each in keys for role in each})
        self._keys = {role: [each.get(role, "") for each in keys] for role in roles}
        self._pinned = any(home.pinned for slot in slots for _, home in slot.states.values())
        # A rank with an empty shard has no gradient to tell the library that a parameter is frozen,
        # so it must always give the neurons that it holds. These serve while it has no state.
        self._stand_ins = [
            (index, info.role, _tensors.local(home.zeros(torch.float32)))
            for index, slot in enumerate(slots)
            for info, home in slot.states.values()
            if info.layout == "per_neuron" and not _tensors.local(slot.tensor).numel()
        ]
        self._remembered: _Remembered | None = None
        types = (torch.Tensor, torch.nn.Parameter, getattr(_tensors.dtensors(), "DTensor", None))
        self._rereader = capi.Rereader(*types, _is_usable, counts.address)
        for index, (slot, own) in enumerate(zip(slots, keys, strict=True)):
            count_key = dialect.step_key if slot.counted else None
            self._rereader.add_param(slot.tensor, count_key, index in borrower.offloaded)
            for role, key in own.items():
                self._rereader.add_state(key, STATE_ROLES(role))

    def reread(self, states: States, stream: int) -> Batch | None:
        """A batch for `gather` to finish, if the step is like the last one gathered in full."""
        if (last := self._remembered) is None:
            return None
        table = self._borrower.borrow(stream, {}, ())
        if (written := self._rereader.read(states, table, False)) is None:
            return None
        for index, role, stand_in in last.stand_ins:
            table.add(index, STATE_ROLES(role), stand_in, True, index in self._borrower.offloaded)
        return Batch(table, written, last.counters)

    def gather(
        self,
        states: States,
        rules: Sequence[Group],
        logits: Mapping[torch.Tensor, torch.Tensor],
        stream: int,
        reread: Batch | None,
    ) -> Batch:
        """Makes any state that is missing. Frozen parameters get none, and are left out."""
        batch, last = reread, self._remembered
        if batch is None or last is None or last.suit_bf16 != list(map(_moments.suits_bf16, rules)):
            batch = self._gather_in_full(states, rules, stream)
        if logits:
            given = map(logits.get, self._params)
            column = [None if x is None else x.detach().float().contiguous() for x in given]
            self._borrower.add(batch.table, self._readable({"logits": column}), ())
        return batch

    def _gather_in_full(self, states: States, rules: Sequence[Group], stream: int) -> Batch:
        self._remembered = None
        grads = [param.grad for param in self._params]
        weights = [
            param if grad is not None or param.requires_grad else None
            for param, grad in zip(self._params, grads, strict=True)
        ]
        found, columns, form = self._find(states, weights, rules)
        if form != self._form:
            self._complete(states, weights, rules)
            found, columns, self._form = self._find(states, weights, rules)
        stand_ins = [each for each in self._stand_ins if weights[each[0]] is None]
        for index, role, stand_in in stand_ins:
            columns[role][index] = stand_in
        arrays = self._readable({**columns, "weights": weights, "grads": self._conformed(grads)})
        table = self._borrower.borrow_for_step(stream, updates=None, **arrays)

        # A DTensor and its local tensor each have a version counter.
        written = [p for p, grad in zip(self._params, grads, strict=True) if grad is not None]
        if (local := _tensors.all_local(written)) is not written:
            written += local
        counters = self._counts.adopt(found)
        spare = self._borrower.borrow(stream, {}, ())
        if _HAS_EXCHANGE_API and self._rereader.read(states, spare, True) is not None:
            # A table keeps the counts' tensors alive.
            unowned = Counters(counters.counts, counters.shown, ())
            suit_bf16 = list(map(_moments.suits_bf16, rules))
            self._remembered = _Remembered(suit_bf16, unowned, stand_ins)
        return Batch(table, written, counters)

    def _find(
        self, states: States, weights: Sequence[Any], rules: Sequence[Group]
    ) -> tuple[list[State], Columns, list[Any]]:
        """Each weight's state, its local tensors by role, and all that `_complete` depends on."""
        found = [_NO_STATE if w is None else states.get(w, _NO_STATE) for w in weights]
        form: list[Any] = [list(map(_moments.suits_bf16, rules))]
        form.append([None if weight is None else weight.dtype for weight in weights])
        columns = {}
        for role, keys in self._keys.items():
            column = columns[role] = _tensors.all_local(list(map(dict.get, found, keys)))
            form.append([None if x is None else (x.dtype, x.stride()) for x in column])
            if self._pinned:  # Only its address shows that a tensor may no longer be.
                form.append([None if x is None else x.data_ptr() for x in column])
        return found, columns, form

    def _complete(self, states: States, weights: Sequence[Any], rules: Sequence[Group]) -> None:
        made: dict[torch.Tensor, State] = {}
        for index, (slot, weight) in enumerate(zip(self._slots, weights, strict=True)):
            if weight is not None:
                state = states[weight] if weight in states else made.setdefault(weight, {})
                rule = rules[slot.param.group]
                with _tensors.naming(slot.param.name):
                    _tensors.make_writable(weight)
                    _moments.complete(slot, state, rule, self._dialect, self._state_dtype)
                if slot.counted and self._dialect.step_key not in state:
                    self._counts.start(index, state)
        states.update(made)  # At once, so that an interrupt leaves all of it or none.

    def _conformed(self, grads: list[Any]) -> list[Any]:
        """Gives each DTensor's gradient its layout. Most have the spec that they had last time."""
        for index, known in self._grad_specs.items():
            grad = grads[index]
            if grad is None or (spec := getattr(grad, "_spec", None)) is known:
                continue
            if spec and _alike(spec, known):
                self._grad_specs[index] = spec
                continue
            with _tensors.naming(self._slots[index].param.name):
                grads[index] = _tensors.grad_like(self._params[index], grad)
        return grads

    def _readable(self, columns: Columns) -> Columns:
        try:
            return {
                name: _readable(_tensors.all_local(column), name == "grads")
                for name, column in columns.items()
            }
        except Exception:
            self._blame(columns)
            raise

    def _blame(self, columns: Columns) -> None:
        """Goes over the tensors one by one, to name the parameter that has a bad one."""
        for column in columns.values():
            for slot, tensor in zip(self._slots, column, strict=True):
                with _tensors.naming(slot.param.name):
                    if tensor is not None:
                        _readable([_tensors.local(tensor)], True)


def _is_usable(param: Any, grad: Any) -> bool:
    """Whether a dense gradient has its parameter's layout, and memory."""
    if _tensors.is_dtensor(param) and not _alike(grad._spec, param._spec):
        return False
    return not _tensors.any_freed([_tensors.local(grad)])


def _alike(spec: Any, other: Any) -> bool:
    return bool((spec.mesh, spec.placements) == (other.mesh, other.placements))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout is not torch.strided:
        raise RuntimeError("Muon does not support sparse gradients")
    return tensor.resolve_neg()


def _readable(column: list[Any], are_grads: bool) -> list[Any]:
    """Without the exchange API, capsules are much quicker than each tensor's `__dlpack__`."""
    if are_grads:
        dense = torch.strided
        column = [
            x if x is None or (x.layout is dense and not x.is_neg()) else _plain(x) for x in column
        ]
    _tensors.check_memory(column)
    if _HAS_EXCHANGE_API:
        return column
    return [None if tensor is None else to_dlpack(tensor) for tensor in column]
