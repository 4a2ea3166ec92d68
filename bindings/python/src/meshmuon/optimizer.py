"""Parameters, groups, the plan, the state and the workspace."""

from __future__ import annotations

import contextlib
import json
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from . import _arrays
from ._arrays import Arrays
from ._handle import Handle, Owner
from ._marshal import (
    NONFINITE,
    OWNER_POLICIES,
    Arena,
    Choices,
    as_tuple,
    assign,
    capi,
    checked,
    dtype_value,
    new,
    read_numbers,
)
from .bucket import Bucket
from .errors import MuonError
from .groups import Group, GroupTable
from .mesh import Mesh
from .params import BucketConfig, OwnerPolicy, Param
from .plan import MatrixInfo, OptimizerInfo, ParamInfo, RankInfo
from .step import Step, StepStats

Groups = Group | Sequence[Group]

_STATE_ROLES = Choices(
    "the state",
    {
        "momentum": capi.MUON_ROLE_MOMENTUM,
        "variance": capi.MUON_ROLE_VARIANCE,
        "master": capi.MUON_ROLE_MASTER,
    },
)
_ROLES = {
    "weights": capi.MUON_ROLE_WEIGHT,
    "grads": capi.MUON_ROLE_GRAD,
    "momenta": capi.MUON_ROLE_MOMENTUM,
    "variances": capi.MUON_ROLE_VARIANCE,
    "masters": capi.MUON_ROLE_MASTER,
    "updates": capi.MUON_ROLE_UPDATE,
    "logits": capi.MUON_ROLE_LOGITS,
    "full_weights": capi.MUON_ROLE_FULL_WEIGHT,
    "full_grads": capi.MUON_ROLE_FULL_GRAD,
}
_WRITTEN_BY_STEPS = frozenset({"weights", "momenta", "variances", "masters", "updates"})


class Optimizer(Handle):
    """Muon and AdamW over arrays of any library, on one rank of a mesh.

    Creating it is collective over `mesh`, and every rank gives the same arguments. `precision` is
    that of Newton-Schulz. `bucket_bytes` and `owner_policy` shape the automatic buckets that are
    used unless `buckets` describes some. `deterministic` never chooses kernels by timing them.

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
    ) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a meshmuon.Mesh, not {mesh!r}")
        # A copy shares the C handle, and so outlives the caller's `mesh.close()`.
        self._mesh = Mesh() if mesh is None else Mesh.__new__(Mesh)
        vars(self._mesh).update(vars(mesh or self._mesh))
        self.names: tuple[str, ...] = ()
        self.groups: tuple[Group, ...] = ()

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
                flags=bool(caller_workspace) * capi.MUON_OPTIMIZER_CALLER_WORKSPACE
                | bool(deterministic) * capi.MUON_OPTIMIZER_DETERMINISTIC,
            )
        self._owner = self._mesh._collectively(lambda: create(desc))
        self._remember(params, groups)

    def extend(
        self, params: Iterable[Param], groups: Groups = (), buckets: Iterable[BucketConfig] = ()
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

    # Steps

    def step(
        self, weights: Arrays | None = None, grads: Arrays | None = None, **options: Any
    ) -> StepStats:
        """Takes a whole step, with the arguments of `begin`, and waits for it. Collective.

        Ctrl-C finishes the step on a single rank, and aborts it on several.
        """
        with self.begin(weights, grads, **options) as step:
            return step.wait()

    def begin(
        self, weights: Arrays | None = None, grads: Arrays | None = None, **options: Any
    ) -> Step:
        """Starts a step and returns. Collective. A parameter without a gradient is skipped.

        More arrays: `momenta`, `variances` and `masters` for state that the caller owns; `updates`,
        which receive the amount to add instead of the weights; and `logits` for QK-clip.

        Options, for this step only and alike on every rank:

        - `lr`: one learning rate, or one for each group. `groups`: every group's hyperparameters.
        - `loss_scale` divides the gradients, and `max_grad_norm` clips their global norm.
        - `nonfinite`: "skip_step" (the default), "skip_param" (the default if early) or "ignore".
        - `early`: buckets are handed over one by one, with `Step.submit`.
        - On CUDA: `stream`; `graph`, to capture the step once and replay it; `timed`.
        """
        with self._sharing_step_errors(options):
            desc, table = self._describe_step(weights, grads, **options)
        return Step(self, desc, table)

    def enqueue(
        self, weights: Arrays | None = None, grads: Arrays | None = None, **options: Any
    ) -> None:
        """Like `step`, but on CUDA it only queues the work on `stream`, which may be capturing.

        As with any kernel, arrays may be freed afterwards only in the order of that stream.
        """
        with self._sharing_step_errors(options):
            desc, _table = self._describe_step(weights, grads, **options)
        capi.muon_optimizer_step(self._handle, desc, None)

    def prepare_graph(
        self, weights: Arrays | None = None, grads: Arrays | None = None, **options: Any
    ) -> None:
        """Prepares a step for the caller's CUDA graph, or gives its next replay new values."""
        desc, _table = self._describe_step(weights, grads, **options)
        capi.muon_optimizer_prepare_graph(self._handle, desc)

    def refuse_step(self, **options: Any) -> None:
        """Takes this rank's turn in a step by refusing it, so that its peers raise and don't wait.

        It is for a caller that finds its own input bad. Nothing changes on any rank.
        """
        if self._mesh.size == 1:
            return
        desc = new(capi.muon_step_desc, num_tensors=-1)
        if options.get("early"):
            assign(desc, flags=capi.MUON_STEP_EARLY, nonfinite=capi.MUON_NONFINITE_SKIP_PARAM)
        with contextlib.suppress(MuonError):
            stats = new(capi.muon_step_stats)
            self._mesh._collectively(lambda: capi.muon_optimizer_step(self._handle, desc, stats))

    # State

    def state(
        self, param: str | int, which: Literal["momentum", "variance", "master"] = "momentum"
    ) -> Any:
        """This rank's shard of state that the library allocated, to read or write between steps.

        It is a NumPy array, or on a GPU an object with `__cuda_array_interface__`. bfloat16 comes
        as its bits in uint16, except on the CPU with ml_dtypes installed.
        """
        tensor = new(capi.muon_tensor)
        capi.muon_optimizer_get_state(self._handle, self._index(param), _STATE_ROLES(which), tensor)
        return _arrays.lend_state(tensor, self._mesh.device, self._handle)

    @property
    def step_counts(self) -> tuple[int, ...]:
        """How often each parameter has been updated. Reading or setting it waits for the device."""
        arena = Arena()
        counts = arena.numbers("q", bytes(8 * len(self.names)))
        capi.muon_optimizer_get_step_counts(self._handle, counts, len(self.names))
        return read_numbers("q", counts, len(self.names))

    @step_counts.setter
    def step_counts(self, counts: Sequence[int]) -> None:
        arena = Arena()
        capi.muon_optimizer_set_step_counts(self._handle, arena.numbers("q", counts), len(counts))

    def set_workspace(self, workspace: Any) -> None:
        """Lends a dense array of at least `info.workspace_bytes`, aligned to 256 bytes."""
        if hasattr(workspace, "data_ptr"):
            place, address = str(workspace.device), workspace.data_ptr()
            usable = workspace.is_contiguous()
        elif hasattr(workspace, "__cuda_array_interface__"):
            interface = workspace.__cuda_array_interface__
            place, address = f"cuda:{_arrays.cuda_index(workspace)}", interface["data"][0]
            usable = interface.get("strides") is None
        else:
            workspace = np.asarray(memoryview(workspace))
            place, address = "cpu", workspace.ctypes.data
            usable = workspace.flags.c_contiguous and workspace.flags.writeable
        if place != self._mesh.device or not usable:
            raise ValueError(f"the workspace must be dense, writable and on {self._mesh.device}")
        capi.muon_optimizer_set_workspace(self._handle, address, workspace.nbytes)
        self._handle.borrowed[:] = [workspace]

    def save(
        self, path: str | os.PathLike[str], weights: Arrays | None = None, **state: Arrays | None
    ) -> None:
        """Saves the state, and any `weights`, to a folder that all ranks share. Collective.

        State that the caller owns is passed as `momenta`, `variances` and `masters`.
        """
        self._checkpoint(capi.muon_optimizer_save, path, {"weights": weights, **state}, ())

    def load(
        self, path: str | os.PathLike[str], weights: Arrays | None = None, **state: Arrays | None
    ) -> None:
        """Loads what `save` wrote on any mesh, by name. A failure changes nothing. Collective."""
        self._checkpoint(capi.muon_optimizer_load, path, {"weights": weights, **state}, _ROLES)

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
        capi.muon_optimizer_get_param_info(self._handle, self._index(param), info)
        return ParamInfo._decode(info)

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
        self.names += tuple(param.name for param in params)
        self.groups += tuple(groups)
        self._indices = {name: index for index, name in enumerate(self.names)}
        self._group_table = GroupTable(self.groups)

    def _index(self, param: str | int) -> int:
        if isinstance(param, str):
            if param not in self._indices:
                raise KeyError(f"the optimizer has no parameter named {param!r}")
            return self._indices[param]
        if not 0 <= operator.index(param) < len(self.names):
            raise IndexError(f"there is no parameter {param}: the optimizer has {len(self.names)}")
        return operator.index(param)

    def _listed(self, what: str, arrays: Arrays) -> Sequence[Any]:
        if isinstance(arrays, Mapping):
            listed = [None] * len(self.names)
            for param, array in arrays.items():
                listed[self._index(param)] = array
            return listed
        if not isinstance(arrays, (list, tuple)):
            raise TypeError(f"{what} must be a list or a dict of arrays, not a {type(arrays)}")
        if len(arrays) != len(self.names):
            raise ValueError(
                f"{what} has {len(arrays)} entries, but the optimizer has {len(self.names)} "
                "parameters; give None for one that has none"
            )
        return arrays

    def _borrow(
        self, stream: int, arrays: Mapping[str, Arrays | None], written: Collection[str]
    ) -> Any:
        table = _arrays.new_table(self._mesh.device, self.names, stream)
        for what, given in arrays.items():
            if what not in _ROLES:
                raise TypeError(f"unexpected keyword argument {what!r}")
            if given is not None:
                table.add_all(_ROLES[what], self._listed(what, given), what in written)
        return table

    def _borrow_for_step(
        self, stream: int, weights: Arrays | None, grads: Arrays | None, **others: Arrays | None
    ) -> Any:
        updates = others.get("updates")
        if weights is None or updates is None:
            arrays = {"weights": weights, "grads": grads, **others}
            return self._borrow(stream, arrays, _WRITTEN_BY_STEPS)
        # A weight that has an update array is only read.
        table = self._borrow(stream, {"grads": grads, **others}, _WRITTEN_BY_STEPS)
        pairs = zip(self._listed("weights", weights), self._listed("updates", updates), strict=True)
        for index, (weight, update) in enumerate(pairs):
            table.add(index, capi.MUON_ROLE_WEIGHT, weight, update is None)
        return table

    def _describe_step(
        self,
        weights: Arrays | None,
        grads: Arrays | None,
        *,
        lr: float | Sequence[float] | None = None,
        groups: Groups | None = None,
        loss_scale: float = 0.0,
        max_grad_norm: float = 0.0,
        nonfinite: str | None = None,
        early: bool = False,
        stream: Any = None,
        graph: bool = False,
        timed: bool = False,
        **others: Arrays | None,
    ) -> tuple[Any, Any]:
        address = _arrays.stream_address(stream)
        table = self._borrow_for_step(address, weights, grads, **others)
        desc = new(
            capi.muon_step_desc,
            tensors=table.tensors(),
            num_tensors=table.size(),
            loss_scale=loss_scale,
            max_grad_norm=max_grad_norm,
            nonfinite=NONFINITE(nonfinite or ("skip_param" if early else "skip_step")),
            stream=address,
            flags=bool(early) * capi.MUON_STEP_EARLY
            | bool(graph) * capi.MUON_STEP_GRAPH
            | bool(timed) * capi.MUON_STEP_TIMED,
        )
        if lr is not None or groups is not None:
            count = len(self.groups)
            groups = self.groups if groups is None else as_tuple(groups)
            rates: Any = lr if lr is None or np.ndim(lr) else [lr] * count
            for what, given in (("groups", groups), ("lr", rates)):
                if given is not None and len(given) != count:
                    raise ValueError(f"{what} has {len(given)} entries for {count} groups")
            assign(desc, groups=self._group_table.update(groups, rates), num_groups=count)
        return desc, table

    def _checkpoint(
        self,
        function: Callable[[Any, Any], None],
        path: str | os.PathLike[str],
        arrays: Mapping[str, Arrays | None],
        written: Collection[str],
    ) -> None:
        def call(desc: Any) -> None:
            function(self._handle, desc)

        arena = Arena()
        with self._sharing_errors(call, capi.muon_checkpoint_desc, "num_tensors"):
            table = self._borrow(0, arrays, written)
            desc = new(
                capi.muon_checkpoint_desc,
                path=arena.text(os.fsencode(path)),
                tensors=table.tensors(),
                num_tensors=table.size(),
                flags=0 if arrays["weights"] is None else capi.MUON_CHECKPOINT_WEIGHTS,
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
            self.refuse_step(**options)
            raise
