"""Shardy gives each value a sharding, and reshards the operands that do not suit their op."""

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy
from jaxlib.mlir.dialects import stablehlo as hlo

from ._ir import (
    Value,
    before,
    body_of,
    combiner_of,
    find_ops,
    interpose,
    name_of,
    producer_of,
    replace,
    run_passes,
    shape_of,
)

_ELEMENTWISE = """abs add and atan2 cbrt ceil clamp compare convert cosine divide exponential
    exponential_minus_one floor is_finite log log_plus_one logistic maximum minimum multiply negate
    not or power reduce_precision remainder round_nearest_afz round_nearest_even rsqrt select
    shift_left shift_right_arithmetic shift_right_logical sign sine sqrt subtract tan tanh xor"""
_STRUCTURAL = "broadcast_in_dim dot_general reshape return transpose"
# Ops that need only new shapes to work on the shards that Shardy picks.
_SHARDABLE = {f"stablehlo.{name}" for name in f"{_ELEMENTWISE} {_STRUCTURAL}".split()}


def get_manual_axes(region: Any) -> set[str]:
    axes = sdy.ManualAxesAttr(region.manual_axes)
    return {axes[index] for index in range(len(axes))}


def _is_splittable(reduce: Any) -> bool:
    """Whether each rank may start from the initial value, and an all-reduce can finish."""
    combiner = combiner_of(reduce)
    if combiner in ("stablehlo.maximum", "stablehlo.minimum"):
        return True
    start = producer_of(reduce.init_values[0], "stablehlo.constant")
    return combiner == "stablehlo.add" and bool(start) and not start.value.get_splat_value().value


def _find_whole_dims(op: Any) -> set[int] | None:
    """The dimensions that each rank needs whole, in all operands and results; None for all."""
    if (
        name_of(op) in _SHARDABLE
        or (isinstance(op, hlo.ConstantOp) and getattr(op.value, "is_splat", False))
        or (isinstance(op, hlo.ReduceOp) and _is_splittable(op))
    ):
        return set()
    if isinstance(op, hlo.ConcatenateOp):
        return {op.dimension.value}
    if isinstance(op, hlo.IotaOp):
        return {op.iota_dimension.value}
    if isinstance(op, hlo.SliceOp | hlo.DynamicSliceOp | hlo.DynamicUpdateSliceOp):
        part = op.update if isinstance(op, hlo.DynamicUpdateSliceOp) else op.result
        sizes = zip(shape_of(op.operand), shape_of(part), strict=True)
        return {dim for dim, (size, taken) in enumerate(sizes) if size != taken}
    return None


def _keep_whole(op: ir.OpView, dims: set[int] | None, mesh: str) -> None:
    def constrain(value: Value) -> Value:
        closed = [dims is None or dim in dims for dim in range(len(shape_of(value)))]
        each = [sdy.DimensionShardingAttr.get([], is_closed) for is_closed in closed]
        return sdy.sharding_constraint(value, sdy.TensorShardingAttr.get(mesh, each))

    with before(op):
        for index, operand in enumerate(op.operands):
            op.operands[index] = constrain(operand)
    with ir.InsertionPoint.after(op), op.location:
        for result in op.results:
            whole = constrain(result)
            interpose(result, whole)


def _constrain_global_ops(block: ir.Block, mesh: str, free_axes: set[str]) -> None:
    for op in list(block):
        if isinstance(op, sdy.ManualComputationOp):
            if free := free_axes - get_manual_axes(op):
                _constrain_global_ops(body_of(op), mesh, free)
        elif isinstance(op, hlo.WhileOp):
            _constrain_global_ops(body_of(op, 1), mesh, free_axes)
        elif name_of(op).startswith("stablehlo.") and (dims := _find_whole_dims(op)) != set():
            _keep_whole(op, dims, mesh)


def propagate(module: ir.Module, main: ir.OpView, mesh: str, axes: set[str]) -> None:
    # These say nothing, and would hide what a reduction's region does.
    for op in find_ops(main, "sdy.sharding_constraint", "sdy.reshard"):
        if not shape_of(op.result):
            replace(op, list(op.operands))
    if axes:
        _constrain_global_ops(body_of(main), mesh, axes)
    run_passes(
        module,
        "sdy-propagation-pipeline",
        "func.func(sdy-insert-explicit-reshards{enable-full-version=true})",
    )
    for op in find_ops(main, "sdy.constant"):
        with before(op):
            constant = hlo.ConstantOp(op.value)
        if "sdy.sharding" in op.attributes:
            constant.attributes["sdy.sharding"] = op.attributes["sdy.sharding"]
        replace(op, [constant.result])
