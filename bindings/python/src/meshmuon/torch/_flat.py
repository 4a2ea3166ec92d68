"""Steps the parameters that lie in FSDP1's and DeepSpeed's flat buffers.

The optimizer's groups and state hold the buffers, as those frameworks require. For each step, this
makes groups and states of the parameters in them, which are planned and stepped like any others.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _turn
from .._errors import MuonError
from .._stats import StepStats
from .._warnings import warn
from . import _deepspeed, _fsdp1
from ._buffers import Buffer, Member
from ._dialect import Dialect
from ._flat_state import MEMBERS_KEY, STEP, check_groups
from ._globs import Names
from ._groups import ParamGroup, all_params, from_saved, given_names, named
from ._loading import is_keyed_by_name, unwrapped
from ._pieces import FlatSharding, Piece, piece_of
from ._planner import Planner
from ._routing import listed
from ._settings import Settings
from ._slots import State, States
from ._state import Keeper
from ._stepper import Stepper

Logits = Mapping[torch.Tensor, torch.Tensor]


@dataclasses.dataclass
class _Section:
    """What one call steps: everything under FSDP1, and usually one buffer under DeepSpeed."""

    planner: Planner
    states: States
    stats: list[StepStats] = dataclasses.field(default_factory=list)


class FlatParams:
    """It is false until the optimizer has a flat buffer."""

    def __init__(self, dialect: Dialect, settings: Settings) -> None:
        self._dialect = dialect
        self._settings = dataclasses.replace(settings, sharding=FlatSharding(settings.sharding))
        self._buffers: dict[torch.Tensor, Buffer] = {}
        self._sections: dict[tuple[int, ...], _Section] = {}
        self._connections: dict[Any, Any] = {}
        # The names that parameters were given, by their ids. Buffers leave no room for them.
        self._names: dict[int, str] = {}
        self._engine: Any = None
        self._engine_is_read = False
        self._thawed: set[str] = set()
        # Under DeepSpeed, each group's members: its groups hold buffers only while they step.
        self._of_group: dict[int, list[Member]] = {}

    def __bool__(self) -> bool:
        if self._engine is not None and not self._engine_is_read:
            self._read_engine()
        return bool(self._buffers)

    # Finding the buffers

    def take(self, index: int, groups: Sequence[ParamGroup]) -> None:
        """Takes on FSDP1's parameters in a new group, and puts buffers in place of stand-ins."""
        group, kept = groups[index], []
        if not self._buffers and not any(map(piece_of, group["params"])):
            return
        known = set(self._buffers)
        for name, tensor in named(index, group):
            if (piece := piece_of(tensor)) is None or piece.buffer is tensor:
                kept.append(tensor)
                self._names[id(tensor)] = name
            if piece is not None:
                self._add(name, piece, None if piece.buffer is tensor else index)
                if piece.buffer is not tensor and piece.buffer not in known:
                    known.add(piece.buffer)
                    kept.append(piece.buffer)
        # A buffer's members have groups of their own, so it can be in any. It is shared out
        # because torch.distributed.checkpoint cannot load more than one empty group.
        for other in groups[:index]:
            spare = [i for i, tensor in enumerate(other["params"]) if self._is_shared(tensor)]
            if not kept and spare and len(other["params"]) > 1:
                kept.append(other["params"].pop(spare[-1]))
        group["params"] = kept

    def is_of_fsdp(self) -> bool:
        return bool(self) and self._engine is None

    def has_met(self, engine: Any) -> bool:
        return self._engine is not None and self._engine() is engine

    def meet(self, engine: Any, groups: Sequence[ParamGroup]) -> None:
        """Notes a DeepSpeed engine that is about to flatten the groups."""
        _deepspeed.check(engine, groups, self._settings)
        if self:
            raise ValueError("this optimizer's parameters are flattened already; make a new one")
        for index, group in enumerate(groups):
            if given_names(group):
                self._names |= {id(tensor): name for name, tensor in named(index, group)}
        self._engine, self._engine_is_read = weakref.ref(engine), False

    def warn_of_thawed(self, frozen: Mapping[str, torch.Tensor]) -> None:
        names = [name for name, param in frozen.items() if param.requires_grad]
        if names := [name for name in names if name not in self._thawed]:
            self._thawed.update(names)
            warn(
                f"Muon does not train {listed(names)}: ZeRO has buffers only for what was "
                "trainable at deepspeed.initialize"
            )

    def _read_engine(self) -> None:
        if (engine := self._engine()) is None or getattr(engine, "optimizer", None) is None:
            return
        for param, index, piece in list(_deepspeed.pieces_of(engine)):
            name = self._names.get(id(param)) or engine.param_names[param]
            self._of_group.setdefault(index, []).append(self._add(name, piece, None))
        self._engine_is_read = True

    def _add(self, name: str, piece: Piece, group: int | None) -> Member:
        if piece.buffer not in self._buffers:
            self._buffers[piece.buffer] = Buffer(piece, self._dialect, self._settings)
        members = self._buffers[piece.buffer].members
        if group is not None and any(member.piece.key == piece.key for member in members):
            raise ValueError(f"{name} is in more than one parameter group")
        members.append(Member(name, piece, group))
        return members[-1]

    def _is_shared(self, tensor: torch.Tensor) -> bool:
        return tensor in self._buffers and self._buffers[tensor].members[0].group is not None

    def unflattened(self, groups: Sequence[ParamGroup]) -> list[ParamGroup]:
        """The groups, with every buffer's members in its place."""
        whole = []
        for index, (group, present) in enumerate(zip(groups, self._present(groups), strict=True)):
            pairs = [(member.name, member.tensor) for member in self._of_group.get(index, ())]
            places = {name: place for place, name in enumerate(group.get("param_names", ()))}
            pairs = pairs or list(named(index, present))
            whole.append(_with(group, sorted(pairs, key=lambda pair: places.get(pair[0], 0))))
        return whole

    def as_routed(self, groups: Sequence[ParamGroup]) -> list[ParamGroup]:
        """FSDP1's groups as they were before `take`, with frozen parameters too."""
        own = {m.tensor: t for t, b in self._buffers.items() for m in b.members if m.group is None}
        routed = []
        for group, present in zip(groups, self._present(groups, True), strict=True):
            places = {name: place for place, name in enumerate(group["param_names"])}
            pairs = [(name, own.get(tensor, tensor)) for name, tensor in named(0, present)]
            routed.append(_with(group, sorted(pairs, key=lambda pair: places.get(pair[0], 0))))
        return routed

    def members_by_flat_name(self) -> dict[str, list[str]]:
        """The names of what each of FSDP1's flat parameters holds, by its own unwrapped name."""
        found = {}
        for tensor in filter(self._is_shared, self._buffers):
            members = self._buffers[tensor].members
            names = [member.name for member in members]
            inner = unwrapped([_fsdp1.name_in_unit(member.piece) for member in members])
            # A tied parameter may go by another of its names.
            for name, end in zip(unwrapped(names), inner, strict=True):
                if f".{name}".endswith(f".{end}"):
                    found[name.removesuffix(end) + _fsdp1.FLAT_PARAM] = names
                    break
        return found

    @staticmethod
    def trains(param: torch.Tensor) -> bool:
        piece = piece_of(param)
        return _trains(param if piece is None else piece.buffer)

    def _present(self, groups: Sequence[ParamGroup], frozen_too: bool = False) -> list[ParamGroup]:
        """As `unflattened`, but only for the buffers that the groups hold just now.

        What is frozen is left out, since a plan exchanges even the matrices that it skips.
        """
        pairs: list[list[tuple[str, torch.Tensor]]] = [[] for _ in groups]
        for index, group in enumerate(groups):
            for name, tensor in named(index, group):
                if not _trains(tensor) and not frozen_too:
                    continue
                if tensor not in self._buffers:
                    pairs[index].append((self._names.get(id(tensor), name), tensor))
                    continue
                for member in self._buffers[tensor].members:
                    own = index if member.group is None else member.group
                    pairs[own].append((member.name, member.tensor))
        return list(map(_with, groups, pairs))

    def _held(self, groups: Sequence[ParamGroup]) -> Iterator[tuple[Buffer, list[ParamGroup]]]:
        """Each buffer in the groups, with the group of each of its members."""
        for group in groups:
            for buffer in filter(None, map(self._buffers.get, group["params"])):
                yield (
                    buffer,
                    [group if m.group is None else groups[m.group] for m in buffer.members],
                )

    # Steps

    def step(
        self, stepper: Stepper, groups: Sequence[ParamGroup], states: States, logits: Logits
    ) -> list[StepStats]:
        """Gives the latest statistics of every section."""
        fresh = not states
        with self._lent(groups, states) as (section, present):
            planner, section.stats = section.planner, []
            if (reread := planner.reread(present, section.states)) is None:
                self._bind(section, present)
            section.stats = stepper.step(
                planner.engines, present, section.states, self._of_members(logits), reread, fresh
            )
        return [stats for each in self._sections.values() for stats in each.stats]

    def prepare_graph(self, groups: Sequence[ParamGroup], states: States, logits: Logits) -> None:
        with self._lent(groups, states) as (section, present):
            self._bind(section, present)
            rules, rates = self._dialect.hyperparameters(present)
            for engine in section.planner.engines:
                batch = engine.gather(section.states, self._of_members(logits), rules)
                engine.prepare_graph(batch, rules, rates)

    def plans(self, groups: Sequence[ParamGroup]) -> list[dict[str, Any]]:
        """DeepSpeed decides what a call steps, so under it there are plans only after a step."""
        if self._engine is None:
            with self._lent(groups, None) as (section, present):
                self._bind(section, present)
        planners = (section.planner for section in self._sections.values())
        return [engine.optimizer.plan() for planner in planners for engine in planner.engines]

    def close(self) -> None:
        self._sections, self._connections = {}, {}

    @contextlib.contextmanager
    def _lent(
        self, groups: Sequence[ParamGroup], states: States | None
    ) -> Iterator[tuple[_Section, list[ParamGroup]]]:
        """The members hold their elements within this, and their state unless `states` is None."""
        if states is not None:
            self._absorb(groups, states)
        present = self._present(groups)
        held = [(buffer, own) for buffer, own in self._held(groups) if _trains(buffer.tensor)]
        section = self._section(groups, present)
        others = [tensor for tensor in all_params(groups) if tensor not in self._buffers]
        try:
            try:
                for buffer, own in held:
                    buffer.lend(None if states is None else states[buffer.tensor], own)
                    section.states.update((m.tensor, m.state) for m in buffer.members)
            except Exception:
                _turn.refuse([engine.optimizer for engine in section.planner.engines])
                raise
            for tensor in others if states is not None else ():
                section.states.pop(tensor, None)
                section.states.update({tensor: states[tensor]} if tensor in states else {})  # type: ignore[index, operator]
            yield section, present
        finally:
            for buffer, _ in held:
                buffer.take_back((states or {}).get(buffer.tensor))
            if states is not None:
                states.update((t, section.states[t]) for t in others if t in section.states)

    def _section(self, groups: Sequence[ParamGroup], present: Sequence[ParamGroup]) -> _Section:
        key = tuple(map(id, all_params(groups)))
        if key not in self._sections:
            for other in [other for other in self._sections if set(other) & set(key)]:
                self._refresh(self._sections.pop(other))
            settings = self._settings
            names = Names(name for group in present for name in group["param_names"])
            patterns = [pattern for bucket in settings.buckets for pattern in bucket.patterns]
            everyone = Names(m.name for buffer in self._buffers.values() for m in buffer.members)
            if not any(map(names.matching, patterns)) and any(map(everyone.matching, patterns)):
                settings = dataclasses.replace(settings, buckets=())  # They are for other sections.
            self._sections[key] = _Section(Planner(self._dialect, settings, self._connections), {})
        return self._sections[key]

    def _bind(self, section: _Section, present: Sequence[ParamGroup]) -> None:
        if not section.planner.is_current(present):
            self._refresh(section)
            section.planner.plan(present)

    def _of_members(self, logits: Logits) -> Logits:
        """A parameter of FSDP1's, or its stand-in, has the same piece as its member."""
        if not logits:
            return logits
        tensors = {m.piece.key: m.tensor for each in self._buffers.values() for m in each.members}
        pieces = map(piece_of, logits)
        return {
            param if piece is None else tensors.get(piece.key, param): largest
            for (param, largest), piece in zip(logits.items(), pieces, strict=True)
        }

    # State

    def refresh_counts(self, states: States) -> None:
        for section in self._sections.values():
            self._refresh(section)
        for tensor, buffer in self._buffers.items():
            buffer.show_count(states.get(tensor))

    def _refresh(self, section: _Section) -> None:
        for engine in section.planner.engines:
            with contextlib.suppress(MuonError):
                engine.refresh_counts(section.states)

    def save(self, saved: dict[str, Any], groups: Sequence[ParamGroup], states: States) -> None:
        """Gives a state dict the form in which the framework can gather and reshard it."""
        self._absorb(groups, states)
        keys = dict(zip(all_params(groups), all_params(saved["param_groups"]), strict=True))
        shared: dict[str, Any] = {}
        for buffer, own in self._held(groups):
            state, is_fsdp = states.get(buffer.tensor, {}), self._engine is None
            buffer.follow_count(state)
            # torch.distributed.checkpoint loads only what a new optimizer's state dict has.
            if not state and is_fsdp and _trains(buffer.tensor):
                state = buffer.loaded({}, own)
            if state:
                saved["state"][keys[buffer.tensor]] = buffer.saved(state, own, dense=is_fsdp)
                shared |= buffer.shared_states(own)
        # Its order tells a later load that FSDP1 has not numbered it anew.
        for key in filter(saved["state"].__contains__, keys.values()):
            saved["state"][key] = saved["state"].pop(key)
        for group, present in zip(saved["param_groups"], self._present(groups, True), strict=True):
            names = present["param_names"]
            group[MEMBERS_KEY] = {name: shared[name] for name in names if name in shared}

    def fitted(
        self, saved: Mapping[str, Any], groups: Sequence[ParamGroup], keeper: Keeper
    ) -> dict[str, Any]:
        """The state dict with each state under its buffer itself, as PyTorch then takes it."""
        check_groups(groups, saved["param_groups"])
        merged = []
        for index, (ours, theirs) in enumerate(zip(groups, saved["param_groups"], strict=True)):
            group = self._dialect.merged(index, _with(ours, []), _with(from_saved(theirs), []))
            del group["param_names"]
            merged.append({**ours, **group, "params": ours["params"]})

        # FSDP1 numbers the state as this optimizer's buffers are, however it was wrapped before.
        given = dict(saved["state"])
        tensors = enumerate(all_params(groups))
        state = {tensor: given.pop(key) for key, tensor in tensors if given.get(key)}
        for buffer, own in self._held(merged):
            if buffer.tensor in state:
                state[buffer.tensor] = buffer.loaded(state[buffer.tensor], own)
        numbers = itertools.count()
        for index, group in enumerate(merged):
            for name, tensor in named(index, group):
                if tensor in state and tensor not in self._buffers:
                    state[tensor] = keeper.loaded(name, tensor, group, state[tensor], {})
            group["params"] = [next(numbers) for _ in group["params"]]
        is_numbered = not all(map(is_keyed_by_name, saved["param_groups"]))
        if self._engine is None and is_numbered and not any(MEMBERS_KEY in g for g in merged):
            merged[0][MEMBERS_KEY] = self._agreed_counts(state)
        return {**saved, "state": state, "param_groups": merged}

    def _agreed_counts(self, states: States) -> dict[str, State]:
        """Collective, for state that was not saved with the counts that all ranks hold alike.

        With `use_orig_params`, FSDP1 gives a count only to ranks with elements of the parameter.
        """
        known: dict[Any, dict[str, int]] = {}
        for tensor, buffer in self._buffers.items():
            member = buffer.members[0]
            if member.group is None and member.piece.shards is not None:
                counts = known.setdefault(member.piece.shards, {})
                if member.piece.size and tensor in states:
                    counts[member.name] = int(states[tensor][STEP])
        agreed = {}
        for shards, counts in known.items():
            everyones: list[Any] = [None] * shards.size()
            dist.all_gather_object(everyones, counts, group=shards)
            for name, count in itertools.chain.from_iterable(map(dict.items, everyones)):
                agreed[name] = {self._dialect.step_key: count}
        return agreed

    def note_loaded(self, groups: Sequence[ParamGroup], states: States) -> None:
        for tensor, buffer in self._buffers.items():
            buffer.follow_count(states.get(tensor, {}), loaded=True)
        self._absorb(groups, states)
        for section in self._sections.values():
            for engine in section.planner.engines:
                engine.counts.forget()

    def _absorb(self, groups: Sequence[ParamGroup], states: States) -> None:
        """Takes in saved groups, which a universal checkpoint copies without `load_state_dict`."""
        for group in groups:
            if (shared := group.pop(MEMBERS_KEY, None)) is None:
                continue
            group.update(from_saved(group))
            for tensor, buffer in self._buffers.items():
                buffer.adopt_shared(states.get(tensor, {}), shared)


def _trains(tensor: torch.Tensor) -> bool:
    """All ranks must agree, and FSDP1 gives an empty shard no gradient."""
    return tensor.requires_grad or (tensor.grad is not None and piece_of(tensor) is None)


def _with(group: ParamGroup, pairs: Sequence[tuple[str, torch.Tensor]]) -> ParamGroup:
    names, params = [name for name, _ in pairs], [tensor for _, tensor in pairs]
    return {**group, "params": params, "param_names": names}
