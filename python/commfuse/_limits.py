"""The compiler's limits, for the work that Python does before it sees a program."""

import re

from ._runtime import Error

MOST_RANKS = 4096
MOST_OPS = 1_000_000
MOST_SOURCE_BYTES = 1 << 30
MOST_PROFILE_BYTES = 16 << 20
DEEPEST = 256

_TOKEN = re.compile(r'//[^\r\n]*|"(?:[^"\\]++|\\.)*+"?|->|(?P<open>[(\[{<])|(?P<close>[)\]}>])')


def check_size(source: str | bytes) -> None:
    if len(source) > MOST_SOURCE_BYTES:
        raise Error(f"the program is larger than the limit of {MOST_SOURCE_BYTES >> 20} MiB")


def check_nesting(text: str) -> None:
    """MLIR's parser would overflow its stack."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth = max(0, depth + (token.lastgroup == "open") - (token.lastgroup == "close"))
        if depth > DEEPEST:
            raise Error(f"the program's brackets nest more than {DEEPEST} deep")
