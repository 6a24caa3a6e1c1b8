"""Questions about the nodes of an ATen graph, and safe ways to move them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ._region import Region
from ._site import REGION

aten = torch.ops.aten
functional = torch.ops._c10d_functional

VIEWS = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
IDENTITIES_IF_SAME_SHAPE = {
    aten.alias.default,
    aten.clone.default,
    aten.detach.default,
    aten.expand.default,
    aten.slice.Tensor,
}
COMMUNICATORS = {"_c10d_functional", "_c10d_functional_autograd", "_dtensor", "c10d"}
LOCAL_LIBRARIES = {"aten", "prims", "fbgemm", "inductor", "commfuse"}
NOT_COLLECTIVES = {"wait_tensor", "_wrap_tensor_autograd", "mesh_get_process_group"}


@dataclass
class Match:
    """A region, and the nodes that it stands for."""

    region: Region
    # The region takes the place of the first.
    collectives: list[Node]
    tensors: list[Node]
    # For each result of the region, the nodes that it replaces.
    results: list[list[Node]]
    sizes: list[Node | int] = field(default_factory=list)
    gemms: list[Node] = field(default_factory=list)
    # Why it has no GEMMs, which the compiler cannot see.
    obstacle: str = ""


def value_of(node: Node) -> Any:
    return node.meta["val"]


def operand(node: Node, index: int = 0) -> Any:
    return node.args[index]


def argument(node: Node, index: int, name: str, default: Any) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def name_of(node: Node) -> str:
    if node.op != "call_function":
        return "the graph's " + ("results" if node.op == "output" else "inputs")
    return str(getattr(node.target, "__name__", node.target)).split(".")[0]


def are_equal(left: Any, right: Any) -> bool:
    """Of sizes or shapes, whatever their symbols stand for."""
    return statically_known_true(sym_eq(left, right))


def have_one_shape(left: Node, right: Node) -> bool:
    return are_equal(tuple(value_of(left).shape), tuple(value_of(right).shape))


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_reshape(node: Node) -> bool:
    """Whether it has its operand's elements, in their order."""
    if node.target in IDENTITIES_IF_SAME_SHAPE:
        return have_one_shape(node, operand(node))
    return node.target in VIEWS


def is_transpose(node: Node) -> bool:
    """Of a matrix."""
    if node.target is aten.permute.default:
        return list(operand(node, 1)) == [1, 0]
    return node.target is aten.t.default and value_of(node).dim() == 2


def skip_reshapes(node: Node) -> Node:
    while is_reshape(node):
        node = operand(node)
    return node


def is_cast(node: Node) -> bool:
    return (
        node.target in (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
        and value_of(node).device == value_of(operand(node)).device
        and value_of(node).is_contiguous()
    )


def is_collective(node: Node) -> bool:
    namespace = getattr(node.target, "namespace", None)
    return namespace in COMMUNICATORS and name_of(node) not in NOT_COLLECTIVES


def result_of(collective: Node) -> Node:
    user = only_user(collective)
    return user if user and user.target is functional.wait_tensor.default else collective


def are_alike(first: Node, second: Node) -> bool:
    """Whether two collectives differ in their input alone."""
    return first.target is second.target and first.args[1:] == second.args[1:]


def _mutates(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def may_communicate(node: Node) -> bool:
    """Unseen: a custom op's code can call collectives of its own."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace not in LOCAL_LIBRARIES | COMMUNICATORS
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def is_movable(node: Node) -> bool:
    return not (
        node.is_impure()
        or may_communicate(node)
        or _mutates(node)
        or is_collective(node)
        or node.target is REGION
        or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    )


def is_clear_between(first: Node, last: Node) -> bool:
    """Whether no tensor changes in place from one node to a later one, and nothing is unseen."""
    while first < last:
        if _mutates(first) or may_communicate(first):
            return False
        first = first.next
    return True


def find_late_producers(nodes: Iterable[object], point: Node) -> set[Node]:
    """What must move up for `nodes` to exist before `point`."""
    late, pending = set[Node](), list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node not in late and not node < point:
            late.add(node)
            pending += node.all_input_nodes
    return late


def can_run_at(node: Node, inputs: Sequence[object], point: Node) -> bool:
    """Whether `node` could read `inputs` at an earlier point."""
    late = find_late_producers(inputs, point)
    return all(map(is_movable, late)) and is_clear_between(point, node)


def bypass(node: Node, source: Node) -> None:
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)


def _may_alias_operand(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        schema = node.target._schema
        return node.target in VIEWS or any(result.alias_info for result in schema.returns)
    return True


def escapes(node: Node) -> bool:
    """Whether its memory may be written, here or by the graph's caller."""
    return any(
        user.op == "output" or _mutates(user) or (_may_alias_operand(user) and escapes(user))
        for user in node.users
    )


def replace_apart(node: Node, source: Node) -> None:
    """Its users get `source`, which stands for other nodes too, or a copy if that could show."""
    if escapes(node):
        with node.graph.inserting_after(source):
            source = node.graph.call_function(aten.clone.default, (source,))
        # A source that is about to take in a cast does not have its type yet.
        with value_of(node).fake_mode:
            source.meta["val"] = value_of(node).clone()
    node.replace_all_uses_with(source)


def locate(node: Node) -> str:
    """The module that a node comes from, or else the user's line."""
    if modules := node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack"):
        path = re.sub(r"^[LG](\[[^]]*\])+\.?", "", [*modules.values()][-1][0])
        if path := re.sub(r"\._modules\['(\w+)'\]", r".\1", path):
            return path
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [(file, line) for file, line in frames if not file.startswith(torch.__path__[0] + "/")]
    return f"{Path(own[-1][0]).name}:{own[-1][1]}" if own else node.name
