"""The op that a rewritten graph calls for each of its regions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ._group import Group, digest
from ._region import Declined, Form, Region
from ._settings import Settings

ALIGNMENT = 16


@dataclass
class Site:
    region: Region
    group: str
    members: int
    settings: Settings
    capacities: tuple[int, ...] = ()
    # For the plan: the programs that have run here, and the reasons why PyTorch has.
    forms: dict[Form, None] = field(default_factory=dict)
    reasons: dict[str, None] = field(default_factory=dict)

    def issue(self, op: Any, *arguments: object) -> Tensor:
        result: Tensor = torch.ops._c10d_functional.wait_tensor(op(*arguments, self.group))
        return result


class Turn:
    """One call of a site."""

    def __init__(self, site: Site, device: torch.device) -> None:
        self.members, self.device = site.members, device
        self._site, self._group = site, Group.find(site.group, device)
        self._issued = 0

    def agree(self, form: Form, detail: object = ()) -> None:
        self._group.agree(form, self._site.settings, detail)

    def decline(self, reason: str) -> NoReturn:
        self._group.abstain()
        raise Declined(reason)

    def require_elements(self, tensors: Sequence[Tensor]) -> None:
        if not all(map(Tensor.numel, tensors)):
            self.decline("a tensor is empty")

    def reserve(self, needs: Sequence[int]) -> tuple[int, ...]:
        """Collective. A site's capacities only grow, so that it needs few programs."""
        own = [*map(max, needs, self._site.capacities or needs)]
        self._site.capacities = self._group.find_largest(own)
        return self._site.capacities

    def call(self, form: Form, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        rank = self._group.join(form, self._site.settings)
        self._site.forms[form] = None
        if self.device.type == "cuda":
            # So PyTorch's allocator may reuse the arguments as soon as they are dropped.
            rank.set_stream(torch.cuda.current_stream(self.device).cuda_stream)
        inputs = [to_dlpack(_make_dense(tensor)) for tensor in arguments]
        rank.call("main", inputs, [*map(to_dlpack, results)])

    def issue(self, op: Any, *arguments: object) -> Tensor:
        """Another rank may have this collective in a region of its own, and vote on it."""
        if self._issued:
            self._group.abstain()
        self._issued += 1
        return self._site.issue(op, *arguments)


def _make_dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


# Graphs hold their sites by number, since Inductor's code can hold no object.
_sites: dict[int, Site] = {}


def register(site: Site) -> int:
    """The number depends on all that shapes the results, as Inductor caches code by it."""
    number = digest((len(_sites), site.region, site.members))
    _sites[number] = site
    return number


def _run(number: int, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    site = _sites[number]
    turn = Turn(site, tensors[0].device)
    try:
        return site.region.run(turn, tensors, sizes)
    except Declined as declined:
        site.reasons[str(declined)] = None
    return site.region.run_in_pytorch(turn.issue, site.members, tensors, sizes)


def _infer(number: int, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    site = _sites[number]
    return site.region.run_in_pytorch(site.issue, site.members, tensors, sizes)


_library = torch.library.Library("commfuse", "DEF")
_library.define("region(int site, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_library.impl("region", _run, "CompositeExplicitAutograd")
torch.library.register_fake("commfuse::region", _infer, lib=_library)
# The other ranks need this one's part even if it ignores the results.
REGION = torch.fx.node.has_side_effect(torch.ops.commfuse.region.default)
