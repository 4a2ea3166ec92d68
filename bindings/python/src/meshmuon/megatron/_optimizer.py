"""The optimizer that takes the place of Megatron's Muon, with the same groups and state dict."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._groups import Group
from .._params import MatrixView
from ..torch import Muon
from ..torch._dialect import Dialect, check_decay, check_not_negative
from ..torch._groups import ParamGroup, all_params
from ..torch._optimizer import ShardedOptimizer
from ..torch._settings import Settings
from . import _scaling
from ._layout import MegatronSharding, Weight, describe
from ._release_1 import without_former_keys
from ._scaling import Scaling
from ._settings import Request

_MOMENTUM, _MOMENT2 = "momentum_buffer", "moment2_buffer"
# The key of a group's momentum in the emerging-optimizers of Megatron 0.16.
_OLD_MOMENTUM = "momentum_beta"


class MegatronDialect(Dialect):
    """As in Megatron, a group holds only what a scheduler may change, and `base` has the rest."""

    def __init__(self, base: Group) -> None:
        self.base = base
        self.matrix_keys = self.elementwise_keys = {
            "momentum": _MOMENTUM,
            "neuron_variance" if base.algorithm == "normuon" else "variance": _MOMENT2,
        }
        self.step_key = "step"
        self.known_keys = ("momentum", "beta2", "eps")
        self.own_keys, self.remedies = {}, {}

    def algorithm(self, group: ParamGroup) -> str:
        return self.base.algorithm

    def rule(self, group: ParamGroup) -> Group:
        adaptive = (group["beta2"], group["eps"]) if self.base.algorithm != "muon" else None
        decays = (float(group["weight_decay"]), float(group["momentum"]))
        return _rule(self.base, *decays, adaptive, group.get("scaling"))

    def view(self, group: ParamGroup, shape: tuple[int, ...]) -> MatrixView | None:
        return None  # The sharding gives it, since it spans the shards.

    def check_values(self, group: ParamGroup) -> None:
        check_not_negative("muon_momentum", group["momentum"])
        if self.base.algorithm != "muon":
            check_decay("adaptive_muon_beta2", group["beta2"])
            check_not_negative("adaptive_muon_eps", group["eps"])

    def adopt(self, saved: ParamGroup) -> ParamGroup:
        group = without_former_keys(saved)
        if _OLD_MOMENTUM in group:
            group["momentum"] = group.pop(_OLD_MOMENTUM)
        return group

    def defaults_for(self, group: ParamGroup) -> ParamGroup:
        return {}

    def read_keys(self, group: ParamGroup) -> tuple[str, ...]:
        return tuple(self.known_keys)

    def is_own(self, saved: ParamGroup) -> bool:
        return False


class MegatronMuon(Muon):
    """Megatron may afterwards narrow the groups to this rank's share, and swap in fp32 copies."""

    _dialect: MegatronDialect  # type: ignore[assignment]

    def __init__(
        self,
        groups: list[ParamGroup],
        names: Mapping[torch.Tensor, str],
        request: Request,
        divides: bool,
        **options: Any,
    ) -> None:
        self._dialect = MegatronDialect(rule := request.rule())
        weights = [describe(names[tensor], tensor, request) for tensor in all_params(groups)]
        for weight in weights:
            _scaling.check(weight, rule)
        self._sharding = MegatronSharding(weights, request, divides)
        self._has_old_names = request.has_old_names
        self._parts: list[tuple[int, ParamGroup]] = []
        self._parted: list[list[torch.Tensor]] = []
        settings = Settings.of(sharding=self._sharding, precision=request.precision(), **options)
        ShardedOptimizer.__init__(self, groups, request.defaults(), settings)

    def init_state(self, config: Any = None) -> None:
        """Megatron calls this to have tensors that a checkpoint can be loaded into."""
        rule = self._dialect.base
        for tensor in all_params(self.param_groups):
            if not self.state[tensor]:
                weight = self._sharding.weight_of(tensor)
                shapes = {_MOMENTUM: tuple(tensor.shape)}
                if rule.algorithm != "muon":
                    shapes[_MOMENT2] = _scaling.moment_shape(weight, rule)
                device = "cpu" if self._settings.offload_state else tensor.device
                for key, shape in shapes.items():
                    self.state[tensor][key] = tensor.new_zeros(shape, device=device)

    def state_dict(self) -> dict[str, Any]:
        saved = self._converted(super().state_dict(), _scaling.to_megatron)
        for group in saved["param_groups"] if self._has_old_names else ():
            group[_OLD_MOMENTUM] = group["momentum"]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(self._converted(state_dict, _scaling.from_megatron))

    def _converted(
        self, saved: dict[str, Any], convert: Callable[[torch.Tensor, Weight, Group], torch.Tensor]
    ) -> dict[str, Any]:
        """With the second moments in other units."""
        rule, states = self._dialect.base, dict(saved["state"])
        keys, tensors = all_params(saved["param_groups"]), all_params(self.param_groups)
        if rule.algorithm == "muon" or len(keys) != len(tensors):
            return saved  # If the groups differ, the base class says how.
        for key, weight in zip(keys, self._sharding.weights_of(tensors), strict=True):
            if _MOMENT2 in states.get(key, ()):
                moment = convert(states[key][_MOMENT2], weight, rule)
                states[key] = {**states[key], _MOMENT2: moment}
        return {**saved, "state": states}

    def _groups(self) -> list[ParamGroup]:
        groups = self.param_groups
        members = [group["params"] for group in groups]
        if len(members) != len(self._parted) or not all(map(_same, members, self._parted)):
            self._parts, self._parted = self._divided(groups), list(map(list, members))
        return [{**groups[index], **part} for index, part in self._parts]

    def _divided(self, groups: list[ParamGroup]) -> list[tuple[int, ParamGroup]]:
        """Each group's named parameters, by their scaling.

        Experts come last, so that no two ranks take their sets of ranks in opposite orders.
        """
        parts: dict[tuple[bool, int, Scaling | None], ParamGroup] = {}
        for index, group in enumerate(groups):
            for tensor in group["params"]:
                weight = self._sharding.weight_of(tensor)
                scaling = _scaling.scaling_of(weight, self._dialect.base)
                empty: ParamGroup = {"params": [], "param_names": [], "scaling": scaling}
                part = parts.setdefault((weight.expert, index, scaling), empty)
                part["params"].append(tensor)
                part["param_names"].append(weight.name)
        return [(key[1], parts[key]) for key in sorted(parts, key=lambda key: key[0])]


def _same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


@functools.lru_cache(maxsize=1024)
def _rule(
    base: Group,
    weight_decay: float,
    momentum: float,
    adaptive: tuple[float, float] | None,
    scaling: Scaling | None,
) -> Group:
    rule = base.replace(weight_decay=weight_decay, momentum=momentum)
    if scaling is not None:
        rule = rule.replace(scale="none", scale_factor=scaling.factor)
    if adaptive is not None:
        divisor = 1.0 if scaling is None else scaling.eps_divisor
        rule = rule.replace(beta2=adaptive[0], variance_eps=adaptive[1] / divisor)
    return rule
