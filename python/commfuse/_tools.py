"""Starts the command-line tools, which a wheel holds beside their libraries."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    """Becomes the tool that has this script's name."""
    # Python ignores these, and the tool would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    tool = Path(__file__).parent / "bin" / Path(sys.argv[0]).name
    os.execv(tool, [str(tool), *sys.argv[1:]])
