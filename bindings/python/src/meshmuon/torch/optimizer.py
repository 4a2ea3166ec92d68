"""The drop-in for `torch.optim.Muon`."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._marshal import NONFINITE, as_tuple, checked, milliseconds
from ..errors import InvalidStateError, MuonError
from ..groups import Coefficients, Group
from ..params import BucketConfig, MatrixView, OwnerPolicy, Param
from ..step import StepStats
from . import routing, rules, tensors
from .batch import MASTER_KEY, STATE_KEYS, Batch, Slot
from .connection import connect
from .engine import Engine, Settings, matcher
from .rules import ParamGroup
from .sharding import Ranks, Sharding

Scope = tuple[tuple[int, ...], torch.device]


class Muon(torch.optim.Optimizer):
    """Muon, with the arguments, defaults and state of `torch.optim.Muon`, on any sharding.

    A group may also carry `algorithm="adamw"` (with `betas`), `view`, `strategy`, `attention`, and
    `options`, a dict of `meshmuon.Group` fields. `ns_coefficients` may be a table or its name.

    Args:
        process_group: Ranks that hold the same plain tensors and gradients, as under DDP. They
            divide the work. DTensors need none.
        buckets: `BucketConfig`s, whose patterns match the names of named parameters.
        timeout: Seconds to wait for another rank; ten minutes by default.
        state_dtype: The type of the moments. By default it is each parameter's.
        master_weights: Keep an fp32 copy of each 16-bit parameter in the state.
        nonfinite: What an infinite or NaN gradient does: "skip_step", "skip_param" or "ignore".
        cuda_graph: On CUDA, capture the step once and replay it.
        synchronize: On CUDA, wait for each step, so that `last_stats` and warnings are had.
        sharding: For a framework that shards plain tensors itself; see `Sharding`.
        precision, bucket_bytes, owner_policy, max_workspace_bytes, deterministic: As in
            `meshmuon.Optimizer`.

    Attributes:
        last_stats: What the last step did, for each set of ranks that shares parameters.
    """

    last_stats: list[StepStats]
    _engines: list[Engine]
    _connections: dict[Scope, Ranks]
    # What the engines were planned for, and the parameters that the state belongs to.
    _signature: tuple[Any, ...] | None
    _params: list[torch.Tensor]

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        process_group: Any = None,
        buckets: Iterable[BucketConfig] = (),
        timeout: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_weights: bool = False,
        nonfinite: str = "skip_step",
        cuda_graph: bool = False,
        synchronize: bool = False,
        sharding: Sharding | None = None,
        precision: torch.dtype | None = None,
        bucket_bytes: int = 0,
        owner_policy: OwnerPolicy = "balanced",
        max_workspace_bytes: int = 0,
        deterministic: bool = False,
    ) -> None:
        if sharding is not None and process_group is not None:
            raise ValueError("give either process_group or sharding, not both")
        if state_dtype not in (None, *tensors.DTYPES):
            raise ValueError(f"state_dtype is {state_dtype}; use one of {tensors.DTYPES}")
        milliseconds(timeout)
        NONFINITE(nonfinite)
        self._settings = Settings(
            sharding=sharding or Sharding.over(process_group),
            buckets=tuple(checked(as_tuple(buckets), BucketConfig, "buckets")),
            timeout=timeout,
            state_dtype=state_dtype,
            master_weights=master_weights,
            nonfinite=nonfinite,
            cuda_graph=cuda_graph,
            synchronize=synchronize,
            plan={
                "precision": precision,
                "bucket_bytes": bucket_bytes,
                "owner_policy": owner_policy,
                "max_workspace_bytes": max_workspace_bytes,
                "deterministic": deterministic,
            },
        )
        self._reasons: dict[str, str] = {}
        self.last_stats, self._params = [], []
        self._disconnect()
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        rules.check_hyperparameters(defaults)
        super().__init__(params, defaults)

    @classmethod
    def for_model(
        cls,
        model: torch.nn.Module,
        lr: float | torch.Tensor = 1e-3,
        *,
        adamw_lr: float | torch.Tensor | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        adamw: str | Sequence[str] = (),
        views: Mapping[str, MatrixView] | None = None,
        adjust_lr_fn: str | None = "match_rms_adamw",
        **options: Any,
    ) -> Muon:
        """Muon for the hidden matrices, and AdamW for embeddings, the head, norms and biases.

        The default scale lets AdamW's `lr` and `weight_decay` be reused; norms and biases get no
        decay. Globs of names in `adamw` and `views` override the routing, which `routing()` shows.
        A DDP model's ranks divide the work. Other options are the constructor's.
        """
        routes = routing.route(model, adamw=adamw, views=views)
        adamw_group = {"algorithm": "adamw", "betas": betas, "eps": adamw_eps}
        if adamw_lr is not None:
            adamw_group["lr"] = adamw_lr
        if "sharding" not in options:
            options.setdefault("process_group", routing.replica_group(model))
        groups = routing.param_groups(routes, adamw_group)
        optimizer = cls(groups, lr, adjust_lr_fn=adjust_lr_fn, **options)
        optimizer._reasons = {route.name: route.reason for route in routes}
        return optimizer

    def add_param_group(self, param_group: ParamGroup) -> None:
        if isinstance(param_group, dict):
            if rules.is_adamw(param_group):
                for key, value in rules.ADAMW_DEFAULTS.items():
                    param_group.setdefault(key, value)
            self._name_like_the_others(param_group)
        super().add_param_group(param_group)
        try:
            self._check_group(len(self.param_groups) - 1, param_group)
        except Exception:
            self.param_groups.pop()
            raise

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
        with torch.no_grad():
            self._bind()
            for engine in self._engines:
                batch = engine.gather(self.state, logits or {})
                engine.prepare_graph(batch, *self._hyperparameters())

    def routing(self) -> str:
        """A table of each parameter's global shape, algorithm and view."""
        rows = [
            (name, tuple(tensor.shape), group, self._reasons.get(name, ""))
            for index, group in enumerate(self.param_groups)
            for name, tensor in _named(index, group)
        ]
        return routing.table(rows)

    def plans(self) -> list[dict[str, Any]]:
        """The plan of each set of ranks that shares parameters. Collective until a step."""
        self._bind()
        return [engine.optimizer.plan() for engine in self._engines]

    def close(self) -> None:
        """Frees the workspace and the connections. The state stays, and a step makes them again."""
        self._refresh_counts()
        self._disconnect()

    # State

    def state_dict(self) -> dict[str, Any]:
        self._refresh_counts()
        self._follow_swapped_params()

        def encode(_: Any, saved: dict[str, Any]) -> None:
            saved["param_groups"] = [rules.to_saved(group) for group in saved["param_groups"]]

        with self.register_state_dict_post_hook(encode, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this class's state or `torch.optim.Muon`'s. Saved tensors keep their dtype."""
        states: dict[torch.Tensor, dict[str, Any]] = {}

        # The base class would cast the state to each parameter's dtype, so it gets none.
        def convert(_: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
            groups = saved["param_groups"]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                return None  # The base class says what differs.
            merged, others = [], dict(saved["state"])
            for index, (ours, theirs) in enumerate(zip(self.param_groups, groups, strict=True)):
                merged.append(self._merge_group(index, ours, rules.from_saved(theirs)))
                for (name, tensor), key in zip(_named(index, ours), theirs["params"], strict=True):
                    if key in others:
                        states[tensor] = self._state_for(name, tensor, others.pop(key))
            return {**saved, "state": others, "param_groups": merged}

        def install(_: Any) -> None:
            self.state.update(states)
            self._params = self._all_params()

        with (
            self.register_load_state_dict_pre_hook(convert),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._refresh_counts()
        return {**super().__getstate__(), "_settings": self._settings, "_reasons": self._reasons}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_settings" in state:
            self.last_stats, self._params = [], self._all_params()
            self._disconnect()

    def _disconnect(self) -> None:
        self._engines, self._signature, self._connections = [], None, {}
        self._pid = os.getpid()

    def _refresh_counts(self) -> None:
        for engine in self._engines:
            # An optimizer that has failed can still be saved, and closed.
            with contextlib.suppress(MuonError):
                engine.refresh_counts(self.state)

    def _merge_group(self, index: int, ours: ParamGroup, saved: ParamGroup) -> ParamGroup:
        saved_adamw = rules.is_adamw(saved) or ("betas" in saved and "ns_steps" not in saved)
        if saved_adamw != rules.is_adamw(ours):
            names = ("AdamW", "Muon") if saved_adamw else ("Muon", "AdamW")
            raise ValueError(f"group {index} was saved under {names[0]}, but uses {names[1]} here")
        merged = {**ours, **saved}
        self._check_group(index, {**merged, "params": ours["params"]})
        return merged

    def _state_for(
        self, name: str, tensor: torch.Tensor, saved: Mapping[str, Any]
    ) -> dict[str, Any]:
        """A parameter's own copy of saved state, in its layout."""
        state = dict(saved)
        current = self.state.get(tensor, {})
        for key in STATE_KEYS:
            value = saved.get(key)
            if value is None:
                continue
            dtype = value.dtype if value.dtype in tensors.DTYPES else torch.float32
            dtype = torch.float32 if key == MASTER_KEY else self._settings.state_dtype or dtype
            if value is not current.get(key) or value.dtype != dtype:
                with tensors.naming(name), torch.no_grad():
                    state[key] = tensors.copy_like(tensor, value, dtype)
        if "step" in state:
            state["step"] = torch.tensor(float(state["step"]), dtype=torch.float32, device="cpu")
        return state

    # Groups

    def _name_like_the_others(self, group: ParamGroup) -> None:
        """PyTorch refuses to mix named and unnamed groups, and `for_model` names its own."""
        params = group.get("params")
        if not self.param_groups or "param_names" not in self.param_groups[0]:
            return
        if params is None or isinstance(params, set) or "param_names" in group:
            return
        params = [params] if isinstance(params, torch.Tensor) else list(params)
        if not any(isinstance(param, tuple) for param in params):
            named = _named(len(self.param_groups), {"params": params})
            group["param_names"] = [name for name, _ in named]
        group["params"] = params

    def _check_group(self, index: int, group: ParamGroup) -> None:
        rules.check_hyperparameters(group)
        if not rules.is_adamw(group):
            for name, tensor in _named(index, group):
                rules.check_matrix(name, tuple(tensor.shape), group.get("view"))

    def _hyperparameters(self) -> tuple[list[Group], list[float]]:
        groups = self.param_groups
        return list(map(rules.rule, groups)), [float(group["lr"]) for group in groups]

    # Steps

    @torch._disable_dynamo
    @torch.no_grad()
    def _step(self, logits: Mapping[torch.Tensor, torch.Tensor]) -> None:
        fresh = not self.state
        self._bind()
        self.last_stats = []
        waiting = collections.deque(self._engines)
        try:
            groups, rates = self._hyperparameters()
            batches: list[Batch] = [engine.gather(self.state, logits) for engine in waiting]
            # torch.distributed.checkpoint steps like this, with zero gradients, to get the state.
            probe = fresh and not any(rates)
            for batch in batches:
                stats = waiting.popleft().step(batch, groups, rates, probe=probe)
                if stats is not None:
                    self.last_stats.append(stats)
        except Exception:
            for engine in waiting:
                engine.optimizer.refuse_step()
            raise
        for stats in self.last_stats:
            _warn_of_skips(stats)
        idle = all(grad is None for batch in batches for grad in batch.arrays["grads"])
        if batches and idle and not any(stats.num_partial_grad for stats in self.last_stats):
            message = (
                "Muon found no gradient at all. If the model was sharded after the optimizer was "
                "made, it has new parameters: make the optimizer afterwards"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _all_params(self) -> list[torch.Tensor]:
        return list(itertools.chain.from_iterable(group["params"] for group in self.param_groups))

    def _bind(self) -> None:
        """Plans again if the parameters, their layouts or the groups are not the last step's."""
        if self._pid != os.getpid():
            if any(len(ranks) > 1 for ranks, _ in self._connections):
                raise InvalidStateError(
                    "this optimizer was connected to other ranks before a fork, and works only in "
                    "the parent process"
                )
            self._disconnect()
        params = self._all_params()
        signature = (
            list(map(id, params)),
            [getattr(param, "_spec", None) or param.shape for param in params],
            [param.device for param in params],
            [(len(group["params"]), rules.structure(group)) for group in self.param_groups],
        )
        if signature == self._signature:
            return
        self._refresh_counts()
        self._engines, self._signature = [], None
        self._follow_swapped_params()
        self._engines = self._plan()
        self._signature = signature

    def _follow_swapped_params(self) -> None:
        """Moves state to the parameter that took its owner's place, or to a new device."""
        params = self._all_params()
        before, now = set(self._params), set(params)
        for index, old in enumerate(self._params):
            state = None if old in now else self.state.pop(old, None)
            new = params[index] if len(params) >= len(self._params) else old
            if state and new not in before and new not in self.state and new.shape == old.shape:
                self.state[new] = self._state_for(f"parameter {index}", new, state)
        for param in params:
            state = self.state.get(param, {})
            for key in STATE_KEYS:
                if key in state and state[key].device != param.device:
                    state[key] = tensors.copy_like(param, state[key], state[key].dtype)
        self._params = params

    def _plan(self) -> list[Engine]:
        groups, _ = self._hyperparameters()
        scopes: dict[Scope, list[Slot]] = collections.defaultdict(list)
        seen: dict[int, str] = {}
        for index, group in enumerate(self.param_groups):
            for name, tensor in _named(index, group):
                ranks = self._settings.sharding.ranks_of(tensor)
                if id(tensor) not in seen and ranks is not None:
                    param = self._describe(name, tensor, index, group)
                    with tensors.naming(name):
                        scope = (ranks, tensors.local(tensor).device)
                    scopes[scope].append(Slot.make(tensor, param, groups[index]))
                seen.setdefault(id(tensor), name)

        # One bucket may match nothing here, being for another pipeline stage.
        patterns = [pattern for bucket in self._settings.buckets for pattern in bucket.patterns]
        if patterns and not any(map(matcher(seen.values()), patterns)):
            raise ValueError(
                f"the bucket patterns {patterns} match no parameter, such as "
                f"{next(iter(seen.values()))!r}; names come from model.named_parameters()"
            )
        # The widest set of ranks goes first, so that one rank's bad input stops them all in time.
        return [
            Engine(scopes[scope], groups, self._connect(scope), scope[1], self._settings)
            for scope in sorted(scopes, key=lambda scope: -len(scope[0]))
        ]

    def _describe(self, name: str, tensor: torch.Tensor, index: int, group: ParamGroup) -> Param:
        return Param(
            name,
            tuple(tensor.shape),
            group=index,
            view=group.get("view"),
            attention=group.get("attention"),
            strategy=group.get("strategy", "auto"),
            state_dtype=self._settings.state_dtype,
            caller_state=True,
            master_weights=self._settings.master_weights and tensor.dtype != torch.float32,
        )

    def _connect(self, scope: Scope) -> Ranks:
        if scope not in self._connections:
            ranks, device = scope
            mesh = connect(ranks, device, timeout=self._settings.timeout)
            self._connections[scope] = Ranks(mesh, ranks)
        return self._connections[scope]


def _named(index: int, group: ParamGroup) -> Iterator[tuple[str, torch.Tensor]]:
    params = group["params"]
    names = group.get("param_names", ())
    if len(names) != len(params):
        names = [f"group{index}.param{position}" for position in range(len(params))]
    return zip(names, params, strict=True)


def _warn_of_skips(stats: StepStats) -> None:
    if stats.num_nonfinite:
        first = next(name for name, outcome in stats.outcomes.items() if outcome == "nonfinite")
        what = "the step" if stats.skipped else f"{stats.num_nonfinite} parameters"
        message = f"Muon skipped {what}: the gradient of {first} is not finite"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if stats.num_partial_grad:
        message = f"Muon skipped {stats.first_partial_grad}: only some ranks have its gradient"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
