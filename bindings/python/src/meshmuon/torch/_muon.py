"""The drop-in for `torch.optim.Muon`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .._bucket_config import BucketConfig, OwnerPolicy
from .._groups import Coefficients
from .._params import MatrixView
from . import _routing
from ._fused import Split
from ._machine import Machine
from ._model_groups import given, routed
from ._optimizer import ShardedOptimizer
from ._settings import Settings
from ._sharding import Sharding
from ._torch_dialect import DIALECT


class Muon(ShardedOptimizer):
    """Muon, with the arguments, defaults and state of `torch.optim.Muon`, on any sharding.

    A group may also carry an `algorithm` of `meshmuon.Group` (with `beta2`, or `betas` if it has no
    matrices), `view`, `strategy`, `attention`, and `options`, a dict of other `Group` fields.
    `ns_coefficients` may be a table or its name. `preset_group` gives the keys of a preset.

    Args:
        process_group: Ranks that hold the same plain tensors and gradients, as under DDP. They
            divide the work. DTensors need none.
        views: For globs of the names of named parameters, their `MatrixView`s. Each view's
            parameters leave their group for a copy of it.
        max_grad_norm: Scales the gradients down to this global norm, without writing to them.
        buckets: `BucketConfig`s, whose patterns match the names of named parameters.
        timeout: Seconds to wait for another rank; ten minutes by default.
        state_dtype: The type of the moments. By default it is float32, except that a bfloat16
            matrix has a bfloat16 momentum while `momentum` is at most 0.95.
        master_weights: Keep an fp32 copy of each 16-bit parameter in the state.
        stochastic_rounding: Instead, round bfloat16 parameters at random, so that on average they
            take their whole update. The draws follow from `rounding_seed`, which state dicts keep.
        offload_state: On CUDA, keep the state in pinned host memory. Each step is then waited for.
        nonfinite: What an infinite or NaN gradient does: "skip_step", "skip_param" or "ignore".
        cuda_graph: On CUDA, insist that the step is captured once and then replayed, as it is
            wherever that is safe. `no_cuda_graph` forbids that.
        synchronize: On CUDA, wait for each step, so that there are `last_stats`.
        sharding: For a framework that shards plain tensors itself; see `Sharding`.
        machine: A dict of the options of `meshmuon.Mesh` that describe the machine, in place of
            what is found or assumed. It changes the plan, and on a GPU the rounding with it.
        precision, bucket_bytes, owner_policy, max_workspace_bytes, deterministic: As in
            `meshmuon.Optimizer`.

    Attributes:
        last_stats: What the last step did, for each set of ranks that shares parameters.
    """

    _dialect = DIALECT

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
        machine: Machine | None = None,
        stochastic_rounding: bool = False,
        rounding_seed: int = 0,
        offload_state: bool = False,
        no_cuda_graph: bool = False,
        max_grad_norm: float | None = None,
        views: Mapping[str, MatrixView] | None = None,
    ) -> None:
        settings = Settings.of(
            process_group=process_group,
            sharding=sharding,
            buckets=buckets,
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
            machine=machine,
            stochastic_rounding=stochastic_rounding,
            rounding_seed=rounding_seed,
            offload_state=offload_state,
            no_cuda_graph=no_cuda_graph,
            max_grad_norm=max_grad_norm,
            views=views,
        )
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
        super().__init__(params, defaults, settings)

    @classmethod
    def for_model(
        cls,
        model: torch.nn.Module,
        lr: float | torch.Tensor = 1e-3,
        *,
        adamw_lr: float | torch.Tensor | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float | None = None,
        adamw: str | Sequence[str] = (),
        views: Mapping[str, MatrixView] | None = None,
        split_fused: Split | None = None,
        adjust_lr_fn: str | None = "match_rms_adamw",
        matrices: Mapping[str, Any] | None = None,
        others: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Muon:
        """Muon for the hidden matrices, and AdamW for embeddings, the head, norms and biases.

        The default scale lets AdamW's `lr` and `weight_decay` be reused; norms and biases get no
        decay. Globs of names in `adamw` and `views` override the routing, which `routing()` shows,
        and `split_fused` is as in `route`. A frozen parameter trains once it is unfrozen.
        `matrices` and `others` are more keys for the groups of either kind, such as an `algorithm`.
        A DDP model's ranks divide the work. Other options are the constructor's.
        """
        routes = _routing.route_all(model, adamw=adamw, views=views, split_fused=split_fused)
        own = given(betas=betas, eps=adamw_eps, lr=adamw_lr, weight_decay=adamw_weight_decay)
        if "sharding" not in options:
            options.setdefault("process_group", _routing.replica_group(model))

        def make(groups: list[dict[str, Any]]) -> Muon:
            return cls(groups, lr, adjust_lr_fn=adjust_lr_fn, **options)

        return routed(make, routes, matrices or {}, {**own, **(others or {})}, split_fused)
