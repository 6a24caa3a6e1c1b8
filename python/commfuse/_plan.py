"""The compiler's decisions about a program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Decision:
    function: str
    kind: str
    choice: str
    reason: str
    location: str
    # The predicted time of each choice, in microseconds.
    alternatives: dict[str, float]
    # Where the times are from: "predicted" or "measured".
    basis: str
    # Of a GEMM that might fuse: "sequence", "pipeline" or "kernel".
    schedule: str | None


class Plan(dict[str, Any]):
    """The object of `commfuse-plan --json`, which prints as `commfuse-plan` does."""

    def __init__(self, fields: dict[str, Any], describe: Callable[[], str]) -> None:
        super().__init__(fields)
        self._describe = describe

    @property
    def decisions(self) -> list[Decision]:
        return [
            Decision(
                f["name"],
                d["kind"],
                d["choice"],
                d["reason"],
                d["location"],
                d["alternatives"],
                d["basis"],
                d.get("schedule"),
            )
            for f in self["functions"]
            for d in f["decisions"]
        ]

    def __str__(self) -> str:
        return self._describe()
