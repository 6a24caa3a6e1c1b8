"""What stands in for some collectives and their GEMMs in a graph."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from ._site import Turn

# Calls a functional collective with all arguments but the group, and waits for it.
Issue = Callable[..., Tensor]


class Declined(Exception):
    """All ranks leave this call to PyTorch, for the reason given."""


class Form(Protocol):
    """All that a program depends on. Equal forms have the same repr."""

    def __hash__(self) -> int: ...

    def emit(self, members: int) -> str: ...


class Region(Protocol):
    def run(self, turn: "Turn", tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        """Before it communicates, it has the ranks agree."""

    def run_in_pytorch(
        self, issue: Issue, members: int, tensors: Sequence[Tensor], sizes: Sequence[Any]
    ) -> list[Tensor]:
        """The same results from the graph's collectives, in their order. Tensors may be fake."""
