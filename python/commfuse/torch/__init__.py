"""The backend of `torch.compile(model, backend="commfuse")`."""

from ._backend import backend
from ._plan import Entry, Plan, clear_plan, plan

__all__ = ["Entry", "Plan", "backend", "clear_plan", "plan"]
