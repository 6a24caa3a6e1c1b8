"""jaxlib has no linalg for `stablehlo.scatter`, so it becomes a loop over its windows."""

import math
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo as hlo

from ._control_flow import build_loop
from ._ir import (
    Value,
    before,
    body_of,
    cast,
    compare,
    constant,
    find_ops,
    integer,
    refusal,
    replace,
    reshape,
    shape_of,
    take,
    tensor_type,
)


def _find_starts(indices: Value, dims: Any, count: int) -> dict[int, Value]:
    """For each dimension that the windows move along, where each of them starts."""
    indices = cast(indices, integer(64))
    shape = shape_of(indices)
    if dims.index_vector_dim == len(shape):
        shape.append(1)
    outer = math.prod(shape[: dims.index_vector_dim])
    vectors = reshape(indices, [outer, shape[dims.index_vector_dim], count // outer])
    vectors = hlo.transpose(vectors, [1, 0, 2])
    starts = {
        dim: reshape(take(vectors, constant(component)), [count])
        for component, dim in enumerate(dims.scattered_dims_to_operand_dims)
    }
    shape[dims.index_vector_dim] = 1
    for dim, along in zip(
        dims.input_batching_dims, dims.scatter_indices_batching_dims, strict=True
    ):
        starts[dim] = reshape(hlo.iota(tensor_type(shape, integer(64)), along), [count])
    return starts


def _expand(op: Any) -> list[Value]:
    if len(op.inputs) != 1:
        raise refusal(op, "it must update one tensor")
    dims = hlo.ScatterDimensionNumbers(op.scatter_dimension_numbers)
    shape, updates = shape_of(op.inputs[0]), op.updates[0]
    if 0 in shape_of(updates):
        return list(op.inputs)
    sizes = shape_of(updates)
    counted = [dim for dim in range(len(sizes)) if dim not in dims.update_window_dims]
    count = math.prod(sizes[dim] for dim in counted)
    window = [sizes[dim] for dim in dims.update_window_dims]
    for dim in sorted([*dims.inserted_window_dims, *dims.input_batching_dims]):
        window.insert(dim, 1)
    updates = reshape(hlo.transpose(updates, counted + dims.update_window_dims), [count, *window])
    starts = _find_starts(op.scatter_indices, dims, count)

    def body(counter: Value, carried: Sequence[Value], _: ir.OpView) -> list[Value]:
        offsets = [constant(0) for _ in shape]
        fits = cast(constant(1), integer(1))
        for dim, each in starts.items():
            offsets[dim] = take(each, counter)
            fits = hlo.and_(fits, compare(offsets[dim], "GE", constant(0)))
            fits = hlo.and_(fits, compare(offsets[dim], "LE", constant(shape[dim] - window[dim])))
        old = hlo.dynamic_slice(carried[0], offsets, window)
        new = hlo.MapOp(old.type, [old, take(updates, counter)], list(range(len(shape))))
        body_of(op).append_to(new.computation)
        return [hlo.dynamic_update_slice(carried[0], hlo.select(fits, new.result, old), offsets)]

    return build_loop([constant(0), constant(count), constant(1)], list(op.inputs), body)


def expand_scatters(main: ir.OpView) -> None:
    for op in find_ops(main, "stablehlo.scatter"):
        with before(op):
            results = _expand(op)
        replace(op, results)
