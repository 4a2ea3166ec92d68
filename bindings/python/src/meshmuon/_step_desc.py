"""The arguments of a step, as a `muon_step_desc`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._arrays import Arrays, stream_address
from ._borrowing import Borrower
from ._groups import Groups, GroupTable
from ._marshal import NONFINITE, assign, capi, new


def describe_step(
    borrower: Borrower,
    group_table: GroupTable,
    weights: Arrays | None,
    grads: Arrays | None,
    /,
    *,
    momenta: Arrays | None = None,
    variances: Arrays | None = None,
    masters: Arrays | None = None,
    updates: Arrays | None = None,
    logits: Arrays | None = None,
    lr: float | Sequence[float] | None = None,
    groups: Groups | None = None,
    loss_scale: float = 1.0,
    max_grad_norm: float | None = None,
    nonfinite: str | None = None,
    early: bool = False,
    stream: Any = None,
    graph: bool = False,
    timed: bool = False,
) -> tuple[Any, Any]:
    """The description, and the table that borrows its arrays. The keywords are public."""
    address = stream_address(stream)
    table = borrower.borrow_for_step(
        address,
        weights=weights,
        grads=grads,
        momenta=momenta,
        variances=variances,
        masters=masters,
        updates=updates,
        logits=logits,
    )
    desc = new(
        capi.muon_step_desc,
        tensors=table.tensors(),
        num_tensors=table.size(),
        loss_scale=loss_scale,
        max_grad_norm=0.0 if max_grad_norm is None else max_grad_norm,
        nonfinite=NONFINITE(nonfinite or ("skip_param" if early else "skip_step")),
        stream=address,
        flags=bool(early) * capi.MUON_STEP_EARLY
        | bool(graph) * capi.MUON_STEP_GRAPH
        | bool(timed) * capi.MUON_STEP_TIMED,
    )
    if lr is not None or groups is not None:
        assign(desc, groups=group_table.update(groups, lr), num_groups=len(group_table.groups))
    return desc, table


def describe_refusal(early: bool) -> Any:
    """A step that the library refuses, on this rank and so on all."""
    desc = new(capi.muon_step_desc, num_tensors=-1)
    if early:
        assign(desc, flags=capi.MUON_STEP_EARLY, nonfinite=capi.MUON_NONFINITE_SKIP_PARAM)
    return desc
