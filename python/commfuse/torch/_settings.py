"""The user's options, as the key of a program."""

from typing import Any, NamedTuple, cast

from .._compile import compile, default_target, plan
from .._plan import Plan
from .._program import Device, Program

NOTHING = "func.func @nothing() { return }"


class Settings(NamedTuple):
    items: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def check(cls, options: dict[str, Any]) -> "Settings":
        """A wrong option is an error now, and not a reason to leave everything to PyTorch."""
        settings = cls(tuple(sorted(options.items())))
        if options:
            settings.plan(NOTHING, "cpu")
        return settings

    def compile(self, text: str, device: str) -> Program:
        return compile(text, cast(Device, device), **dict(self.items))

    def plan(self, text: str, device: str) -> Plan:
        options = dict(self.items)
        target = options.pop("target", None) or default_target(cast(Device, device))
        return plan(text, target, **options)
