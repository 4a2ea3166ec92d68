"""One optimizer of the library, over the tensors that some ranks step together on one device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch

from .._bucket_config import BucketConfig
from .._groups import Group
from .._optimizer import Optimizer
from .._params import Param
from .._step import StepStats
from ._batch import Batch, Gatherer, Slot, States
from ._settings import Settings
from ._sharding import Connection, Sharding
from ._tensors import naming

_WORKSPACE_ALIGNMENT = 256


class Engine:
    """Creating one is collective. It keeps no pointer from one step to the next."""

    def __init__(
        self,
        slots: Sequence[Slot],
        rules: Sequence[Group],
        connection: Connection,
        device: torch.device,
        settings: Settings,
    ) -> None:
        self._gatherer = Gatherer(slots, settings.state_dtype)
        self._mesh = connection.mesh
        self._device = device
        self._settings = settings
        # A generator, so that the other ranks hear of an error in it.
        params = (_placed(slot, connection, settings.sharding) for slot in slots)
        buckets = _buckets_among(settings.buckets, [slot.param.name for slot in slots])
        if not connection.ranks:  # Tensors of this rank alone have no axes and no owners.
            buckets = [dataclasses.replace(bucket, axes=(), owners=None) for bucket in buckets]
        self.optimizer = Optimizer(
            params,
            rules,
            mesh=connection.mesh,
            buckets=buckets,
            caller_workspace=True,
            precision=settings.precision,
            bucket_bytes=settings.bucket_bytes,
            owner_policy=settings.owner_policy,
            max_workspace_bytes=settings.max_workspace_bytes,
            deterministic=settings.deterministic,
        )
        self._counts = StepCounts(self.optimizer, slots)
        self._has_workspace = False

    def gather(self, states: States, logits: Mapping[torch.Tensor, torch.Tensor]) -> Batch:
        """Finds this step's tensors, and makes any state that is missing."""
        if not self._has_workspace:
            self._lend_workspace()
        batch = self._gatherer.gather(states, logits)
        self._counts.adopt(states)
        return batch

    def step(
        self, batch: Batch, rules: Sequence[Group], rates: Sequence[float], *, probe: bool
    ) -> StepStats | None:
        """`probe` marks a first step at a learning rate of 0, which may only be after the state."""
        self._mesh.num_threads = torch.get_num_threads()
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

    def prepare_graph(self, batch: Batch, rules: Sequence[Group], rates: Sequence[float]) -> None:
        self.optimizer.prepare_graph(**{**self._options(batch, rules, rates), "graph": False})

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
        changed = self._shown != self._known.astype(np.float32)
        for index, tensor, view in self._counted:
            state = states.get(tensor)
            if state and state.get("step") is not view:
                self._shown[index] = float(state.get("step", 0))
                state["step"] = view
                # Even if it equals the mirror: a failed step or a replayed graph outruns that.
                changed[index] = True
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


def _placed(slot: Slot, connection: Connection, sharding: Sharding) -> Param:
    with naming(slot.param.name):
        return sharding.place(slot.tensor, slot.param, connection)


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
