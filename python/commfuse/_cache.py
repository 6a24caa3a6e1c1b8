"""Keeps compiled programs on disk, for processes that may all ask at once."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from ._program import Program
from ._runtime import Error

# A process that holds a lock for longer has probably been stopped.
PATIENCE_S = 300
DEFAULT_BYTES = 1 << 30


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
        path = _fetch(find_directory() / "v1" / name, build)
        try:
            return load(path)
        except Error:
            # Another process has just trimmed the cache.
            if path.exists():
                raise
    except OSError as error:
        warnings.warn(f"commfuse cannot use its cache: {error}", stacklevel=3)
    with tempfile.TemporaryDirectory() as directory:
        return load(_store(Path(directory), build()))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _fetch(entry: Path, build: Callable[[], bytes]) -> Path:
    limit = _read_limit()
    if found := _find(entry):
        with contextlib.suppress(OSError):
            os.utime(entry)
        return found
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # The lock only saves work: files appear whole, with or without it.
        with contextlib.suppress(Timeout):
            stack.enter_context(FileLock(entry.with_suffix(".lock"), timeout=PATIENCE_S))
        path = _find(entry) or _store(entry, build())
    _trim(entry.parent, limit)
    return path


def _read_limit() -> int:
    text = os.environ.get("COMMFUSE_CACHE_BYTES") or str(DEFAULT_BYTES)
    if not text.strip().isdecimal():
        raise Error(f"COMMFUSE_CACHE_BYTES must be a number of bytes, not {text!r}")
    return int(text)


def _trim(directory: Path, limit: int) -> None:
    """Removes the entries that were used longest ago. Programs that are loaded stay usable."""
    entries = []
    for entry in directory.iterdir():
        # Another process may be trimming too.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            size = sum(file.stat().st_size for file in entry.iterdir())
            entries.append((entry.stat().st_mtime, size, entry))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, entry in sorted(entries)[:-1]:
        if excess <= 0:
            break
        shutil.rmtree(entry, ignore_errors=True)
        entry.with_suffix(".lock").unlink(missing_ok=True)
        excess -= size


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
