"""jaxlib has no linalg for `stablehlo.sort`. Short rows, as of a router, are sorted by counting."""

import math
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo as hlo

from ._ir import (
    Value,
    before,
    body_of,
    cast,
    compare,
    constant,
    element_of,
    fill,
    find_ops,
    integer,
    refusal,
    replace,
    reshape,
    shape_of,
    tensor_type,
)

# Each pair of a row's elements is compared.
_LONGEST_ROW = 1024


def _sum_last(numbers: Value) -> Value:
    scalar = tensor_type([], element_of(numbers))
    *rest, _ = shape_of(numbers)
    zero = cast(constant(0), element_of(numbers))
    total = hlo.ReduceOp([tensor_type(rest, element_of(numbers))], [numbers], [zero], [len(rest)])
    block = total.body.blocks.append(scalar, scalar)
    with ir.InsertionPoint(block):
        hlo.return_([hlo.add(*block.arguments)])
    result: Value = total.results[0]
    return result


def _find_order(op: Any, matrices: list[Value]) -> Value:
    """For each place in the sorted matrices, the flat index of the element that goes there."""
    rows, length = shape_of(matrices[0])
    shape = [rows, length, length]
    pairs = [
        hlo.broadcast_in_dim(tensor_type(shape, element_of(matrix)), matrix, [0, dim])
        for matrix in matrices
        for dim in (1, 2)
    ]
    precedes = hlo.MapOp(tensor_type(shape, integer(1)), pairs, [0, 1, 2])
    body_of(op).append_to(precedes.computation)
    own, other = (hlo.iota(tensor_type(shape, integer(32)), dim) for dim in (1, 2))
    # Equal elements keep their order.
    ties = hlo.and_(hlo.not_(precedes.result), compare(own, "GT", other))
    follows = hlo.or_(hlo.transpose(precedes.result, [0, 2, 1]), ties)
    places = hlo.broadcast_in_dim(own.type, _sum_last(cast(follows, integer(32))), [0, 2])
    columns = _sum_last(hlo.select(compare(places, "EQ", own), other, fill(other, 0)))
    columns = cast(columns, integer(64))
    return hlo.add(hlo.multiply(hlo.iota(columns.type, 0), fill(columns, length)), columns)


def _expand(op: Any) -> list[Value]:
    shape = shape_of(op.inputs[0])
    dim = op.dimension.value % len(shape)
    if shape[dim] > _LONGEST_ROW:
        raise refusal(op, f"it sorts {shape[dim]} elements, and the limit is {_LONGEST_ROW}")
    dims = [*(other for other in range(len(shape)) if other != dim), dim]
    count = math.prod(shape)
    moved = [hlo.transpose(tensor, dims) for tensor in op.inputs]
    order = _find_order(
        op, [reshape(tensor, [count // shape[dim], shape[dim]]) for tensor in moved]
    )
    elementwise = hlo.GatherDimensionNumbers.get([], [0], [], [], [0], 2)
    picked = [hlo.gather(reshape(tensor, [count]), order, elementwise, [1]) for tensor in moved]
    back = [dims.index(each) for each in range(len(shape))]
    return [hlo.transpose(reshape(tensor, shape_of(moved[0])), back) for tensor in picked]


def expand_sorts(main: ir.OpView) -> None:
    for op in find_ops(main, "stablehlo.sort"):
        with before(op):
            results = _expand(op)
        replace(op, results)
