"""jaxlib has no linalg for `stablehlo.scatter`.

The common ones become `commfuse.index_update`, and the others a loop over their windows.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo as hlo

from ._collectives import REDUCTIONS, SUM
from ._control_flow import build_loop
from ._ir import (
    Value,
    before,
    body_of,
    cast,
    combiner_of,
    compare,
    constant,
    create,
    element_of,
    fill,
    find_ops,
    integer,
    refusal,
    replace,
    reshape,
    shape_of,
    take,
    tensor_type,
    terminator_of,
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


def _find_attributes(op: Any) -> dict[str, ir.Attribute] | None:
    """Those of an `index_update` that combines elements as `op` does, if there is one."""
    block, element = body_of(op), element_of(op.inputs[0])
    if not re.fullmatch("bf16|f(16|32|64)|u?i(8|16|32|64)", str(element)):
        return None
    if element_of(block.arguments[0]) != element:
        return None
    if terminator_of(block).operands[0] == block.arguments[1]:
        return {}
    reduction = REDUCTIONS.get(combiner_of(op))
    if reduction is None or (reduction != SUM and str(element).startswith("u")):
        return None
    return {"reduction": ir.IntegerAttr.get(integer(32), reduction)}


def _update_slices(
    op: Any, updates: Value, starts: dict[int, Value], attributes: dict[str, ir.Attribute]
) -> Value:
    """`updates` has a window for each start. What windows cover at either end stays whole."""
    shape, (count, *window) = shape_of(op.inputs[0]), shape_of(updates)
    cut = [dim for dim, size in enumerate(shape) if dim in starts or window[dim] != size] or [0]
    first, end = cut[0], cut[-1] + 1
    places = tensor_type([count, *window[first:end]], integer(64))
    index = zero = hlo.broadcast_in_dim(places, constant(0), [])
    fits = compare(zero, "EQ", zero)
    for dim in range(first, min(end, len(shape))):
        start = hlo.broadcast_in_dim(places, starts[dim], [0]) if dim in starts else zero
        fits = hlo.and_(fits, compare(start, "GE", zero))
        fits = hlo.and_(fits, compare(start, "LE", fill(zero, shape[dim] - window[dim])))
        place = hlo.add(start, hlo.iota(places, 1 + dim - first))
        index = hlo.add(hlo.multiply(index, fill(zero, shape[dim])), place)
    slices = math.prod(shape_of(index))
    indices = reshape(hlo.select(fits, index, fill(zero, -1)), [slices])

    outer, inner = math.prod(shape[:first]), math.prod(shape[end:])
    updates = reshape(updates, [count, outer, slices // count, inner])
    updates = reshape(hlo.transpose(updates, [1, 0, 2, 3]), [outer, slices, inner])
    dest = reshape(op.inputs[0], [outer, math.prod(shape[first:end]), inner])
    dim_attribute = ir.IntegerAttr.get(integer(64), 1)
    operands = [updates, dest, indices]
    updated = create("commfuse.index_update", dest.type, operands, dim=dim_attribute, **attributes)
    return reshape(updated, shape)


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
    if (attributes := _find_attributes(op)) is not None:
        return [_update_slices(op, updates, starts, attributes)]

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
