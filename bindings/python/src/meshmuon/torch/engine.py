"""One optimizer of the library, over the tensors that some ranks step together on one device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from ..groups import Group
from ..optimizer import Optimizer
from ..params import BucketConfig, Param
from ..step import StepStats
from . import tensors
from .sharding import Ranks, Sharding

States = MutableMapping[torch.Tensor, dict[str, Any]]

MASTER_KEY = "master_weight"
_MUON_KEYS = {"momenta": "momentum_buffer"}
_ADAMW_KEYS = {"momenta": "exp_avg", "variances": "exp_avg_sq"}
STATE_KEYS = (*_MUON_KEYS.values(), *_ADAMW_KEYS.values(), MASTER_KEY)
_WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Settings:
    """The options of `Muon` that are not hyperparameters."""

    sharding: Sharding
    buckets: tuple[BucketConfig, ...]
    timeout: float | None
    state_dtype: torch.dtype | None
    master_weights: bool
    nonfinite: str
    cuda_graph: bool
    synchronize: bool
    plan: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Slot:
    """A parameter, its description, and the keys of its state by the argument that takes each."""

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
    """What a step borrows, and the tensors that it will write."""

    arrays: dict[str, list[Any]]
    written: list[torch.Tensor]


class Engine:
    """Creating one is collective over `ranks`. It keeps no pointer from one step to the next."""

    def __init__(
        self,
        slots: Sequence[Slot],
        rules: Sequence[Group],
        ranks: Ranks,
        device: torch.device,
        settings: Settings,
    ) -> None:
        self._slots = slots
        self._mesh = ranks.mesh
        self._device = device
        self._settings = settings
        self._roles = sorted({role for slot in slots for role in slot.keys})
        # A generator, so that the other ranks hear of an error in it.
        params = (_placed(slot, ranks, settings.sharding) for slot in slots)
        buckets = _buckets_among(settings.buckets, [slot.param.name for slot in slots])
        self.optimizer = Optimizer(
            params, rules, mesh=ranks.mesh, buckets=buckets, caller_workspace=True, **settings.plan
        )
        self._counts = StepCounts(self.optimizer, slots)
        self._has_workspace = False

    def gather(self, states: States, logits: Mapping[torch.Tensor, torch.Tensor]) -> Batch:
        """Finds this step's tensors, and makes any state that is missing."""
        if not self._has_workspace:
            self._lend_workspace()
        count = len(self._slots)
        arrays: dict[str, list[Any]] = {
            role: [None] * count for role in ("weights", "grads", *self._roles)
        }
        weights, grads = arrays["weights"], arrays["grads"]
        written: list[torch.Tensor] = []
        local, local_grad = tensors.local, tensors.local_grad
        for index, slot in enumerate(self._slots):
            tensor = slot.tensor
            grad = tensor.grad
            if grad is None and not tensor.requires_grad:
                continue
            try:
                state = states[tensor]
                for role, key in slot.keys.items():
                    if key not in state:
                        state[key] = tensors.zeros_like(tensor, self._state_dtype(tensor, key))
                    arrays[role][index] = to_dlpack(local(state[key]))
                weight = local(tensor)
                weights[index] = to_dlpack(weight)
                if grad is not None:
                    grads[index] = to_dlpack(local_grad(tensor, grad))
                    written += (tensor,) if weight is tensor else (tensor, weight)
            except (TypeError, ValueError, RuntimeError, BufferError) as error:
                error.args = (f"{slot.param.name}: {error}",)
                raise
        if logits:
            given = (logits.get(slot.tensor) for slot in self._slots)
            arrays["logits"] = [
                None if value is None else to_dlpack(value.detach().float().contiguous())
                for value in given
            ]
        self._counts.adopt(states)
        return Batch(arrays, written)

    def step(
        self, batch: Batch, rules: Sequence[Group], rates: Sequence[float], *, probe: bool
    ) -> StepStats | None:
        """`probe` marks a first step at a learning rate of 0, which may only be after the state."""
        threads = torch.get_num_threads()
        if threads != self._mesh.num_threads:
            self._mesh.num_threads = threads
        options = self._options(batch, rules, rates)
        try:
            if self._device.type == "cuda" and not (probe or self._settings.synchronize):
                self.optimizer.enqueue(**options)
                self._counts.assume_updated(batch.arrays["grads"])
                return None
            if probe and options["nonfinite"] == "ignore":
                options["nonfinite"] = "skip_param"  # The guard is what measures the norm.
            stats = self.optimizer.step(**options)
        finally:
            torch.autograd.graph.increment_version(batch.written)
        if probe and stats.grad_norm == 0:
            self._counts.undo()
        self._counts.refresh()
        return stats

    def stage(self, batch: Batch, rules: Sequence[Group], rates: Sequence[float]) -> None:
        self.optimizer.stage(**{**self._options(batch, rules, rates), "graph": False})

    def refresh_counts(self, states: States) -> None:
        """Brings each state's "step" up to date. On CUDA it waits for the device."""
        self._counts.adopt(states)
        self._counts.refresh()

    def _options(
        self, batch: Batch, rules: Sequence[Group], rates: Sequence[float]
    ) -> dict[str, Any]:
        options: dict[str, Any] = {**batch.arrays, "groups": rules, "lr": rates}
        options["nonfinite"] = self._settings.nonfinite
        if self._device.type == "cuda":
            options["stream"] = torch.cuda.current_stream(self._device).cuda_stream
            options["graph"] = self._settings.cuda_graph
        return options

    def _state_dtype(self, tensor: torch.Tensor, key: str) -> torch.dtype:
        if tensor.dtype not in tensors.DTYPES:
            raise TypeError(f"it is {tensor.dtype}; use float32, bfloat16 or float16")
        return torch.float32 if key == MASTER_KEY else self._settings.state_dtype or tensor.dtype

    def _lend_workspace(self) -> None:
        """It comes from PyTorch, whose cache may hold all the device's memory by the first step."""
        size = self.optimizer.info.workspace_bytes
        memory = torch.empty(size + _WORKSPACE_ALIGNMENT, dtype=torch.uint8, device=self._device)
        self.optimizer.set_workspace(memory[-memory.data_ptr() % _WORKSPACE_ALIGNMENT :])
        self._has_workspace = True


class StepCounts:
    """Mirrors the library's step counts in each state's "step", and follows the user's changes.

    The "step" tensors are views of one array, so keeping them current costs one copy.
    """

    def __init__(self, optimizer: Optimizer, slots: Sequence[Slot]) -> None:
        self._optimizer = optimizer
        self._known = np.zeros(len(slots), np.int64)
        self._shown = np.zeros(len(slots), np.float32)
        views = torch.from_numpy(self._shown)
        self._counted = [
            (index, slot.tensor, views[index]) for index, slot in enumerate(slots) if slot.counted
        ]

    def adopt(self, states: States) -> None:
        for index, tensor, view in self._counted:
            state = states.get(tensor)
            if state and state.get("step") is not view:
                self._shown[index] = float(state.get("step", 0))
                state["step"] = view
        changed = self._shown != self._known.astype(np.float32)
        if changed.any():
            self._known = np.where(changed, self._shown.astype(np.int64), self._read())
            self.undo()

    def undo(self) -> None:
        self._optimizer.step_counts = self._known.tolist()

    def refresh(self) -> None:
        if self._counted:
            self._shown[:] = self._known = self._read()

    def assume_updated(self, grads: Sequence[Any]) -> None:
        """Asking a GPU whether it skipped the step would wait for it."""
        if self._counted:
            self._shown[:] = self._known = self._known + [grad is not None for grad in grads]

    def _read(self) -> np.ndarray:
        return np.array(self._optimizer.step_counts, np.int64)


def _placed(slot: Slot, ranks: Ranks, sharding: Sharding) -> Param:
    try:
        return sharding.place(slot.tensor, slot.param, ranks)
    except ValueError as error:
        raise ValueError(f"{slot.param.name}: {error}") from error


def matcher(names: Iterable[str]) -> Callable[[str], bool]:
    """Tells whether a glob matches any of these names."""
    listed = list(names)
    return lambda pattern: any(fnmatchcase(name, pattern) for name in listed)


def _buckets_among(buckets: Sequence[BucketConfig], names: Sequence[str]) -> list[BucketConfig]:
    """The buckets without the patterns that are meant for other engines."""
    matches = matcher(names)
    kept = []
    for bucket in buckets:
        if patterns := list(filter(matches, bucket.patterns)):
            owners = {key: rank for key, rank in (bucket.owners or {}).items() if key in patterns}
            kept.append(dataclasses.replace(bucket, patterns=patterns, owners=owners))
    return kept
