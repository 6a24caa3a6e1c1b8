"""Gives every value its per-rank shape, and dissolves the manual regions.

Shardy's own pass for this step aborts the process on programs that it does not expect.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, sdy
from jaxlib.mlir.dialects import stablehlo as hlo

from ._collectives import SUM, get_reduction
from ._ir import (
    Value,
    before,
    body_of,
    element_of,
    find_ops,
    refusal,
    replace,
    shape_of,
    splice,
    tensor_type,
    terminator_of,
)
from ._layout import Layout
from ._propagate import get_manual_axes, propagate
from ._tiling import Tiling, find_groups, reduce, reshard


def _list_shardings(op: ir.OpView, key: str, count: int) -> Sequence[Any]:
    """With None for each value that has none."""
    if key not in op.attributes:
        return [None] * count
    attribute: Any = op.attributes[key]
    if isinstance(op, func.FuncOp):
        return [own["sdy.sharding"] if "sdy.sharding" in own else None for own in attribute]  # noqa: SIM401
    if isinstance(op, sdy.ReshardOp):
        return [attribute]
    return sdy.TensorShardingPerValueAttr(attribute).shardings


def _divide(op: ir.OpView, value: Value, tiling: Tiling) -> ir.Type:
    sizes = list(zip(shape_of(value), tiling.counts, strict=True))
    if any(size % count for size, count in sizes):
        raise refusal(op, f"{value.type} cannot be cut into {tiling.counts} equal tiles; pad it")
    return tensor_type([size // count for size, count in sizes], element_of(value))


def _fit_attributes(op: Any, whole_result: list[int]) -> None:
    """Some ops repeat their result's shape."""
    shape = shape_of(op.results[0])
    if shape == whole_result:
        return
    if isinstance(op, hlo.ConstantOp):
        element = ir.DenseElementsAttr(op.value).get_splat_value()
        op.value = ir.DenseElementsAttr.get_splat(op.result.type, element)
    elif isinstance(op, hlo.DynamicSliceOp):
        op.slice_sizes = ir.DenseI64ArrayAttr.get(shape)
    elif isinstance(op, hlo.SliceOp):
        limits = map(min, op.limit_indices, shape_of(op.operand))
        op.limit_indices = ir.DenseI64ArrayAttr.get(list(limits))


class _Partitioner:
    def __init__(self, axes: dict[str, int]) -> None:
        self._sizes = axes
        self._ranks = math.prod(axes.values())
        grid = np.indices(list(axes.values())).reshape(len(axes), self._ranks)
        self._coordinates = dict(zip(axes, grid, strict=True))
        self._tilings: dict[Value, Tiling] = {}

    def find_tilings(
        self, op: ir.OpView, key: str, values: Sequence[Value], manual: Collection[str] = ()
    ) -> list[Tiling]:
        """From the shardings under `key`, less the `manual` axes."""
        tilings = [Tiling.replicated(len(shape_of(value)), self._ranks) for value in values]
        for tiling, attribute in zip(tilings, _list_shardings(op, key, len(values)), strict=True):
            if attribute is None:
                continue
            sharding = sdy.TensorShardingAttr(attribute)
            if sharding.unreduced_axes:
                raise refusal(op, "a sharding has unreduced axes; use lax.psum in a shard_map")
            for dim, along in enumerate(sharding.dimension_shardings):
                for axis in map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(along).axes):
                    if axis.name not in manual:
                        size, index = self._locate(axis)
                        tiling.counts[dim] *= size
                        tiling.places[:, dim] = tiling.places[:, dim] * size + index
        return tilings

    def _locate(self, axis: sdy.AxisRefAttr) -> tuple[int, Any]:
        size, index = self._sizes[axis.name], self._coordinates[axis.name]
        if axis.sub_axis_info is None:
            return size, index
        part = sdy.SubAxisInfoAttr(axis.sub_axis_info)
        return part.size, index // (size // part.pre_size // part.size) % part.size

    def _shrink(self, op: ir.OpView, values: Sequence[Value], tilings: list[Tiling]) -> None:
        for value, tiling in zip(values, tilings, strict=True):
            value.set_type(_divide(op, value, tiling))
            self._tilings[value] = tiling

    def _reshard_operands(self, op: ir.OpView, tilings: list[Tiling]) -> None:
        with before(op):
            for index, (operand, tiling) in enumerate(zip(op.operands, tilings, strict=True)):
                op.operands[index] = reshard(operand, self._tilings[operand], tiling)

    def visit_body(
        self, op: ir.OpView, region: int, arguments: list[Tiling], results: list[Tiling]
    ) -> None:
        block = body_of(op, region)
        self._shrink(op, list(block.arguments), arguments)
        # New ops have their shapes already.
        for nested in list(block)[:-1]:
            self._visit(nested)
        self._reshard_operands(terminator_of(block), results)

    def _visit(self, op: Any) -> None:
        operands, results = list(op.operands), list(op.results)
        if isinstance(op, sdy.ReshardOp):
            self._visit_reshard(op)
        elif isinstance(op, sdy.ManualComputationOp):
            manual = get_manual_axes(op)
            self._reshard_operands(op, self.find_tilings(op, "in_shardings", operands))
            self._shrink(op, results, self.find_tilings(op, "out_shardings", results))
            inputs = self.find_tilings(op, "in_shardings", operands, manual)
            self.visit_body(op, 0, inputs, self.find_tilings(op, "out_shardings", results, manual))
        elif isinstance(op, hlo.WhileOp):
            carried = self.find_tilings(op, "sdy.sharding", results)
            self._reshard_operands(op, carried)
            self._shrink(op, results, carried)
            self.visit_body(op, 0, carried, [Tiling.replicated(0, self._ranks)])
            self.visit_body(op, 1, carried, carried)
        elif results:
            whole = shape_of(results[0])
            self._shrink(op, results, self.find_tilings(op, "sdy.sharding", results))
            _fit_attributes(op, whole)
            if isinstance(op, hlo.DotGeneralOp | hlo.ReduceOp):
                self._finish_partial_sum(op)
        if not isinstance(op, sdy.ReshardOp) and "sdy.sharding" in op.attributes:
            del op.attributes["sdy.sharding"]

    def _visit_reshard(self, op: Any) -> None:
        [target] = self.find_tilings(op, "sharding", [op.result])
        self._shrink(op, [op.result], [target])
        with before(op):
            tensor = reshard(op.input, self._tilings[op.input], target)
        self._tilings[tensor] = self._tilings.pop(op.result)
        replace(op, [tensor])

    def _finish_partial_sum(self, op: Any) -> None:
        partial = op.results[0]
        source = target = self._tilings[partial]
        read = np.hstack([self._tilings[operand].places for operand in op.operands])
        groups = find_groups(read, source.places)
        if len(groups[0]) == 1:
            return
        reduction = get_reduction(op, partial) if isinstance(op, hlo.ReduceOp) else SUM
        uses = list(partial.uses)
        if len(uses) == 1 and isinstance(user := uses[0].owner, sdy.ReshardOp):
            [target] = self.find_tilings(user, "sharding", [user.result])
            _divide(user, user.result, target)
        with ir.InsertionPoint.after(op), op.location:
            total = reduce(partial, reduction, groups, source, target)
        self._tilings[total] = target
        for use in uses:
            use.owner.operands[use.operand_number] = total


def _find_mesh(module: ir.Module, ranks: int) -> tuple[str, dict[str, int]]:
    """Its name, and the size of each axis."""
    meshes = [op for op in module.body if isinstance(op, sdy.MeshOp) and sdy.MeshAttr(op.mesh).axes]
    if not meshes:
        return "", {"": ranks}
    mesh = sdy.MeshAttr(meshes[0].mesh)
    if len(meshes) > 1 or mesh.device_ids:
        raise refusal(meshes[-1], "all shardings must use one mesh, with one order of devices")
    axes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, mesh.axes)}
    if math.prod(axes.values()) != ranks:
        raise refusal(meshes[0], f"mhlo.num_partitions is {ranks}, which is not its size")
    return meshes[0].sym_name.value, axes


def partition(module: ir.Module, main: Any, ranks: int) -> tuple[list[Layout], list[Layout]]:
    """Gives the layouts of the arguments and of the results."""
    signature = main.type
    mesh, axes = _find_mesh(module, ranks)
    propagate(module, main, mesh, set(axes) if mesh else set())
    # The tilings tell where these are needed, and among which ranks.
    for op in find_ops(main, "sdy.all_reduce"):
        replace(op, list(op.operands))

    partitioner = _Partitioner(axes)
    block = body_of(main)
    arguments = partitioner.find_tilings(main, "arg_attrs", list(block.arguments))
    results = partitioner.find_tilings(main, "res_attrs", list(terminator_of(block).operands))
    partitioner.visit_body(main, 0, arguments, results)
    for op in find_ops(main, "sdy.manual_computation"):
        replace(op, splice(body_of(op), list(op.operands), op))
    for key in ("arg_attrs", "res_attrs"):
        if key in main.attributes:
            del main.attributes[key]
    for op in list(module.body):
        if op != main:
            op.erase()
    return list(map(Layout, signature.inputs, arguments)), list(
        map(Layout, signature.results, results)
    )
