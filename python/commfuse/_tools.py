"""Starts the command-line tools, which a wheel holds beside their libraries."""

import os
import signal
import sys
from functools import partial
from pathlib import Path


def _become(name: str) -> None:
    # Python ignores these, and the tool would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    tool = str(Path(__file__).parent / "bin" / f"commfuse-{name}")
    os.execv(tool, [tool, *sys.argv[1:]])


calibrate = partial(_become, "calibrate")
compile = partial(_become, "compile")
opt = partial(_become, "opt")
plan = partial(_become, "plan")
run = partial(_become, "run")
tune = partial(_become, "tune")
