"""Keeps compiled programs on disk, for processes that may all ask at once."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from ._program import Program

# A process that holds a lock for longer has probably been stopped.
PATIENCE_S = 300


def find_directory() -> Path:
    if chosen := os.environ.get("COMMFUSE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "commfuse"


def fetch(
    key: Sequence[bytes], build: Callable[[], bytes], load: Callable[[Path], Program]
) -> Program:
    """Builds a program only if the cache has no intact one for `key`."""
    name = _digest("".join(map(_digest, key)).encode())
    try:
        return load(_fetch(find_directory() / "v1" / name, build))
    except OSError as error:
        warnings.warn(f"commfuse cannot use its cache: {error}", stacklevel=3)
    with tempfile.TemporaryDirectory() as directory:
        return load(_store(Path(directory), build()))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _fetch(entry: Path, build: Callable[[], bytes]) -> Path:
    if found := _find(entry):
        return found
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # The lock only saves work: files appear whole, with or without it.
        with contextlib.suppress(Timeout):
            stack.enter_context(FileLock(entry.with_suffix(".lock"), timeout=PATIENCE_S))
        return _find(entry) or _store(entry, build())


def _find(entry: Path) -> Path | None:
    """A file is named by its contents' hash, so that a damaged one never runs."""
    return next((f for f in entry.glob("*.so") if f.stem == _digest(f.read_bytes())), None)


def _store(entry: Path, program: bytes) -> Path:
    entry.mkdir(exist_ok=True)
    path = entry / f"{_digest(program)}.so"
    with tempfile.TemporaryDirectory(dir=entry) as scratch:
        draft = Path(scratch, "draft")
        draft.write_bytes(program)
        return draft.replace(path)
