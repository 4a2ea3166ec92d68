"""Brings whole matrices to devices, orthogonalises them there, and puts the results back."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from ._kernel import NewtonSchulz, is_traced
from ._layout import Layout

# An array of shape [matrices, *matrix axes] to another.
StackFunction = Callable[[jax.Array], jax.Array]


def orthogonalize(
    leaves: Sequence[jax.Array], layouts: Sequence[Layout], kernel: NewtonSchulz, all_to_all: bool
) -> list[jax.Array]:
    members = collections.defaultdict(list)
    for index, layout in enumerate(layouts):
        if leaves[index].size > 0:
            members[layout].append(index)
    results = list(leaves)
    for layout, indices in members.items():
        alike = [leaves[index] for index in indices]
        if layout.sharding is None:
            alike = _stacked(alike, layout, _whole(layout, kernel))
        else:
            alike = _on_mesh(alike, layout, kernel, all_to_all)
        for index, result in zip(indices, alike, strict=True):
            results[index] = result
    return results


def _stacked(leaves: list[jax.Array], layout: Layout, function: StackFunction) -> list[jax.Array]:
    """Applies `function` at once to the leaves' matrices, or to this device's parts of them."""
    order = layout.batch + layout.matrix
    stack = jnp.stack([leaf.transpose(order) for leaf in leaves])
    flat = stack.reshape(-1, *stack.shape[1 + len(layout.batch) :])
    return [leaf.transpose(np.argsort(order)) for leaf in function(flat).reshape(stack.shape)]


def _whole(layout: Layout, kernel: NewtonSchulz) -> StackFunction:
    return lambda stack: kernel(stack.reshape(-1, *layout.matrix_shape)).reshape(stack.shape)


def _on_mesh(
    leaves: list[jax.Array], layout: Layout, kernel: NewtonSchulz, all_to_all: bool
) -> list[jax.Array]:
    assert layout.sharding is not None
    mesh, spec = layout.sharding.mesh, layout.sharding.spec
    cuts = {1 + place: layout.mesh_axes(axis) for place, axis in enumerate(layout.matrix)}
    cuts = {dim: names for dim, names in cuts.items() if names}
    used = {name for axis in range(len(layout.shape)) for name in layout.mesh_axes(axis)}
    replicas = tuple(name for name, size in mesh.shape.items() if size > 1 and name not in used)
    traced = {key: getattr(kernel, key) for key in ("steps", "eps")}
    traced = {key: value for key, value in traced.items() if is_traced(value)}

    def on_device(local: list[jax.Array], values: dict[str, jax.Array]) -> list[jax.Array]:
        work = _whole(layout, dataclasses.replace(kernel, **values))
        if all_to_all:
            return _stacked(local, layout, lambda stack: _divided(stack, work, cuts, replicas))
        return _stacked(local, layout, lambda stack: _gathered(stack, work, cuts))

    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec, check_vma=False
    )
    return list(mapped(leaves, traced))


def _own_part(array: jax.Array, names: tuple[str, ...], dim: int) -> jax.Array:
    size = array.shape[dim] // lax.axis_size(names)
    return lax.dynamic_slice_in_dim(array, lax.axis_index(names) * size, size, dim)


def _gathered(stack: jax.Array, work: StackFunction, cuts: dict[int, tuple[str, ...]]) -> jax.Array:
    for dim, names in cuts.items():
        stack = lax.all_gather(stack, names, axis=dim, tiled=True)
    stack = work(stack)
    for dim, names in cuts.items():
        stack = _own_part(stack, names, dim)
    return stack


def _divided(
    stack: jax.Array,
    work: StackFunction,
    cuts: dict[int, tuple[str, ...]],
    replicas: tuple[str, ...],
) -> jax.Array:
    """Moves the sharding from the matrix axes to the stack's, so each matrix is done once."""
    count = stack.shape[0]
    devices = math.prod(
        lax.axis_size(name) for names in (*cuts.values(), replicas) for name in names
    )
    stack = jnp.pad(stack, [(0, -count % devices)] + [(0, 0)] * (stack.ndim - 1))
    if replicas:
        stack = _own_part(stack, replicas, 0)
    for dim, names in cuts.items():
        stack = lax.all_to_all(stack, names, split_axis=0, concat_axis=dim, tiled=True)
    stack = work(stack)
    for dim, names in reversed(cuts.items()):
        stack = lax.all_to_all(stack, names, split_axis=dim, concat_axis=0, tiled=True)
    if replicas:
        stack = lax.all_gather(stack, replicas, axis=0, tiled=True)
    return stack[:count]
