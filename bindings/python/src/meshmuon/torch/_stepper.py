"""Steps all of an optimizer's engines as one, and knows whether that left the state whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from .. import _turn
from .._errors import InvalidStateError
from .._optimizer_handle import Progress
from .._stats import StepStats
from .._warnings import warn
from ._batch import Batch
from ._dialect import Dialect
from ._engine import Engine
from ._groups import ParamGroup
from ._slots import States

_MIXED = (
    "the last step was cut short, so the weights and Muon's state mix two steps; load a checkpoint"
)
_NO_GRADIENT = (
    "Muon found no gradient at all. If the model was sharded after the optimizer was made, it has "
    "new parameters: make the optimizer afterwards"
)


class Stepper:
    """An exception may come at any line after a step, so what it did is read only when needed."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._latest: list[tuple[Engine, Sequence[int]]] = []
        # How the step ended that left the state half updated, if one did.
        self._cut: int | None = None
        self._idle_steps = 0

    def step(
        self,
        engines: Sequence[Engine],
        groups: Sequence[ParamGroup],
        states: States,
        logits: Mapping[torch.Tensor, torch.Tensor],
        reread: Sequence[Batch] | None,
        fresh: bool = False,
    ) -> list[StepStats]:
        """`reread` has each engine's tensors, if the step is like the last.

        `fresh` says that the states were made for this step, as if there were none.
        """
        try:
            rules, rates = self._dialect.hyperparameters(groups)
            # torch.distributed.checkpoint steps like this, with zero gradients, to get the state.
            probe = (fresh or not states) and not any(rates)
            batches = [
                engine.gather(states, logits, rules, reread[index] if reread else None)
                for index, engine in enumerate(engines)
            ]
            pairs = list(zip(engines, batches, strict=True))
            turns = [engine.turn(batch, rules, rates, probe=probe) for engine, batch in pairs]
        except Exception:
            _turn.refuse([engine.optimizer for engine in engines])
            raise
        self._latest = [(e, turn.progress) for e, turn in zip(engines, turns, strict=True)]
        _turn.take(turns)

        reported = []
        for turn, batch in zip(turns, batches, strict=True):
            if (stats := turn.stats()) is not None:
                reported.append(stats)
                if probe and stats.grad_norm == 0:
                    batch.uncount()
        for engine in engines:
            engine.optimizer._pass_on_warnings()
        at_work = sum(len(batch.written) for batch in batches)
        if batches and not at_work + sum(stats.num_partial_grad for stats in reported):
            self._idle_steps += 1
            if self._idle_steps.bit_count() == 1:
                warn(_NO_GRADIENT)
        return reported

    def settle(self) -> None:
        """Notes how the latest step ended. Raises if it has not, as a signal handler may find."""
        for engine, _ in self._latest:
            engine.optimizer._check_not_in_a_turn()
        ended = [(engine, progress[0]) for engine, progress in self._latest]
        done = Progress.DONE in [progress for _, progress in ended]
        if cut := [(engine, progress) for engine, progress in ended if progress > Progress.DONE]:
            if done or any(engine.wrote_in_part() for engine, _ in cut):
                self._cut = max(progress for _, progress in cut)
        elif done:
            self._cut = None
        if done or cut:  # Otherwise it may be about to start, under a signal handler.
            self._latest = []

    def check_whole(self) -> None:
        """A failed step has raised an error of its own, but an interrupted one has said nothing."""
        if self._cut == Progress.ABANDONED:
            raise InvalidStateError(f"{_MIXED}, after `close()`")
        if self._cut == Progress.FAILED:
            warn(_MIXED)

    def note_closed(self) -> None:
        """Loading through torch.distributed.checkpoint needs a state dict, whatever it holds."""
        self._latest = []
        if self._cut == Progress.ABANDONED:
            self._cut = Progress.FAILED
            warn(_MIXED)

    def note_loaded(self) -> None:
        self._cut = None
