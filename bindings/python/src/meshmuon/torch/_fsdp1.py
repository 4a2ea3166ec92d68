"""Reads the flat parameters of `FullyShardedDataParallel`."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from ._pieces import Piece, cuts_of, start_of

WRAPPED = "_fsdp_wrapped_module"
FLAT_PARAM = "_flat_param"

# A module, and the name of one of its parameters.
Place = tuple[nn.Module, str]


def is_unit(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_flattened(param: Any) -> bool:
    return bool(getattr(param, "_fsdp_flattened", False))


def pieces_of(unit: Any) -> Iterator[tuple[Piece, list[Place]]]:
    """Each parameter that this unit has flattened, and everywhere that it was registered."""
    if (handle := unit._handle) is None:
        return
    flat = handle.flat_param
    part = math.prod(flat._sharded_size)
    if handle.uses_sharded_strategy:
        shards, replicas = handle.process_group, getattr(unit, "_inter_node_pg", None)
        rank, ranks = handle.rank, handle.world_size
    else:
        shards, replicas, rank, ranks = None, handle.process_group, 0, 1
    ends = itertools.accumulate(flat._numels_with_padding, initial=0)
    offsets = itertools.compress(ends, (not padding for padding in flat._is_padding_mask))

    for index, offset in enumerate(offsets):
        _check(flat, index)
        shape, info = tuple(flat._shapes[index]), flat._param_infos[index]
        cuts = cuts_of(offset, math.prod(shape), part, ranks)
        buffer, buffer_shape, start = flat, tuple(flat._sharded_size), start_of(offset, part, rank)
        if flat._params is not None:  # use_orig_params: each is a view, with a gradient of its own.
            buffer, start = flat._params[index], 0
            buffer_shape = shape if shards is None else (cuts[rank + 1] - cuts[rank],)
        piece = Piece(
            shape=shape,
            cuts=cuts,
            shards=shards,
            replicas=replicas,
            buffer=buffer,
            buffer_shape=buffer_shape,
            start=start,
            key=(id(flat), index),
        )
        ties = [
            (tie.module, tie.param_name)
            for tie in flat._shared_param_infos
            if tie.prim_module is info.module and tie.prim_param_name == info.param_name
        ]
        yield piece, [(info.module, info.param_name), *ties]


def name_in_unit(piece: Piece) -> str:
    """For a piece of a flat parameter, without `use_orig_params`."""
    flat: Any = piece.buffer
    key: Any = piece.key
    return str(flat._fqns[key[1]])


def _check(flat: Any, index: int) -> None:
    if flat._param_extensions[index] is not None:
        raise ValueError(
            f"{flat._fqns[index]}: FSDP1 has flattened one shard of a tensor-parallel weight, and "
            "Muon needs the whole matrix. Shard it with fully_shard instead"
        )
    if not flat._contiguities[index]:
        raise ValueError(
            f"{flat._fqns[index]}: it is not contiguous, as under channels_last, so FSDP1 has "
            "flattened it in another order than its shape's. Make it contiguous before wrapping"
        )
