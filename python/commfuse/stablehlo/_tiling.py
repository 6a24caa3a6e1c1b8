"""Which tile of a tensor each rank holds, and the collectives that change that."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from jaxlib.mlir.dialects import stablehlo as hlo
from numpy.typing import NDArray

from ._collectives import Groups, create_collective, look_up_by_rank
from ._ir import Value, constant, shape_of

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Tiling:
    counts: list[int]
    # For each rank, the number of its tile along each dimension.
    places: Numbers

    @staticmethod
    def replicated(dims: int, ranks: int) -> "Tiling":
        return Tiling([1] * dims, np.zeros((ranks, dims), np.int64))

    def coarsen(self, dim: int, factor: int) -> "Tiling":
        coarse = Tiling(self.counts.copy(), self.places.copy())
        coarse.counts[dim] //= factor
        coarse.places[:, dim] //= factor
        return coarse


def find_groups(fine: Numbers, coarse: Numbers) -> Groups:
    """Ranks that share a tile of `coarse`, with one for each tile of `fine` in it, in order.

    On a mesh, the n-th holders of all tiles agree along the axes that the tiles do not use.
    """
    holders: Counter[tuple[int, ...]] = Counter()
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank, (own, shared) in enumerate(zip(fine.tolist(), coarse.tolist(), strict=True)):
        groups.setdefault((*shared, holders[tuple(own)]), []).append(rank)
        holders[tuple(own)] += 1
    return [sorted(group, key=lambda rank: fine[rank].tolist()) for group in groups.values()]


def _count_shared(source: Tiling, target: Tiling, dim: int) -> int:
    """The most tiles along `dim` on which the two agree."""
    have, want = source.counts[dim], target.counts[dim]
    return max(
        count
        for count in range(1, have + 1)
        if math.gcd(have, want) % count == 0
        and np.array_equal(
            source.places[:, dim] // (have // count), target.places[:, dim] // (want // count)
        )
    )


def _find_changes(source: Tiling, target: Tiling) -> tuple[dict[int, int], dict[int, int]]:
    """By what factor each dimension must be joined, and then cut."""
    shared = {dim: _count_shared(source, target, dim) for dim in range(len(source.counts))}
    joins = {dim: source.counts[dim] // n for dim, n in shared.items() if source.counts[dim] > n}
    cuts = {dim: target.counts[dim] // n for dim, n in shared.items() if target.counts[dim] > n}
    return joins, cuts


def _takes_in_order(groups: Groups, target: Tiling, cuts: dict[int, int]) -> bool:
    """Whether there is one cut, of which the n-th member of each group takes the n-th part."""
    if len(cuts) != 1:
        return False
    [(dim, factor)] = cuts.items()
    parts = target.places[groups, dim] % factor
    return len(groups[0]) == factor and bool((parts == np.arange(factor)).all())


def _resize(shape: list[int], joins: dict[int, int], cuts: dict[int, int]) -> list[int]:
    return [size * joins.get(dim, 1) // cuts.get(dim, 1) for dim, size in enumerate(shape)]


def reshard(tensor: Value, source: Tiling, target: Tiling) -> Value:
    joins, cuts = _find_changes(source, target)
    for dim, factor in joins.items():
        joined = source.coarsen(dim, factor)
        groups = find_groups(source.places, joined.places)
        if len(joins) == 1 and _takes_in_order(groups, target, cuts) and dim not in cuts:
            shape = _resize(shape_of(tensor), joins, cuts)
            [split] = cuts
            return create_collective(
                "all_to_all", tensor, shape, groups, split_dim=split, concat_dim=dim
            )
        shape = _resize(shape_of(tensor), {dim: factor}, {})
        tensor = create_collective("all_gather", tensor, shape, groups, dim=dim)
        source = joined
    if not cuts:
        return tensor
    shape = _resize(shape_of(tensor), {}, cuts)
    offsets = [
        look_up_by_rank(target.places[:, dim] % cuts[dim] * size) if dim in cuts else constant(0)
        for dim, size in enumerate(shape)
    ]
    return hlo.dynamic_slice(tensor, offsets, shape)


def reduce(tensor: Value, reduction: int, groups: Groups, source: Tiling, target: Tiling) -> Value:
    """Combines the groups' partial results, and reshards them."""
    joins, cuts = _find_changes(source, target)
    shape = shape_of(tensor)
    if not joins and _takes_in_order(groups, target, cuts):
        [dim] = cuts
        shape = _resize(shape, {}, cuts)
        return create_collective(
            "reduce_scatter", tensor, shape, groups, reduction=reduction, dim=dim
        )
    tensor = create_collective("all_reduce", tensor, shape, groups, reduction=reduction)
    return reshard(tensor, source, target)
