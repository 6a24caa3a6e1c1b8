"""What has become of the collectives of every graph that this process has compiled."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from .._plan import Decision
from ._region import Form
from ._settings import Settings
from ._site import Site

NO_GRAPHS = (
    "No graph with a collective has been compiled. "
    "If the model has run, fullgraph=True shows what kept them out."
)


class Entry(NamedTuple):
    # Counts the graphs with collectives.
    graph: int
    # "forward" or "backward"
    phase: str
    location: str
    kind: str
    # The compiler's choice, or "pytorch", or "pending" until the graph has run.
    choice: str
    reason: str


class Plan(list[Entry]):
    """Prints a table, in which entries that differ only in their location share a row."""

    def __init__(self, entries: Iterable[Entry] = (), kernels: Mapping[str, int] = {}) -> None:
        super().__init__(entries)
        # How often each has run on the first simulated GPU of its group.
        self.kernels = dict(kernels)

    def __str__(self) -> str:
        counts = Counter(entry._replace(location="") for entry in self)
        firsts = {entry._replace(location=""): entry.location for entry in reversed(self)}
        lines, graph = ["A time is a prediction, unless its reason says that it is measured."], None
        for entry, count in counts.items():
            if entry.graph != graph:
                graph = entry.graph
                lines += ["", f"Graph {graph}, {entry.phase}"]
            others = f" and {count - 1} more" if count > 1 else ""
            lines.append(f"  {entry.kind:<24} {entry.choice:<10} {firsts[entry]}{others}")
            lines.append(f"    why: {entry.reason}")
        if self.kernels:
            lines += ["", "Kernels that have run on the simulator, with all of its checks"]
            lines += [f"  {count:>6} x {name}" for name, count in sorted(self.kernels.items())]
        return "\n".join(lines) if self else NO_GRAPHS


class Note(NamedTuple):
    """What the rewrite knows of a collective."""

    kind: str
    location: str
    obstacle: str
    # None if it stays with PyTorch.
    site: Site | None = None
    device: str = ""

    def list_outcomes(self) -> Iterator[tuple[str, str, str]]:
        if not self.site:
            yield self.kind, "pytorch", self.obstacle
            return
        if not self.site.forms and not self.site.reasons:
            yield self.kind, "pending", "it is decided when it first runs"
        for form in self.site.forms:
            for decision in _decide(form, self.site.members, self.site.settings, self.device):
                explained = decision.kind == self.kind and self.obstacle
                yield decision.kind, decision.choice, explained or decision.reason
        for reason in self.site.reasons:
            yield self.kind, "pytorch", reason


@functools.lru_cache(maxsize=256)
def _decide(form: Form, members: int, settings: Settings, device: str) -> list[Decision]:
    return settings.plan(form.emit(members), device).decisions


_graphs: list[tuple[str, list[Note]]] = []


def record(phase: str, notes: list[Note]) -> None:
    if notes:
        _graphs.append((phase, notes))


def plan() -> Plan:
    """The decisions about the graphs compiled so far, for the shapes that they have run on."""
    sites = [note.site for _, notes in _graphs for note in notes if note.site]
    entries = (
        Entry(graph, phase, note.location, *outcome)
        for graph, (phase, notes) in enumerate(_graphs)
        for note in notes
        for outcome in note.list_outcomes()
    )
    return Plan(entries, sum((site.kernels for site in sites), Counter[str]()))


def clear_plan() -> None:
    """Leaves the graphs compiled so far out of later plans."""
    _graphs.clear()
