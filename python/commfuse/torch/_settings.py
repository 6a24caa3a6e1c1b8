"""The user's options, as the key of a program."""

from typing import Any, NamedTuple, cast

from .._compile import compile, default_target, plan
from .._plan import Plan
from .._program import Device, Program

NOTHING = "func.func @nothing() { return }"


class Settings(NamedTuple):
    items: tuple[tuple[str, Any], ...] = ()
    simulates: bool = False

    @classmethod
    def check(cls, options: dict[str, Any]) -> "Settings":
        """A wrong option is an error now, and not a reason to leave everything to PyTorch."""
        if (device := options.pop("device", None)) not in (None, "sim"):
            raise ValueError(
                f"the option 'device' can only be 'sim', not {device!r}: "
                "otherwise regions run where their tensors are"
            )
        settings = cls(tuple(sorted(options.items())), device == "sim")
        if settings.simulates:
            settings.compile(NOTHING, "sim")
        elif options:
            settings.plan(NOTHING, "cpu")
        return settings

    def find_device(self, tensors: str) -> str:
        """Where a region runs whose tensors are on that kind of device."""
        if self.simulates and tensors != "cpu":
            raise ValueError(f"device 'sim' takes a model on the CPU, and this is on {tensors}")
        return "sim" if self.simulates else tensors

    def compile(self, text: str, device: str) -> Program:
        return compile(text, cast(Device, device), **dict(self.items))

    def plan(self, text: str, device: str) -> Plan:
        options = dict(self.items)
        target = options.pop("target", None) or default_target(cast(Device, device))
        return plan(text, target, **options)
