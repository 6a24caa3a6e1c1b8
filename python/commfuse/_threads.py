"""Runs every rank of a program as a thread of this process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

AllGather = Callable[[bytes], list[bytes]]
T = TypeVar("T")


def run_ranks(ranks: int, work: Callable[[int, AllGather], T]) -> list[T]:
    """Raises the first error, since the later ones follow from it."""
    barrier = threading.Barrier(ranks)
    offers = [b""] * ranks
    errors: list[Exception] = []

    def run(rank: int) -> T:
        def all_gather(own: bytes) -> list[bytes]:
            offers[rank] = own
            barrier.wait()
            everyone = offers.copy()
            barrier.wait()
            return everyone

        try:
            return work(rank, all_gather)
        except Exception as error:
            errors.append(error)
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, rank) for rank in range(ranks)]
    if errors:
        raise errors[0]
    return [future.result() for future in futures]
