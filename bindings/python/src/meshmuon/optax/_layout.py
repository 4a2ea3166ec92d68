"""Which axes of a leaf form its matrices, and how they are sharded."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from optax.contrib import MuonDimensionNumbers


@dataclass(frozen=True)
class ShardedDimensionNumbers:
    """A leaf's dimension numbers, with its sharding."""

    dimension_numbers: MuonDimensionNumbers
    sharding: NamedSharding


def _is_rule(node: Any) -> bool:
    """MaxText has its own class of dimension numbers, with optax's fields and a `sharding`."""
    has_axes = hasattr(node, "reduction_axis") and hasattr(node, "output_axis")
    return node is None or has_axes or isinstance(node, ShardedDimensionNumbers)


def rules_for(dimension_numbers: Any, params: Any) -> list[Any]:
    """Each leaf's dimension numbers, or None for AdamW, from a tree prefix or a callable."""
    if dimension_numbers is None:
        leaves = jax.tree.leaves(params)
        return [MuonDimensionNumbers() if leaf.ndim == 2 else None for leaf in leaves]
    prefix = dimension_numbers(params) if callable(dimension_numbers) else dimension_numbers
    rules, structure = jax.tree.flatten(prefix, is_leaf=_is_rule)
    for rule in rules:
        if not _is_rule(rule):
            raise TypeError(f"dimension numbers must be MuonDimensionNumbers or None, not {rule!r}")
    subtrees = structure.flatten_up_to(params)
    return [rule for rule, tree in zip(rules, subtrees, strict=True) for _ in jax.tree.leaves(tree)]


def shard_dimension_numbers(
    dimension_numbers: Any, params: Any, mesh: Any, *, shardings: Any = None
) -> Any:
    """Pairs each Muon leaf's dimension numbers with its `NamedSharding` on `mesh`.

    Args:
        dimension_numbers: As `muon_weight_dimension_numbers`: None, a tree or a callable.
        params: The parameters, or their `jax.ShapeDtypeStruct`s.
        mesh: The `jax.sharding.Mesh`.
        shardings: A `PartitionSpec` or `NamedSharding` for each leaf. By default, the leaf's own;
            failing that, any that its dimension numbers carry; and otherwise it is replicated.
    """
    leaves, structure = jax.tree.flatten(params)
    if shardings is None:
        given = [getattr(leaf, "sharding", None) for leaf in leaves]
    else:
        given = structure.flatten_up_to(shardings)

    def pair(rule: Any, sharding: Any) -> ShardedDimensionNumbers | None:
        if rule is None:
            return None
        spec = sharding if isinstance(sharding, PartitionSpec) else getattr(sharding, "spec", None)
        numbers = getattr(rule, "dimension_numbers", rule)
        if spec is None:
            spec = getattr(getattr(rule, "sharding", None), "spec", None)
        return ShardedDimensionNumbers(numbers, NamedSharding(mesh, spec or PartitionSpec()))

    rules = rules_for(dimension_numbers, params)
    return structure.unflatten(pair(*both) for both in zip(rules, given, strict=True))


@dataclass(frozen=True)
class Layout:
    """All that decides how a leaf is orthogonalised. Leaves that share one are stacked."""

    shape: tuple[int, ...]
    dtype: Any
    reduction: tuple[int, ...]
    output: tuple[int, ...]
    sharding: NamedSharding | None

    @classmethod
    def of(cls, name: str, leaf: jax.Array, rule: Any) -> Layout:
        sharding = getattr(rule, "sharding", None)
        if sharding is None and jax.typeof(leaf).sharding.mesh.explicit_axes:
            sharding = jax.typeof(leaf).sharding
        numbers = getattr(rule, "dimension_numbers", rule)
        if leaf.ndim < 2:
            raise ValueError(
                f"{name}: Muon needs a matrix, but the shape is {leaf.shape}; "
                "give it the dimension numbers None, for AdamW"
            )
        given = (numbers.reduction_axis, numbers.output_axis)
        sides = [(side,) if isinstance(side, int) else tuple(side) for side in given]
        axes = [axis for side in sides for axis in side]
        inside = {axis % leaf.ndim for axis in axes if -leaf.ndim <= axis < leaf.ndim}
        if len(inside) != len(axes):
            raise ValueError(f"{name}: {numbers} must name distinct axes of shape {leaf.shape}")
        reduction, output = (tuple(axis % leaf.ndim for axis in side) for side in sides)
        return cls(leaf.shape, leaf.dtype, reduction, output, sharding)

    @property
    def fan_in(self) -> int:
        return math.prod(self.shape[axis] for axis in self.reduction)

    @property
    def fan_out(self) -> int:
        return math.prod(self.shape[axis] for axis in self.output)

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.matrix)

    @property
    def matrix(self) -> tuple[int, ...]:
        # optax takes a 2-D leaf as it is stored, which matters to AOL on a square one.
        return (0, 1) if len(self.shape) == 2 else self.reduction + self.output

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        return self.shape if len(self.shape) == 2 else (self.fan_in, self.fan_out)

    def mesh_axes(self, axis: int) -> tuple[str, ...]:
        """The mesh axes that shard one of the leaf's, major first."""
        spec = () if self.sharding is None else tuple(self.sharding.spec)
        names = spec[axis] if axis < len(spec) else None
        return (names,) if isinstance(names, str) else tuple(names or ())
