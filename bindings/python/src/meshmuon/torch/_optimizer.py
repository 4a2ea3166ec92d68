"""The drop-in for `torch.optim.Muon`."""

from __future__ import annotations

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from .._bucket_config import BucketConfig, OwnerPolicy
from .._errors import MuonError
from .._groups import Coefficients
from .._marshal import as_tuple
from .._params import MatrixView
from .._step import StepStats
from . import _routing, _rules
from ._batch import Batch
from ._planner import Planner
from ._rules import ParamGroup, all_params, named
from ._settings import Settings
from ._sharding import Sharding, sharding_over
from ._state import follow_swapped_params, own_state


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
    # The parameters that the state belongs to.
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
        self._settings = Settings(
            sharding=sharding or sharding_over(process_group),
            buckets=as_tuple(buckets),
            timeout=timeout,
            state_dtype=state_dtype,
            master_weights=master_weights,
            nonfinite=nonfinite,
            cuda_graph=cuda_graph,
            synchronize=synchronize,
            precision=precision,
            bucket_bytes=bucket_bytes,
            owner_policy=owner_policy,
            max_workspace_bytes=max_workspace_bytes,
            deterministic=deterministic,
        )
        self._reasons: dict[str, str] = {}
        self.last_stats, self._params = [], []
        self._planner = Planner(self._settings)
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
        _rules.check_hyperparameters(defaults)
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
        routes = _routing.route(model, adamw=adamw, views=views)
        adamw_group = {"algorithm": "adamw", "betas": betas, "eps": adamw_eps}
        if adamw_lr is not None:
            adamw_group["lr"] = adamw_lr
        if "sharding" not in options:
            options.setdefault("process_group", _routing.replica_group(model))
        groups = _routing.param_groups(routes, adamw_group)
        optimizer = cls(groups, lr, adjust_lr_fn=adjust_lr_fn, **options)
        optimizer._reasons = {route.name: route.reason for route in routes}
        return optimizer

    def add_param_group(self, param_group: ParamGroup) -> None:
        if isinstance(param_group, dict):
            if _rules.is_adamw(param_group):
                for key, value in _rules.ADAMW_DEFAULTS.items():
                    param_group.setdefault(key, value)
            self._name_like_the_others(param_group)
        super().add_param_group(param_group)
        try:
            _rules.check_group(len(self.param_groups) - 1, param_group)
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
            for engine in self._planner.engines:
                batch = engine.gather(self.state, logits or {})
                engine.prepare_graph(batch, *_rules.hyperparameters(self.param_groups))

    def routing(self) -> str:
        """A table of each parameter's global shape, algorithm and view."""
        rows = [
            (name, tuple(tensor.shape), group, self._reasons.get(name, ""))
            for index, group in enumerate(self.param_groups)
            for name, tensor in named(index, group)
        ]
        return _routing.table(rows)

    def plans(self) -> list[dict[str, Any]]:
        """The plan of each set of ranks that shares parameters. Collective until a step."""
        self._bind()
        return [engine.optimizer.plan() for engine in self._planner.engines]

    def close(self) -> None:
        """Frees the workspace and the connections. The state stays, and a step makes them again."""
        self._refresh_counts()
        self._planner = Planner(self._settings)

    # State

    def state_dict(self) -> dict[str, Any]:
        self._refresh_counts()
        self._follow_swapped_params()

        def encode(_: Any, saved: dict[str, Any]) -> None:
            saved["param_groups"] = [_rules.to_saved(group) for group in saved["param_groups"]]

        with self.register_state_dict_post_hook(encode, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this class's state or `torch.optim.Muon`'s. Saved tensors keep their dtype."""
        states: dict[torch.Tensor, dict[str, Any]] = {}
        dtype = self._settings.state_dtype

        # The base class would cast the state to each parameter's dtype, so it gets none.
        def convert(_: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
            groups = saved["param_groups"]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                return None  # The base class says what differs.
            merged, others = [], dict(saved["state"])
            for index, (ours, theirs) in enumerate(zip(self.param_groups, groups, strict=True)):
                merged.append(_rules.merge_group(index, ours, _rules.from_saved(theirs)))
                for (name, tensor), key in zip(named(index, ours), theirs["params"], strict=True):
                    if key in others:
                        current = self.state.get(tensor, {})
                        states[tensor] = own_state(name, tensor, others.pop(key), current, dtype)
            return {**saved, "state": others, "param_groups": merged}

        def install(_: Any) -> None:
            self.state.update(states)
            self._params = all_params(self.param_groups)

        with (
            self.register_load_state_dict_pre_hook(convert),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._refresh_counts()
        self._follow_swapped_params()
        # A pickle names no private class, so that later versions can load it.
        ours = {"settings": dict(vars(self._settings)), "reasons": self._reasons}
        return {**super().__getstate__(), "meshmuon": ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        ours = state.pop("meshmuon", None)  # `load_state_dict` comes here too, without it.
        super().__setstate__(state)
        if ours is not None:
            self._settings, self._reasons = Settings(**ours["settings"]), ours["reasons"]
            self.last_stats, self._params = [], all_params(self.param_groups)
            self._planner = Planner(self._settings)

    def _refresh_counts(self) -> None:
        for engine in self._planner.engines:
            # An optimizer that has failed can still be saved, and closed.
            with contextlib.suppress(MuonError):
                engine.refresh_counts(self.state)

    def _follow_swapped_params(self) -> None:
        params = all_params(self.param_groups)
        follow_swapped_params(self.state, self._params, params, self._settings.state_dtype)
        self._params = params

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
            pairs = named(len(self.param_groups), {"params": params})
            group["param_names"] = [name for name, _ in pairs]
        group["params"] = params

    # Steps

    @torch._disable_dynamo
    @torch.no_grad()
    def _step(self, logits: Mapping[torch.Tensor, torch.Tensor]) -> None:
        fresh = not self.state
        self._bind()
        self.last_stats = []
        waiting = collections.deque(self._planner.engines)
        try:
            groups, rates = _rules.hyperparameters(self.param_groups)
            batches: list[Batch] = [engine.gather(self.state, logits) for engine in waiting]
            # torch.distributed.checkpoint steps like this, with zero gradients, to get the state.
            probe = fresh and not any(rates)
            for batch in batches:
                stats = waiting.popleft().step(batch, groups, rates, probe=probe)
                if stats is not None:
                    self.last_stats.append(stats)
        except Exception:
            for engine in waiting:
                engine.optimizer._refuse_step()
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

    def _bind(self) -> None:
        """Plans again if the parameters, their layouts or the groups are not the last step's."""
        if not self._planner.is_current(self.param_groups):
            self._refresh_counts()
            self._follow_swapped_params()
            self._planner.plan(self.param_groups)


def _warn_of_skips(stats: StepStats) -> None:
    if stats.num_nonfinite:
        first = next(name for name, outcome in stats.outcomes.items() if outcome == "nonfinite")
        what = "the step" if stats.skipped else f"{stats.num_nonfinite} parameters"
        message = f"Muon skipped {what}: the gradient of {first} is not finite"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if stats.num_partial_grad:
        message = f"Muon skipped {stats.first_partial_grad}: only some ranks have its gradient"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
