"""One optimizer of the library, over the tensors that some ranks step together on one device."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._bucket_config import BucketConfig
from .._errors import MuonError
from .._groups import Group
from .._optimizer import Optimizer
from .._params import Param
from .._turn import Turn
from . import _homes
from ._batch import Batch, Gatherer
from ._counts import StepCounts
from ._dialect import Dialect
from ._globs import Names
from ._settings import Settings
from ._sharding import Connection, Sharding
from ._slots import Slot, States
from ._tensors import naming

_WORKSPACE_ALIGNMENT = 256


class Engine:
    """Creating one is collective. It keeps no pointer from one step to the next."""

    def __init__(
        self,
        members: Sequence[tuple[torch.Tensor, Param]],
        rules: Sequence[Group],
        connection: Connection,
        device: torch.device,
        dialect: Dialect,
        settings: Settings,
        rounding_seed: int,
    ) -> None:
        self._mesh = connection.mesh
        self._device = device
        self._settings = settings
        # A generator, so that the other ranks hear of an error in it.
        params = (_placed(*member, connection, settings.sharding) for member in members)
        buckets = _buckets_among(settings.buckets, Names(param.name for _, param in members))
        if not connection.ranks:  # Tensors of this rank alone have no axes and no owners.
            buckets = [dataclasses.replace(bucket, axes=(), owners=None) for bucket in buckets]
        # NCCL cannot capture transfers from PyTorch's expandable segments, so it gets the library's
        # own memory. That and NCCL's buffers must come from what PyTorch's cache gives back.
        self._has_workspace = device.type == "cuda" and len(connection.ranks) > 1
        if self._has_workspace:
            torch.cuda.empty_cache()
        self.optimizer = Optimizer(
            params,
            rules,
            mesh=connection.mesh,
            buckets=buckets,
            caller_workspace=not self._has_workspace,
            precision=settings.precision,
            bucket_bytes=settings.bucket_bytes,
            owner_policy=settings.owner_policy,
            max_workspace_bytes=settings.max_workspace_bytes,
            deterministic=settings.deterministic,
            rounding_seed=rounding_seed,
        )
        slots = [
            Slot.make(tensor, param, rules[param.group], dialect, self.optimizer, index)
            for index, (tensor, param) in enumerate(members)
        ]
        self._pinned = _homes.pins(device, settings.offload_state)
        self._params = [slot.tensor for slot in slots]
        self.counts = StepCounts(self.optimizer, slots, dialect.step_key)
        self._gatherer = Gatherer(
            slots, dialect, settings.state_dtype, self.counts, self.optimizer._borrower
        )

    def reread(self, states: States) -> Batch | None:
        """This step's tensors, if it is like the last one that was gathered."""
        return self._gatherer.reread(states, self._stream())

    def gather(
        self,
        states: States,
        logits: Mapping[torch.Tensor, torch.Tensor],
        rules: Sequence[Group] = (),
        reread: Batch | None = None,
    ) -> Batch:
        """Finds this step's tensors, unless `reread` will do, and makes any missing state.

        Users' copies of examples/python/step_overhead.py give only the first two arguments.
        """
        if not self._has_workspace:
            self._lend_workspace()
        rules = rules or self.optimizer.groups
        return self._gatherer.gather(states, rules, logits, self._stream(), reread)

    def turn(
        self, batch: Batch, rules: Sequence[Group], rates: Sequence[float], *, probe: bool
    ) -> Turn:
        """`probe` marks a first step at a learning rate of 0, which may only be after the state."""
        self._mesh.num_threads = torch.get_num_threads()
        options = self._options(rules, rates)
        if probe and options["nonfinite"] == "ignore":
            options["nonfinite"] = "skip_param"  # The guard is what measures the norm.
        desc, table = self.optimizer._describe_step(**batch.arrays, **options)
        # Beforehand, since nothing is sure to run afterwards.
        torch.autograd.graph.increment_version(batch.written)
        waits = self._device.type != "cuda" or probe or self._settings.synchronize
        # PyTorch orders nothing on the host after a kernel, not even the reuse of pinned memory.
        waits = waits or (self._pinned and not torch.cuda.is_current_stream_capturing())
        return Turn(self.optimizer, desc, table, waits=waits, counters=batch.counters)

    def prepare_graph(self, batch: Batch, rules: Sequence[Group], rates: Sequence[float]) -> None:
        options = {**self._options(rules, rates), "graph": False}
        self.optimizer._prepare_graph(*self.optimizer._describe_step(**batch.arrays, **options))

    def refresh_counts(self, states: States) -> None:
        """Brings each state's "step" up to date. On CUDA it waits for the device."""
        self.wait_for_state()
        self.counts.refresh([states.get(param, {}) for param in self._params])

    def wait_for_state(self) -> None:
        """Lets the host use state in its own memory, which the caller's graph may still write."""
        if self._pinned and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def wrote_in_part(self) -> bool:
        """Whether a step that did not end had got past the ranks' vote. A GPU is not waited for."""
        try:
            return self._device.type == "cpu" and self.counts.were_outrun()
        except MuonError:
            return True

    def _stream(self) -> int:
        is_cuda = self._device.type == "cuda"
        return torch.cuda.current_stream(self._device).cuda_stream if is_cuda else 0

    def _options(self, rules: Sequence[Group], rates: Sequence[float]) -> dict[str, Any]:
        options: dict[str, Any] = {"groups": rules, "lr": rates}
        options["nonfinite"] = self._settings.nonfinite
        options["max_grad_norm"] = self._settings.max_grad_norm
        if self._device.type == "cuda":
            options["stream"] = self._stream()
            options["graph"] = self._settings.cuda_graph
            options["no_graph"] = self._settings.no_cuda_graph
        return options

    def _lend_workspace(self) -> None:
        """It comes from PyTorch, whose cache may hold all the device's memory by the first step."""
        size = self.optimizer.info.workspace_bytes
        memory = torch.empty(size + _WORKSPACE_ALIGNMENT, dtype=torch.uint8, device=self._device)
        self.optimizer.set_workspace(memory[-memory.data_ptr() % _WORKSPACE_ALIGNMENT :])
        self._has_workspace = True


def _placed(
    tensor: torch.Tensor, param: Param, connection: Connection, sharding: Sharding
) -> Param:
    with naming(param.name):
        return sharding.place(tensor, param, connection)


def _buckets_among(buckets: Sequence[BucketConfig], names: Names) -> list[BucketConfig]:
    """The buckets without the patterns that are meant for other engines."""
    kept = []
    for bucket in buckets:
        if patterns := list(filter(names.matching, bucket.patterns)):
            given = bucket.owners or {}
            owners = {pattern: given[pattern] for pattern in patterns if pattern in given}
            kept.append(dataclasses.replace(bucket, patterns=patterns, owners=owners))
    return kept
