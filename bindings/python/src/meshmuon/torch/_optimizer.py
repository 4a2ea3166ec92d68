"""What all of this package's optimizers do."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from .._errors import MuonError
from .._params import MatrixView
from .._stats import StepStats
from .._warnings import warn
from . import (
    _dcp_load,
    _dcp_set,
    _deepspeed,
    _flat_regrouping,
    _join,
    _regrouping,
    _routing,
    _views,
)
from ._dialect import Dialect
from ._flat import FlatParams
from ._flat_state import MEMBERS_KEY, unflattened_state
from ._frozen import Frozen, with_guests_apart
from ._groups import SEED_KEY, ParamGroup, named, to_saved
from ._key_check import KeyCheck
from ._loading import fitted
from ._pieces import whole_shape
from ._planner import Planner
from ._settings import Settings
from ._state import Keeper, Roster, roster_of
from ._stepper import Stepper


class ShardedOptimizer(torch.optim.Optimizer):
    """Everything but the names of hyperparameters and state, which a subclass's dialect has."""

    last_stats: list[StepStats]
    _dialect: Dialect
    # The parameters that the state belongs to.
    _roster: Roster
    # The call of `set_state_dict` whose routing it has taken on already.
    _set_call: FrameType | None = None

    def __init__(self, params: Iterable[Any], defaults: ParamGroup, settings: Settings) -> None:
        self._reasons: dict[str, str] = {}
        self._roster = []
        self._frozen = Frozen({}, [])
        self._start(settings)
        self._dialect.check_hyperparameters(defaults)
        super().__init__(params, defaults)
        if idle := [pattern for pattern in settings.views if pattern not in self._used_views]:
            _views.report_idle(idle, "in a group with matrices")

    def _start(self, settings: Settings) -> None:
        self._settings, self.last_stats = settings, []
        self._used_views: set[str] = set()
        self._key_check = KeyCheck(self._dialect)
        self._keeper = Keeper(self._dialect, settings)
        self._flat = FlatParams(self._dialect, settings)
        self._planner, self._stepper = Planner(self._dialect, settings), Stepper(self._dialect)
        _join.watch(self)

    @property
    def param_groups(self) -> list[ParamGroup]:
        """As in PyTorch. Whoever reads them, as `GradScaler` does, finds what was unfrozen.

        DeepSpeed reads them before it flattens them, and gives no other sign.
        """
        if "param_groups" not in self.__dict__:
            # Lightning's wrappers subclass their optimizer, and find its groups by `__getattr__`.
            raise AttributeError("param_groups")
        caller = sys._getframe(1)
        if _dcp_set.is_near(caller) and self._reasons:
            _dcp_set.take_routing(self, caller)
        groups: list[ParamGroup] = self.__dict__["param_groups"]
        engine = _deepspeed.engine_of(caller)
        if engine is not None and not self._flat.has_met(engine):
            self._frozen.admit(groups, stepping=True)
            self._flat.meet(engine, groups)
        if not self._flat:
            self._frozen.admit(groups, stepping=False)
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[ParamGroup]) -> None:
        self.__dict__["param_groups"] = groups

    def add_param_group(self, param_group: ParamGroup) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        for key, value in self._dialect.chosen_keys(param_group).items():
            param_group.setdefault(key, value)
        defaults = self._dialect.defaults_for(param_group)
        if self._settings.stochastic_rounding:
            defaults[SEED_KEY] = self._settings.seed_of(self.param_groups)
        for key, value in defaults.items():
            param_group.setdefault(key, value)
        self._name_like_the_others(param_group)
        parts = self._by_view(param_group)
        if self._frozen.entries and isinstance(members := param_group.get("params"), list):
            params = [each[1] if isinstance(each, tuple) else each for each in members]
            for param in self._frozen.give_up(params, self.param_groups):
                self.state.pop(param, None)
        count = len(self.param_groups)
        try:
            for part in parts:
                self._add(part)
        except Exception:
            del self.param_groups[count:]
            raise
        for index in range(count, len(self.param_groups)):
            self._flat.take(index, self.param_groups)
        self._key_check.report(self.param_groups, count, self.defaults)

    def _add(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        self._dialect.check_group(len(self.param_groups) - 1, param_group)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        logits: Mapping[torch.Tensor, torch.Tensor] | None = None,
    ) -> Any:
        """Takes a step. Every rank that shares a parameter must call it.

        `logits` maps parameters whose group has an `attention` to each query head's largest logit.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(logits or {})
        return loss

    def prepare_graph(self, *, logits: Mapping[torch.Tensor, torch.Tensor] | None = None) -> None:
        """Call it before capturing `step()` in a CUDA graph, and to give a replay new rates."""
        if self._flat:
            self._flat.prepare_graph(self.param_groups, self.state, logits or {})
            return
        self._bind()
        rules, rates = self._dialect.hyperparameters(self._groups())
        for engine in self._planner.engines:
            engine.prepare_graph(engine.gather(self.state, logits or {}, rules), rules, rates)

    def routing(self) -> str:
        """A table of each parameter's global shape, algorithm and view, with the reason."""
        groups = self._flat.unflattened(self.param_groups) if self._flat else self._groups()
        rows = [
            (
                name,
                whole_shape(tensor),
                {**group, "view": self._dialect.view_of(name, tensor, group)},
                self._reasons.get(name, ""),
            )
            for index, group in enumerate(groups)
            for name, tensor in named(index, group)
        ]
        return _routing.table(rows)

    def plans(self) -> list[dict[str, Any]]:
        """The plan of each set of ranks that shares parameters. Collective until a step."""
        if self._flat:
            return self._flat.plans(self.param_groups)
        self._bind()
        return [engine.optimizer.plan() for engine in self._planner.engines]

    def close(self) -> None:
        """Frees the workspace and the connections. The state stays, and a step makes them again."""
        self._refresh_counts()
        self._planner = Planner(self._dialect, self._settings)
        self._flat.close()
        self._stepper.note_closed()

    # State

    def state_dict(self) -> dict[str, Any]:
        if self._reasons:
            _dcp_set.take_routing(self, sys._getframe(1))
        self._prepare_to_save()

        def encode(_: Any, saved: dict[str, Any]) -> None:
            if self._flat:
                self._flat.save(saved, self.param_groups, self.state)
            saved["param_groups"] = [to_saved(group) for group in saved["param_groups"]]
            if self._reasons:
                _dcp_load.watch(saved["param_groups"], self)

        with self.register_state_dict_post_hook(encode, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this class's state, or its namesake's. Named parameters go by name.

        An optimizer from `for_model` takes on the routing that the state was saved with.
        """
        self._stepper.settle()
        for engine in self._planner.engines:
            engine.wait_for_state()
        self._follow_params()

        def fit(_: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
            if self._flat:
                return self._fitted_flat(saved)
            return self._fitted(unflattened_state(saved, self._dialect))

        def note(_: Any) -> None:
            self._frozen.recount(self.param_groups)
            self._roster = roster_of(self.param_groups)
            self._stepper.note_loaded()
            self._flat.note_loaded(self.param_groups, self.state)
            for engine in self._planner.engines:
                engine.counts.forget()

        with (
            self.register_load_state_dict_pre_hook(fit),
            self.register_load_state_dict_post_hook(note, prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._set_call = None

    def load_routing(self, checkpoint: Any) -> None:
        """Takes on the routing of a `torch.distributed.checkpoint`: a folder, or a `StorageReader`.

        Call it before `get_state_dict` where that has options, such as flattening, which keep
        `torch.distributed.checkpoint.load` from doing so. If the routing changes, the state is
        cleared.
        """
        _dcp_load.load_routing(self, checkpoint)

    def _fitted(self, saved: Mapping[str, Any]) -> dict[str, Any] | None:
        """For the base class to load. The groups change only once all of it is known to fit."""
        groups = self.param_groups
        if self._settings.views:
            saved = _regrouping.spread(saved, groups)
        if not self._reasons:
            return fitted(saved, groups, self.state, self._keeper)
        saved = _regrouping.reassembled(saved, groups)
        regrouped, changed = self._as_saved(saved["param_groups"]) or (groups, [])
        if (result := fitted(saved, regrouped, self.state, self._keeper)) is not None:
            self._regroup(regrouped, changed)
        return result

    def _fitted_flat(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        groups, flat = self.param_groups, self._flat
        if (found := self._as_saved(saved["param_groups"])) is None:
            return flat.fitted(saved, groups, self._keeper)
        regrouped, changed = found
        if not changed and _regrouping.is_alike(regrouped, groups):
            regrouped = groups
        else:
            flat = FlatParams(self._dialect, self._settings)
            for index in range(len(regrouped)):
                flat.take(index, regrouped)
        saved = _flat_regrouping.renumbered(saved, groups, regrouped)
        result = flat.fitted(saved, regrouped, self._keeper)
        self._regroup(regrouped, changed)
        self._flat = flat
        return result

    def _as_saved(self, saved: Sequence[ParamGroup]) -> tuple[list[ParamGroup], list[str]] | None:
        groups, dialect, frozen = self.param_groups, self._dialect, self._frozen
        if self._reasons and not self._flat:
            return _regrouping.as_saved(saved, groups, frozen.waiting(), frozen.entries, dialect)
        if self._reasons and self._flat.is_of_fsdp():
            return _flat_regrouping.as_saved(saved, groups, self._flat, dialect)
        return None

    def _own_groups(self, saved: Sequence[ParamGroup]) -> tuple[list[ParamGroup], bool]:
        """The saved groups that it could take on, if any, and whether they differ from its own."""
        groups = self.param_groups
        if not self._flat and any(MEMBERS_KEY in group for group in saved):
            return [], False
        for own in (list(saved), _regrouping.sharing(saved, groups)):
            if (found := self._as_saved(own)) is not None:
                return own, bool(found[1]) or not _regrouping.is_alike(found[0], groups)
        return [], False

    def _regroup(self, regrouped: list[ParamGroup], changed: Sequence[str]) -> None:
        groups = self.param_groups
        if changed or len(regrouped) != len(groups):
            warn(_regrouping.notice(changed, regrouped, len(groups), self._dialect))
            _regrouping.refit_schedulers(groups, regrouped)
        self._reasons = {**self._reasons, **dict.fromkeys(changed, "as it was saved")}
        self.param_groups = regrouped

    def __getstate__(self) -> dict[str, Any]:
        if self._flat:
            raise TypeError("an optimizer of flat buffers cannot be copied; save its state_dict()")
        self._prepare_to_save()
        # A pickle names no private class, so that later versions can load it.
        ours = {"settings": dict(vars(self._settings)), "reasons": self._reasons}
        return {**super().__getstate__(), "meshmuon": {**ours, "frozen": self._frozen.entries}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        ours = state.pop("meshmuon", None)  # `load_state_dict` comes here too, without it.
        if ours is not None:
            self._frozen = Frozen(ours.get("frozen", {}), state["param_groups"])
            self._start(Settings(**ours["settings"]))
        super().__setstate__(state)
        if ours is not None:
            self._reasons, self._roster = ours["reasons"], roster_of(self.param_groups)

    def _prepare_to_save(self) -> None:
        self._refresh_counts()
        self._stepper.check_whole()
        self._follow_params()

    def _refresh_counts(self) -> None:
        self._stepper.settle()
        for engine in self._planner.engines:
            # An optimizer that has failed can still be saved, and closed.
            with contextlib.suppress(MuonError):
                engine.refresh_counts(self.state)
        self._flat.refresh_counts(self.state)

    def _follow_params(self) -> None:
        if not self._flat:
            self._roster = self._keeper.follow_params(self.state, self._roster, self._groups())

    # Groups

    def _groups(self) -> list[ParamGroup]:
        """As a step sees them."""
        return with_guests_apart(self.param_groups)

    def _by_view(self, group: ParamGroup) -> list[ParamGroup]:
        """The group, divided as the constructor's `views` ask."""
        views, params = self._settings.views, group.get("params")
        keys = {**self.defaults, **group}
        if not views or params is None or isinstance(params, set):
            return [group]
        group["params"] = [params] if isinstance(params, torch.Tensor) else list(params)
        if not self._dialect.has_matrices(keys):
            return [group]

        def view_of(tensor: torch.Tensor) -> MatrixView | None:
            with contextlib.suppress(ValueError):
                return self._dialect.view_of("", tensor, keys)
            return None

        return _views.divided(group, views, view_of, self._used_views)

    def _name_like_the_others(self, group: ParamGroup) -> None:
        """PyTorch refuses to mix named and unnamed groups, and `for_model` names its own."""
        params = group.get("params")
        if not self.param_groups or "param_names" not in self.param_groups[0]:
            return
        if params is None or isinstance(params, set) or "param_names" in group:
            return
        params = [params] if isinstance(params, torch.Tensor) else list(params)
        if not any(isinstance(param, tuple) for param in params):
            pairs = named(len(self.param_groups), {"params": params})
            group["param_names"] = [name for name, _ in pairs]
        group["params"] = params

    # Steps

    @torch._disable_dynamo
    def _step(self, logits: Mapping[torch.Tensor, torch.Tensor]) -> None:
        self._set_call = None  # A load that failed has left it.
        self._stepper.settle()
        _join.before_step(self)
        if self._flat:
            self._key_check.report_additions(self.param_groups, self.defaults)
            self._flat.warn_of_thawed(self._frozen.waiting())
            self.last_stats = self._flat.step(self._stepper, self.param_groups, self.state, logits)
            return
        self._frozen.admit(self.param_groups, stepping=True)
        self._key_check.report_additions(self.param_groups, self.defaults)
        groups, states = self._groups(), self.state
        if (reread := self._planner.reread(groups, states)) is None:
            self._bind()
        self.last_stats = []
        self.last_stats = self._stepper.step(self._planner.engines, groups, states, logits, reread)

    def _bind(self) -> None:
        """Plans again if the parameters, their layouts or the groups are not the last step's."""
        self._stepper.settle()
        self._frozen.admit(self.param_groups, stepping=True)
        if not self._planner.is_current(self._groups()):
            self._refresh_counts()
            self._follow_params()
            if self._settings.master_weights:
                self._keeper.drop_needless_masters(self.state)
            self._planner.plan(self._groups())
