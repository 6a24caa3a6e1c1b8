"""StableHLO's collectives become those of the `commfuse` dialect."""

from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import stablehlo as hlo
from numpy.typing import ArrayLike

from ._ir import (
    Value,
    before,
    cast,
    combiner_of,
    constant,
    create,
    element_of,
    find_ops,
    integer,
    refusal,
    replace,
    shape_of,
    take,
    tensor_type,
    to_tensor,
)

Groups = list[list[int]]

# The numbers of the dialect's `Reduction`.
SUM, _MIN, _MAX = 0, 2, 3
REDUCTIONS = {"stablehlo.add": SUM, "stablehlo.minimum": _MIN, "stablehlo.maximum": _MAX}
_LOGICAL = REDUCTIONS | {"stablehlo.add": _MAX, "stablehlo.or": _MAX, "stablehlo.and": _MIN}


def create_collective(
    name: str, tensor: Value, shape: list[int], groups: Groups, **numbers: int | list[int]
) -> Value:
    element = carrier = element_of(tensor)
    if element == integer(1):
        carrier = integer(8)
    # The runtime compares integers as signed.
    elif str(element).startswith("ui") and numbers.get("reduction", SUM) != SUM:
        carrier = integer(64)
    attributes = {
        key: ir.DenseI64ArrayAttr.get(number)
        if isinstance(number, list)
        else ir.IntegerAttr.get(integer(32 if key == "reduction" else 64), number)
        for key, number in numbers.items()
    }
    result = create(
        f"commfuse.{name}",
        tensor_type(shape, carrier),
        [cast(tensor, carrier)],
        groups=ir.Attribute.parse(f"#commfuse<groups{groups}>"),
        **attributes,
    )
    return cast(result, element)


def _get_groups(op: Any, ranks: int) -> Groups:
    if not isinstance(op.attributes["replica_groups"], ir.DenseElementsAttr):
        raise refusal(op, "its groups must be lists of devices")
    attribute: Any = op.attributes["replica_groups"]
    numbers = np.array([int(number) for number in attribute])
    if sorted(numbers) != list(range(ranks)):
        raise refusal(op, f"its groups must hold each of the {ranks} devices once")
    groups: Groups = numbers.reshape(attribute.type.shape).tolist()
    return groups


def get_reduction(op: Any, tensor: Value) -> int:
    known = _LOGICAL if element_of(tensor) == integer(1) else REDUCTIONS
    reduction = known.get(combiner_of(op))
    if reduction is None or element_of(tensor) != element_of(op.results[0]):
        raise refusal(op, "the reduction must be a sum, minimum or maximum that keeps the type")
    if reduction != SUM and str(element_of(tensor)) == "ui64":
        raise refusal(op, "there is no minimum or maximum of ui64")
    return reduction


def _convert_collective(op: Any, tensor: Value, shape: list[int], groups: Groups) -> Value:
    if isinstance(op, hlo.AllGatherOp):
        return create_collective("all_gather", tensor, shape, groups, dim=op.all_gather_dim.value)
    if isinstance(op, hlo.AllToAllOp):
        split, concat = op.split_dimension.value, op.concat_dimension.value
        return create_collective(
            "all_to_all", tensor, shape, groups, split_dim=split, concat_dim=concat
        )
    if isinstance(op, hlo.CollectiveBroadcastOp):
        return create_collective("broadcast", tensor, shape, groups, root=0)
    reduction = get_reduction(op, tensor)
    if isinstance(op, hlo.AllReduceOp):
        return create_collective("all_reduce", tensor, shape, groups, reduction=reduction)
    dim = op.scatter_dimension.value
    return create_collective("reduce_scatter", tensor, shape, groups, reduction=reduction, dim=dim)


def _get_rank() -> Value:
    return to_tensor(arith.index_cast(integer(64), create("commfuse.rank", ir.IndexType.get(), [])))


def look_up_by_rank(table: ArrayLike) -> Value:
    return take(constant(table), _get_rank())


def _convert_permute(op: Any, ranks: int) -> Value:
    numbers = [int(number) for number in op.source_target_pairs]
    if any(number >= ranks for number in numbers):
        raise refusal(op, f"there are only {ranks} devices")
    by_target = dict(zip(numbers[1::2], numbers[::2], strict=True))
    sources = [by_target.get(rank, -1) for rank in range(ranks)]
    everyone = [list(range(ranks))]
    return create_collective(
        "collective_permute", op.operand, shape_of(op.operand), everyone, sources=sources
    )


def convert_collectives(main: ir.OpView, ranks: int) -> None:
    kinds = ("all_gather", "all_reduce", "all_to_all", "collective_broadcast", "reduce_scatter")
    for op in find_ops(main, *(f"stablehlo.{kind}" for kind in kinds)):
        groups = _get_groups(op, ranks)
        with before(op):
            pairs = zip(op.operands, op.results, strict=True)
            replace(op, [_convert_collective(op, x, shape_of(y), groups) for x, y in pairs])
    for op in find_ops(main, "stablehlo.collective_permute"):
        with before(op):
            replace(op, [_convert_permute(op, ranks)])
    for op in find_ops(main, "stablehlo.partition_id", "stablehlo.replica_id"):
        with before(op):
            number = _get_rank() if isinstance(op, hlo.PartitionIdOp) else constant(0)
            replace(op, [cast(number, element_of(op.result))])
