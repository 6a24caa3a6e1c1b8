"""The op that a rewritten graph calls for each of its regions."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule

from ._group import Group, digest
from ._region import Declined, Form, Region
from ._settings import Settings

T = TypeVar("T")
U = TypeVar("U")


@dataclass(eq=False)
class Site:
    region: Region
    group: str
    members: int
    settings: Settings
    capacities: tuple[int, ...] = ()
    # For the plan: the programs that have run here, and the reasons why PyTorch has.
    forms: dict[Form, None] = field(default_factory=dict)
    reasons: dict[str, None] = field(default_factory=dict)
    # The launches on the first simulated GPU.
    kernels: Counter[str] = field(default_factory=Counter)

    def issue(self, op: Any, *arguments: object) -> Tensor:
        result: Tensor = torch.ops._c10d_functional.wait_tensor(op(*arguments, self.group))
        return result


class Turn:
    """One call of a site."""

    def __init__(self, site: Site, group: Group, device: torch.device) -> None:
        self.members, self.device = site.members, device
        self.may_fuse = ("fuse", "never") not in site.settings.items
        self._site, self._group = site, group

    def agree(self, form: Form, detail: object = ()) -> None:
        self._group.agree(form, self._site.settings, detail)

    def decline(self, reason: str) -> NoReturn:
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
        site = self._site
        if kernels := self._group.call(site, form, site.settings, arguments, results):
            site.kernels += kernels
        site.forms[form] = None

    def issue(self, op: Any, *arguments: object) -> Tensor:
        """Another rank may have this collective in a region of its own, and vote on it."""
        self._group.abstain()
        return self._site.issue(op, *arguments)


class Reordering(NamedTuple):
    """A graph whose collectives have changed their order, which all ranks must agree to."""

    group: str
    device: torch.device
    ballot: int
    as_written: GraphModule
    sites: Sequence[Site]

    def guard(self, reordered: Callable[[T], U], as_written: Callable[[T], U]) -> Callable[[T], U]:
        name, device, ballot, _, sites = self

        def run(arguments: T) -> U:
            group = Group.find(name, device)
            try:
                with group.in_use:
                    group.vote(ballot)
            except Declined as declined:
                for site in sites:
                    site.reasons[str(declined)] = None
                chosen = as_written
            else:
                chosen = reordered
            return chosen(arguments)

        return run


# Graphs hold their sites by number, since Inductor's code can hold no object.
_sites: dict[int, Site] = {}


def register(site: Site) -> int:
    """The number depends on all that shapes the results, as Inductor caches code by it."""
    number = digest((len(_sites), site.region, site.members))
    _sites[number] = site
    return number


def release_with(graph: object, sites: Sequence[Site]) -> None:
    """Frees the sites' programs when the compiled graph goes."""
    if sites:
        weakref.finalize(graph, Group.release, sites).atexit = False


def release_all() -> None:
    """A site that is called again loads its programs anew."""
    Group.release([*_sites.values()])


def _run(number: int, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    site = _sites[number]
    device = tensors[0].device
    group = Group.find(site.group, device)
    turn = Turn(site, group, device)
    with group.in_use:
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
