"""Which of a Megatron model's parameters Muon takes, and how they lie across ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .._params import MatrixView, Param, Strategy
from .._placements import Replicate, Shard
from ..torch._sharding import Connection, Sharding
from ..torch._tensors import is_dtensor


@dataclass(frozen=True)
class Weight:
    """A matrix of the model."""

    name: str
    tensor: torch.Tensor
    partition_dim: int | None
    expert: bool
    # The rows of one query group in each of the fused projections, if it is split.
    qkv_rows: tuple[int, ...]


def find_weights(model_chunks: Sequence[Any], split_qkv: bool) -> list[Weight]:
    weights = []
    for index, chunk in enumerate(model_chunks):
        for name, tensor in chunk.named_parameters():
            if not _takes_muon(tensor):
                continue
            if is_dtensor(tensor) or getattr(tensor, "is_gtp_weight_remat", False):
                raise ValueError(
                    f"{name}: MeshMuon does not support Megatron's FSDP or GTP weight sharding"
                )
            dim = getattr(tensor, "partition_dim", -1)
            sharded = dim in (0, 1) and getattr(tensor, "tensor_model_parallel", True)
            named_expert = "experts" in name and "shared" not in name
            weights.append(
                Weight(
                    name=f"chunk{index}.{name}" if index else name,
                    tensor=tensor,
                    partition_dim=dim if sharded else None,
                    expert=getattr(tensor, "expert_tp", False) or named_expert,
                    qkv_rows=_qkv_rows(name, tensor, chunk) if split_qkv else (),
                )
            )
    return weights


def _takes_muon(tensor: torch.Tensor) -> bool:
    return (
        tensor.requires_grad
        and tensor.ndim == 2
        and getattr(tensor, "use_muon", True)
        and not getattr(tensor, "is_embedding_or_output_parameter", False)
    )


def _qkv_rows(name: str, tensor: torch.Tensor, chunk: Any) -> tuple[int, ...]:
    layout = getattr(tensor, "qkv_layout", None)
    rows = getattr(tensor, "qkv_split_shapes", None)
    if layout is not None:
        rows = None if layout.is_mla else layout.projection_split_shapes
    elif rows is None and (getattr(tensor, "is_qkv", False) or "linear_qkv.weight" in name):
        model = chunk.config
        queries = model.num_attention_heads // model.num_query_groups * model.kv_channels
        gate = [queries] if getattr(model, "attention_output_gate", False) else []
        rows = [queries, *gate, model.kv_channels, model.kv_channels]
    # As in Megatron, a shard that holds part of a query group is not split.
    return tuple(rows) if rows and tensor.shape[0] % sum(rows) == 0 else ()


class MegatronSharding(Sharding):
    """Tensor-parallel shards, and if `divides`, their data-parallel replicas. Collective."""

    def __init__(
        self, weights: Sequence[Weight], groups: Any, strategy: Strategy, divides: bool
    ) -> None:
        super().__init__()
        self._strategy = strategy
        # A 16-bit weight is stepped through its fp32 copy.
        self._weights = {id(weight.tensor): weight for weight in weights}
        self._weights |= {id(getattr(w.tensor, "main_param", w.tensor)): w for w in weights}
        self._tables = {False: _table(groups.tp, groups.dp_cp if divides else None)}
        if any(weight.expert for weight in weights):
            self._tables[True] = _table(groups.expt_tp, groups.expt_dp if divides else None)

    def ranks_of(self, tensor: torch.Tensor) -> tuple[int, ...]:
        table = self._tables[self._weights[id(tensor)].expert]
        return tuple(sorted(rank for replica in table for rank in replica))

    def place(self, tensor: torch.Tensor, param: Param, connection: Connection) -> Param:
        weight = self._weights[id(tensor)]
        table = self._tables[weight.expert]
        axes = {"dp": len(table), "tp": len(table[0])}
        shape, dim = list(tensor.shape), weight.partition_dim
        if dim is not None:
            shape[dim] *= axes["tp"]
        view = None
        if weight.qkv_rows:
            groups = shape[0] // sum(weight.qkv_rows)
            sections = [rows * groups for rows in weight.qkv_rows]
            view = MatrixView(sections=sections, query_groups=groups)
        return dataclasses.replace(
            param,
            name=weight.name,
            shape=shape,
            mesh=connection.arrange(axes, [[rank for replica in table for rank in replica]]),
            placements=[Replicate(), Replicate() if dim is None else Shard(dim)],
            view=view,
            strategy=self._strategy,
        )


def _table(tensor_group: Any, data_group: Any) -> list[list[int]]:
    """The global ranks of each replica's tensor-parallel group."""
    own = dist.get_process_group_ranks(tensor_group)
    if data_group is None:
        return [own]
    table: list[Any] = [None] * data_group.size()
    dist.all_gather_object(table, own, group=data_group)
    return table
