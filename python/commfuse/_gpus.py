"""Finds the GPUs without starting CUDA, which reads its settings only when it starts."""

import ctypes
import functools
import os
import subprocess
import sys
from typing import NamedTuple

from . import _runtime

NOT_INITIALIZED = 3
ASK = "from commfuse import _runtime as r; print(r.count_gpus(), r.find_gpu_target())"


class Survey(NamedTuple):
    gpus: int
    # The built-in profile that is nearest to the first GPU.
    target: str


def _is_yet_to_start() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED)


@functools.cache
def survey() -> Survey:
    """Raises `Error` if there is no GPU."""
    if not _is_yet_to_start():
        return Survey(_runtime.count_gpus(), _runtime.find_gpu_target())
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", ASK], env=variables, capture_output=True, text=True
    )
    if done.returncode != 0:
        raise _runtime.Error(done.stderr.strip().rpartition("commfuse.Error: ")[2])
    count, target = done.stdout.split()[-2:]
    return Survey(int(count), target)


def prepare_virtual_ranks() -> None:
    """Once CUDA has started, the runtime must see the settings that it has started with."""
    if _is_yet_to_start():
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")
