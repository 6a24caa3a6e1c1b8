"""jaxlib's conversion to linalg, and what the compiler needs before and after it."""

from typing import Any

from jaxlib.mlir import ir

from ._ir import (
    Value,
    before,
    body_of,
    cast,
    create,
    element_of,
    find_ops,
    integer,
    interpose,
    name_of,
    producer_of,
    refusal,
    replace,
    run_passes,
    shape_of,
    splice,
    tensor_type,
    terminator_of,
    to_scalar,
    to_tensor,
)

_DIALECTS = ("affine", "arith", "commfuse", "func", "linalg", "math", "scf", "tensor")


def _pass_booleans_as_bytes(main: Any) -> None:
    block = body_of(main)
    for argument in block.arguments:
        if element_of(argument) == integer(1):
            argument.set_type(tensor_type(shape_of(argument), integer(8)))
            with ir.InsertionPoint.at_block_begin(block):
                flags = cast(argument, integer(1))
            interpose(argument, flags)
    terminator = terminator_of(block)
    with before(terminator):
        for index, result in enumerate(terminator.operands):
            if element_of(result) == integer(1):
                terminator.operands[index] = cast(result, integer(8))
    _update_signature(main)


def _update_signature(main: Any) -> None:
    block = body_of(main)
    signature = ir.FunctionType.get(
        block.arguments.types, [result.type for result in terminator_of(block).operands]
    )
    main.attributes["function_type"] = ir.TypeAttr.get(signature)


def _drop_signs(main: Any) -> None:
    """The conversion leaves unsigned types, and casts, on the ops that it does not know."""

    def drop_sign(value: Value) -> None:
        kind = value.type
        element = kind.element_type if isinstance(kind, ir.RankedTensorType) else kind
        if isinstance(element, ir.IntegerType) and not element.is_signless:
            signless = integer(element.width)
            value.set_type(signless if element == kind else tensor_type(kind.shape, signless))

    for op in [main, *find_ops(main)]:
        blocks = [block for region in op.regions for block in region]
        for value in [*op.results, *(argument for block in blocks for argument in block.arguments)]:
            drop_sign(value)
    for op in find_ops(main, "builtin.unrealized_conversion_cast"):
        if op.operands[0].type == op.result.type:
            replace(op, list(op.operands))
    _update_signature(main)


def _is_on_host(value: Value) -> bool:
    return any(producer_of(value, name) for name in ("tensor.from_elements", "arith.constant"))


def _compute_indices_on_host(main: Any) -> None:
    """Offsets that follow from counters and the rank then make views, and need no kernel."""
    for op in find_ops(main, "linalg.generic"):
        *inputs, init = op.operands
        if (
            len(op.results) == 1
            and len(op.attributes["iterator_types"]) == 0
            and isinstance(element_of(init), ir.IntegerType)
            and all(map(_is_on_host, inputs))
            and not find_ops(op, "tensor.extract")
            and not list(body_of(op).arguments[len(inputs)].uses)
        ):
            with before(op):
                (scalar,) = splice(body_of(op), [to_scalar(value) for value in op.operands], op)
                replace(op, [to_tensor(scalar)])


def convert_to_linalg(module: ir.Module, main: Any, ranks: int) -> str:
    # The conversion would make one loop that branches for each element.
    for op in find_ops(main, "stablehlo.concatenate"):
        with before(op):
            parts = [part for part in op.operands if 0 not in shape_of(part)]
            replace(op, [create("tensor.concat", op.result.type, parts, dim=op.dimension)])
    _pass_booleans_as_bytes(main)
    run_passes(module, "func.func(stablehlo-legalize-to-linalg)")
    _drop_signs(main)
    for op in reversed(find_ops(main)):
        if name_of(op).split(".")[0] not in _DIALECTS:
            raise refusal(op)
    _compute_indices_on_host(main)
    run_passes(module, "canonicalize", "cse")

    attributes = module.operation.attributes
    for key in list(attributes):
        del attributes[key]
    attributes["commfuse.ranks"] = ir.IntegerAttr.get(integer(64), ranks)
    return str(module.operation.get_asm(enable_debug_info=True))
