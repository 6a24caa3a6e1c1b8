"""Compiles the CUDA C++ files of this directory to PTX."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest


@functools.cache
def compile_to_ptx(name: str) -> str:
    """Skips the test if there is no CUDA toolkit."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    nvcc = shutil.which("nvcc") or shutil.which(toolkit / "bin" / "nvcc")
    if not nvcc:
        pytest.skip("needs nvcc, on PATH or under CUDA_HOME")
    source = Path(__file__).with_name(name)
    command = [str(nvcc), "-std=c++17", "-arch=sm_90a", "-ptx", "-o", "-", str(source)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
