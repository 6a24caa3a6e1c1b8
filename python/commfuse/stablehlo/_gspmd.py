"""Without Shardy, JAX spells shardings as XLA's strings, and manual regions as custom calls."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, sdy

from commfuse import Error

from ._ir import Value, before, find_ops, producer_of, refusal, replace, shape_of
from ._tiling import Tiling

_KEY = "mhlo.sharding"
_TILED = re.compile(
    r"\{devices=\[(?P<tiles>[\d,]+)\]"
    r"(<=\[(?P<iota>[\d,]+)\](T\((?P<order>[\d,]+)\))?|(?P<devices>[\d,]+))"
    r"(?P<replicated> last_tile_dim_replicate)?\}"
)
_UNTILED = ("{replicated}", "{manual}")


def _parse_tiling(text: str) -> Tiling:
    match = _TILED.fullmatch(text)
    if not match:
        raise Error(f"unsupported sharding {text}; export with jax_use_shardy_partitioner on")

    def numbers(group: str) -> list[int]:
        return [int(number) for number in match[group].split(",")]

    if match["iota"]:
        devices = np.arange(np.prod(numbers("iota"))).reshape(numbers("iota"))
        devices = devices.transpose(numbers("order") if match["order"] else range(devices.ndim))
    else:
        devices = np.array(numbers("devices"))
    counts = numbers("tiles")
    places = np.stack(np.unravel_index(np.argsort(devices.ravel()), counts), 1)
    rank = len(counts) - bool(match["replicated"])
    return Tiling(counts[:rank], places[:, :rank])


def _factorizations(number: int) -> Iterator[list[int]]:
    """Into primes, in each order."""
    if number == 1:
        yield []
    for prime in range(2, number + 1):
        if number % prime == 0 and all(prime % factor for factor in range(2, prime)):
            yield from ([prime, *rest] for rest in _factorizations(number // prime))


def _find_axes(tiling: Tiling, sizes: list[int]) -> list[list[int]] | None:
    """For each dimension, the axes of a mesh of those sizes that tile it so, if there are any."""
    coordinates = np.indices(sizes).reshape(len(sizes), -1)
    # How the tile changes with one step along each axis.
    steps = tiling.places[[int(np.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]]
    found = []
    for dim, places in enumerate(tiling.places.T):
        axes = [int(axis) for axis in np.argsort(-steps[:, dim]) if steps[axis, dim]]
        expected = np.zeros_like(places)
        for axis in axes:
            expected = expected * sizes[axis] + coordinates[axis]
        if not np.array_equal(expected, places):
            return None
        found.append(axes)
    return found


class _Mesh:
    """One with axes of prime sizes, on which all of a program's shardings can be told."""

    def __init__(self, texts: set[str], ranks: int) -> None:
        tilings = {text: _parse_tiling(text) for text in texts if text not in _UNTILED}
        if all(len(tiling.places) == ranks for tiling in tilings.values()):
            for self.sizes in _factorizations(ranks):
                self.axes = {text: _find_axes(each, self.sizes) for text, each in tilings.items()}
                if None not in self.axes.values():
                    return
        raise Error(f"the shardings do not all use one mesh of {ranks} devices")

    def get_sharding(self, text: str, rank: int) -> ir.Attribute:
        dims = [
            sdy.DimensionShardingAttr.get([sdy.AxisRefAttr.get(str(axis)) for axis in axes], True)
            for axes in self.axes.get(text) or [[]] * rank
        ]
        return sdy.TensorShardingAttr.get("mesh", dims)


def _text_of(op: ir.OpView) -> str:
    return ir.StringAttr(op.attributes[_KEY]).value


def _match_call(value: Value, target: str) -> Any:
    call = producer_of(value, "stablehlo.custom_call")
    return call if call and call.call_target_name.value == target else None


def _make_region(call: Any, exits: list[Any], mesh: _Mesh) -> None:
    """`exits` are the calls of SPMDShardToFullShape that take the results of `call`."""
    if [exit.operands[0] for exit in exits] != list(call.results):
        raise refusal(call, "each result of a manual region must become a global value once")
    inputs, in_shardings = [], []
    for operand in call.operands:
        entry = _match_call(operand, "SPMDFullToShardShape")
        inputs.append(entry.operands[0] if entry else operand)
        tiled = entry and _match_call(inputs[-1], "Sharding")
        text = _text_of(tiled) if tiled else "{replicated}"
        in_shardings.append(mesh.get_sharding(text, len(shape_of(operand))))
    out_shardings = [mesh.get_sharding(_text_of(op), len(shape_of(op.result))) for op in exits]
    with before(call):
        region = sdy.ManualComputationOp(
            [exit.result.type for exit in exits],
            inputs,
            sdy.TensorShardingPerValueAttr.get(in_shardings),
            sdy.TensorShardingPerValueAttr.get(out_shardings),
            sdy.ManualAxesAttr.get([ir.StringAttr.get(str(i)) for i in range(len(mesh.sizes))]),
        )
    block = region.body.blocks.append(*(operand.type for operand in call.operands))
    for exit, result in zip(exits, region.results, strict=True):
        replace(exit, [result])
    for index, argument in enumerate(block.arguments):
        call.operands[index] = argument
    with ir.InsertionPoint(block):
        call.move_before(sdy.ReturnOp(list(call.results)))


def _convert_function(function: func.FuncOp, mesh: _Mesh) -> None:
    def find_calls(target: str) -> list[Any]:
        calls = find_ops(function, "stablehlo.custom_call")
        return [call for call in calls if call.call_target_name.value == target]

    for mark in find_calls("Sharding"):
        if _text_of(mark) == "{manual}":
            replace(mark, list(mark.operands))
    exits: dict[Any, list[Any]] = {}
    for exit in find_calls("SPMDShardToFullShape"):
        if call := producer_of(exit.operands[0], "func.call"):
            exits.setdefault(call, []).append(exit)
    for call, own in exits.items():
        _make_region(call, own, mesh)
    for entry in find_calls("SPMDFullToShardShape"):
        if not list(entry.result.uses):
            entry.erase()
    for mark in find_calls("Sharding"):
        with before(mark):
            sharding = mesh.get_sharding(_text_of(mark), len(shape_of(mark.result)))
            replace(mark, [sdy.sharding_constraint(mark.operands[0], sharding)])


def convert_to_shardy(module: ir.Module, ranks: int) -> None:
    functions: list[Any] = [op for op in module.body if isinstance(op, func.FuncOp)]
    calls = [call for op in functions for call in find_ops(op, "stablehlo.custom_call")]
    texts = {_text_of(call) for call in calls if _KEY in call.attributes}
    signatures: list[tuple[Any, ...]] = [
        (op, key, types, list(map(ir.DictAttr, ir.ArrayAttr(op.attributes[key]))))
        for op in functions
        for key, types in (("arg_attrs", op.type.inputs), ("res_attrs", op.type.results))
        if key in op.attributes
    ]
    texts |= {own[_KEY].value for *_, each in signatures for own in each if _KEY in own}
    if not texts:
        return

    mesh = _Mesh(texts, ranks)
    with ir.InsertionPoint.at_block_begin(module.body):
        axes = [sdy.MeshAxisAttr.get(str(axis), size) for axis, size in enumerate(mesh.sizes)]
        sdy.mesh("mesh", sdy.MeshAttr.get(axes))
    for function, key, types, each in signatures:
        converted = [
            {"sdy.sharding": mesh.get_sharding(own[_KEY].value, kind.rank)} if _KEY in own else {}
            for kind, own in zip(types, each, strict=True)
        ]
        function.attributes[key] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, converted)))
    for function in functions:
        _convert_function(function, mesh)
