"""Parameters, groups, the plan, the state and the workspace."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from . import _arrays, _turn
from ._algorithms import STATE_ROLES, StateInfo
from ._arrays import Arrays
from ._borrowing import Borrower, state_arrays
from ._bucket import Bucket
from ._bucket_config import BucketConfig, OwnerPolicy
from ._errors import InvalidArgumentError, InvalidStateError, MuonError
from ._groups import Group, Groups, GroupTable
from ._handle import Owner
from ._marshal import (
    OWNER_POLICIES,
    Arena,
    as_tuple,
    assign,
    capi,
    checked,
    dtype_value,
    new,
    read_numbers,
)
from ._mesh import Mesh
from ._optimizer_handle import OptimizerHandle
from ._params import Param
from ._plan import MatrixInfo, OptimizerInfo, ParamInfo, RankInfo
from ._stats import StepStats
from ._step import Step, begin_step
from ._step_desc import describe_step
from ._turn import Turn


class Optimizer(OptimizerHandle):
    """Muon, its variants and AdamW over arrays of any library, on one rank of a mesh.

    Creating it is collective over `mesh`, and every rank gives the same arguments. `precision` is
    that of Newton-Schulz. `bucket_bytes` and `owner_policy` shape the automatic buckets that are
    used unless `buckets` describes some. `deterministic` never chooses kernels by timing them.
    `max_workspace_bytes` caps the workspace, and with `caller_workspace` the caller lends it.
    `rounding_seed` is for parameters with `stochastic_rounding`.

    Wherever arrays are taken, they come as a list with an array or None for each parameter, or as a
    mapping from names or indices. They are used in place, and kept alive while borrowed.
    """

    def __init__(
        self,
        params: Iterable[Param],
        groups: Groups = (),
        *,
        mesh: Mesh | None = None,
        buckets: Iterable[BucketConfig] = (),
        precision: Any = None,
        bucket_bytes: int = 0,
        owner_policy: OwnerPolicy = "balanced",
        max_workspace_bytes: int = 0,
        caller_workspace: bool = False,
        deterministic: bool = False,
        rounding_seed: int = 0,
    ) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a meshmuon.Mesh, not {mesh!r}")
        # A copy shares the C handle, and so outlives the caller's `mesh.close()`.
        own = Mesh() if mesh is None else Mesh.__new__(Mesh)
        vars(own).update(vars(mesh or own))
        super().__init__(own)
        self._group_table = GroupTable(())
        self._steps: list[weakref.ref[Step]] = []  # Those from `begin`.

        def create(desc: Any) -> Owner:
            pointer = capi.muon_optimizer_create(self._mesh._handle, desc)
            return Owner(pointer, capi.muon_optimizer_destroy)

        arena = Arena()
        with self._sharing_errors(create, capi.muon_optimizer_desc, "num_params"):
            params, groups = list(params), as_tuple(groups) or (Group(),)
            desc = assign(
                self._describe(arena, params, groups, buckets),
                precision=dtype_value(precision),
                bucket_bytes=bucket_bytes,
                owner_policy=OWNER_POLICIES(owner_policy),
                max_workspace_bytes=max_workspace_bytes,
                rounding_seed=rounding_seed,
                flags=bool(caller_workspace) * capi.MUON_OPTIMIZER_CALLER_WORKSPACE
                | bool(deterministic) * capi.MUON_OPTIMIZER_DETERMINISTIC,
            )
        self._owner = self._mesh._collectively(lambda: create(desc))
        self._remember(params, groups)

    def extend(
        self, params: Iterable[Param], groups: Groups = (), *, buckets: Iterable[BucketConfig] = ()
    ) -> None:
        """Adds parameters, groups and buckets, and keeps the state. Collective.

        Group indices count the old groups first. Get the buckets, and set a workspace, again.
        """

        def extend(desc: Any) -> None:
            capi.muon_optimizer_extend(self._handle, desc)

        arena = Arena()
        with self._sharing_errors(extend, capi.muon_optimizer_desc, "num_params"):
            params, groups = list(params), as_tuple(groups)
            desc = self._describe(arena, params, groups, buckets)
        self._mesh._collectively(lambda: extend(desc))
        self._remember(params, groups)

    @property
    def param_names(self) -> tuple[str, ...]:
        """The parameters' names, in the order of their indices."""
        return self._borrower.names

    @property
    def groups(self) -> tuple[Group, ...]:
        """The groups as they were described. A step takes other values by `lr` or `groups`."""
        return self._group_table.groups

    # Steps

    def step(
        self, weights: Arrays | None = None, grads: Arrays | None = None, **options: Any
    ) -> StepStats:
        """Takes a whole step, with the arguments of `begin`, and waits for it. Collective.

        Ctrl-C takes effect when the step is done, or aborts it if a peer does not answer.
        """
        stats = self._take_turn(weights, grads, options, waits=True)
        assert stats is not None
        return stats

    def begin(
        self, weights: Arrays | None = None, grads: Arrays | None = None, **options: Any
    ) -> Step:
        """Starts a step and returns. Collective. A parameter without a gradient is skipped.

        More arrays: `updates`, which receive the amount to add instead of the weights; `logits` for
        QK-clip; and `state`, a dict of the caller's own state by the roles in `state_info`.
        `momenta`, `variances` and `masters` are short for three of its entries.

        Options, for this step only and alike on every rank:

        - `lr`: one learning rate, or one for each group. `groups`: every group's hyperparameters.
        - `loss_scale` divides the gradients, and `max_grad_norm` clips their global norm.
        - `nonfinite`: "skip_step" (the default), "skip_param" (the default if early) or "ignore".
        - `early`: buckets are handed over one by one, with `Step.submit`.
        - On CUDA: `stream`; `timed`; `graph`, to insist that the step is captured once and then
          replayed, as it is wherever that is safe; `no_graph`, to forbid that.
        """
        self._pass_on_warnings()  # Those of a step that nobody waited for.
        with self._sharing_step_errors(options):
            desc, table = self._describe_step(weights, grads, **options)
        return begin_step(self, desc, table, self._steps)

    def enqueue(
        self, weights: Arrays | None = None, grads: Arrays | None = None, **options: Any
    ) -> None:
        """Like `step`, but on CUDA it only queues the work on `stream`, which may be capturing.

        As with any kernel, arrays may be freed afterwards only in the order of that stream.
        """
        self._take_turn(weights, grads, options, waits=self._mesh.device == "cpu")

    def prepare_graph(
        self, weights: Arrays | None = None, grads: Arrays | None = None, **options: Any
    ) -> None:
        """Prepares a step for the caller's CUDA graph, or gives its next replay new values."""
        self._prepare_graph(*self._describe_step(weights, grads, **options))

    # State

    def state(self, param: str | int, role: str = "momentum") -> Any:
        """This rank's shard of state that the library allocated, to read or write between steps.

        It is a NumPy array, or in a GPU's memory an object with `__cuda_array_interface__`.
        bfloat16 comes as its bits in uint16, except in NumPy with ml_dtypes installed.
        """
        self._check_not_in_a_turn()
        steps = filter(None, (step() for step in self._steps))
        if self._mesh.device == "cpu" and any(step._is_running() for step in steps):
            raise InvalidStateError("a step is still running; wait for it before using the state")
        index, tensor = self._borrower.index(param), new(capi.muon_tensor)
        capi.muon_optimizer_get_state(self._handle, index, STATE_ROLES(role), tensor)
        device = "cpu" if index in self._borrower.offloaded else self._mesh.device
        return _arrays.lend_state(tensor, device, self._handle)

    @property
    def step_counts(self) -> tuple[int, ...]:
        """How often each parameter has been updated. Reading or setting it waits for the device."""
        arena = Arena()
        counts = arena.numbers("q", bytes(8 * len(self.param_names)))
        capi.muon_optimizer_get_step_counts(self._handle, counts, len(self.param_names))
        return read_numbers("q", counts, len(self.param_names))

    @step_counts.setter
    def step_counts(self, counts: Sequence[int]) -> None:
        arena = Arena()
        capi.muon_optimizer_set_step_counts(self._handle, arena.numbers("q", counts), len(counts))

    def set_workspace(self, workspace: Any) -> None:
        """Lends a dense array of at least `info.workspace_bytes`, aligned to 256 bytes."""
        if not hasattr(workspace, "nbytes"):
            workspace = memoryview(workspace)
        address = _arrays.workspace_address(workspace, self._mesh.device)
        capi.muon_optimizer_set_workspace(self._handle, address, workspace.nbytes)
        self._handle.borrowed[:] = [workspace]

    def save(
        self, path: str | os.PathLike[str], weights: Arrays | None = None, **state: Any
    ) -> None:
        """Saves the state, and any `weights`, to a folder that all ranks share. Collective.

        State that the caller owns is passed as to `begin`.
        """
        self._checkpoint(capi.muon_optimizer_save, path, weights, state, False)

    def load(
        self, path: str | os.PathLike[str], weights: Arrays | None = None, **state: Any
    ) -> None:
        """Loads what `save` wrote on any mesh, by name. A failure changes nothing. Collective."""
        self._checkpoint(capi.muon_optimizer_load, path, weights, state, True)

    # The plan

    @property
    def info(self) -> OptimizerInfo:
        """The totals."""
        info = new(capi.muon_optimizer_info)
        capi.muon_optimizer_get_info(self._handle, info)
        return OptimizerInfo._decode(info)

    def param_info(self, param: str | int) -> ParamInfo:
        """A parameter, by name or index."""
        info = new(capi.muon_param_info)
        capi.muon_optimizer_get_param_info(self._handle, self._borrower.index(param), info)
        return ParamInfo._decode(info)

    def state_info(self, param: str | int) -> tuple[StateInfo, ...]:
        """A parameter's state tensors: its algorithm's, and then any master weight."""
        index = self._borrower.index(param)
        info, state = new(capi.muon_param_info), new(capi.muon_state_info)
        capi.muon_optimizer_get_param_info(self._handle, index, info)
        states = []
        for number in range(info.num_states):
            capi.muon_optimizer_get_state_info(self._handle, index, number, state)
            states.append(StateInfo._decode(state))
        return tuple(states)

    def matrix_info(self, matrix: int) -> MatrixInfo:
        """A matrix, by an index from `ParamInfo.matrices`."""
        info = new(capi.muon_matrix_info)
        capi.muon_optimizer_get_matrix_info(self._handle, operator.index(matrix), info)
        return MatrixInfo._decode(info)

    def rank_info(self, rank: int) -> RankInfo:
        """The share of any rank of the mesh."""
        info = new(capi.muon_rank_info)
        capi.muon_optimizer_get_rank_info(self._handle, operator.index(rank), info)
        return RankInfo._decode(info)

    def plan(self) -> dict[str, Any]:
        """The whole plan: parameters, matrices, buckets and ranks."""
        return dict(json.loads(capi.muon_optimizer_get_plan_json(self._handle)))

    def buckets(self) -> list[Bucket]:
        """New handles to the buckets, in the order that they run."""
        return [Bucket(self, index) for index in range(self.info.num_buckets)]

    def close(self) -> None:
        super().close()
        self._mesh.close()

    # Whole steps

    def _take_turn(
        self, weights: Arrays | None, grads: Arrays | None, options: dict[str, Any], *, waits: bool
    ) -> StepStats | None:
        with self._sharing_step_errors(options):
            if options.get("early"):
                raise InvalidArgumentError("an early step is started with `begin`")
            desc, table = self._describe_step(weights, grads, **options)
        turn = Turn(self, desc, table, waits=waits)
        _turn.take([turn])
        stats = turn.stats()
        self._pass_on_warnings()
        return stats

    def _prepare_graph(self, desc: Any, _table: Any) -> None:
        capi.muon_optimizer_prepare_graph(self._handle, desc)
        self._pass_on_warnings()

    # Descriptions

    def _describe(
        self,
        arena: Arena,
        params: Sequence[Param],
        groups: Sequence[Group],
        buckets: Iterable[BucketConfig],
    ) -> Any:
        structs = arena.structs(capi.muon_param_desc, len(params))
        for param, struct in zip(checked(params, Param, "params"), structs, strict=True):
            try:
                param._encode(struct, arena, self._mesh)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{param.name}: {error}") from None
        configs = checked(as_tuple(buckets), BucketConfig, "buckets")
        return new(
            capi.muon_optimizer_desc,
            params=structs[0] if structs else None,
            num_params=len(params),
            groups=arena.encode(capi.muon_group_desc, checked(groups, Group, "groups")),
            num_groups=len(groups),
            buckets=arena.encode(capi.muon_bucket_desc, configs),
            num_buckets=len(configs),
        )

    def _remember(self, params: Sequence[Param], groups: Sequence[Group]) -> None:
        names = (*self.param_names, *(param.name for param in params))
        added = (i for i, param in enumerate(params, len(self.param_names)) if param.offload_state)
        self._borrower = Borrower(self._mesh.device, names, (*self._borrower.offloaded, *added))
        self._group_table = GroupTable((*self.groups, *groups))
        self._step_seconds = self.info.modelled_seconds
        self._pass_on_warnings()

    def _describe_step(
        self,
        weights: Arrays | None = None,
        grads: Arrays | None = None,
        _table: Any = None,
        **options: Any,
    ) -> tuple[Any, Any]:
        """Users' copies of examples/python/step_overhead.py call this, with these keywords."""
        return describe_step(self._borrower, self._group_table, weights, grads, _table, **options)

    def _checkpoint(
        self,
        function: Callable[[Any, Any], None],
        path: str | os.PathLike[str],
        weights: Arrays | None,
        state: Mapping[str, Any],
        written: bool,
    ) -> None:
        def call(desc: Any) -> None:
            function(self._handle, desc)

        arena = Arena()
        with self._sharing_errors(call, capi.muon_checkpoint_desc, "num_tensors"):
            arrays = {"weights": weights, **state_arrays(**state)}
            table = self._borrower.borrow(0, arrays, arrays if written else ())
            desc = new(
                capi.muon_checkpoint_desc,
                path=arena.text(os.fsencode(path)),
                tensors=table.tensors(),
                num_tensors=table.size(),
                flags=0 if weights is None else capi.MUON_CHECKPOINT_WEIGHTS,
            )
        self._mesh._collectively(lambda: call(desc))

    # Input that Python refuses never reaches the library, so the other ranks would wait for this
    # one until the timeout. These make the call anyway, with input that the library refuses.

    @contextlib.contextmanager
    def _sharing_errors(self, call: Callable[[Any], Any], kind: Any, count: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            with contextlib.suppress(MuonError):
                self._mesh._collectively(lambda: call(new(kind, **{count: -1})))
            raise

    @contextlib.contextmanager
    def _sharing_step_errors(self, options: Mapping[str, Any]) -> Iterator[None]:
        try:
            yield
        except Exception:
            _turn.refuse([self], early=bool(options.get("early")))
            raise
