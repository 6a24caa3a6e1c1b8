"""What the runtime does around the compiler's all-reduce kernels, on the simulator."""

import ctypes
import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from runtime_support import BUILD, COMPILE, needs_compiler, refuse, succeed

pytestmark = needs_compiler

COUNT = 1003


def compile_sum(directory, algorithm, groups="[[0, 1]]", required="required"):
    source = f"""func.func @sum(%x: tensor<{COUNT}xf32>) -> tensor<{COUNT}xf32> {{
      %y = commfuse.all_reduce sum %x over {groups} using <{algorithm}> {required}
          : tensor<{COUNT}xf32>
      return %y : tensor<{COUNT}xf32>
    }}"""
    flags = ["--device", "cuda", "--target", "h100-sxm"]
    path = directory / f"{algorithm}.so"
    subprocess.run([COMPILE, "-", *flags, "-o", path], input=source, text=True, check=True)
    return path


@pytest.mark.parametrize("transport", ["copies", "nccl"])
def test_multimem_gets_multicast_or_says_why_not(tmp_path, transport):
    flags = [compile_sum(tmp_path, "multimem"), "--device", "sim", "--sim-collectives", transport]
    summary = json.loads(succeed(*flags, "--check", "--calls", 2, "--graph", "--json").stdout)
    assert "multicast_fallback" not in summary
    message = refuse(*flags, "--sim-no-multicast")
    assert "need multicast, but" in message and "no multicast" in message


def test_a_part_of_a_node_has_multicast(tmp_path):
    flags = [compile_sum(tmp_path, "multimem", "[[0, 2], [3, 1]]"), "--device", "sim"]
    succeed(*flags, "--check")
    succeed(*flags, "--check", "--sim-collectives", "nccl")


@pytest.mark.parametrize(
    ("flags", "key", "warning"),
    [
        (["--sim-no-multicast"], "multicast_fallback", "all-reduces run without multicast"),
        (["--virtual-ranks"], "multicast_fallback", "the ranks share one GPU"),
        (["--sim-collectives=nccl", "--sim-no-multicast"], "multicast_fallback", "no multicast"),
        (["--sim-collectives=nccl-no-windows"], "fallback", "NCCL carries all communication"),
    ],
)
def test_otherwise_all_ranks_fall_back_and_one_says_so(tmp_path, flags, key, warning):
    program = compile_sum(tmp_path, "multimem", required="")
    done = succeed(program, "--device", "sim", "--check", "--json", *flags)
    assert [name for name in json.loads(done.stdout) if "fallback" in name] == [key]
    (line,) = done.stderr.splitlines()
    assert warning in line


def test_fresh_memory_is_not_taken_for_a_pushed_message(tmp_path):
    """The simulator's fresh memory has all bits set, like the first epoch here."""
    flags = ["--device", "sim", "--first-epoch", 2**32 - 2, "--delay-rank", 1, "--check"]
    assert "check passed" in succeed(compile_sum(tmp_path, "push"), *flags).stdout


def test_a_forced_kernel_needs_peer_memory(tmp_path):
    flags = ["--device", "sim", "--sim-collectives", "nccl-no-windows"]
    assert "need peer memory, but" in refuse(compile_sum(tmp_path, "two_shot"), *flags)


AllGather = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_size_t)
SIM, F32 = 2, 0


class Options(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("device", c_int32), ("rank", c_int32), ("gather", AllGather)]


class Tensor(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("type", c_int32), ("n", c_int32), ("shape", POINTER(c_int64))]


@pytest.mark.parametrize("algorithm", ["push", "one_shot", "two_shot", "multimem"])
def test_tensors_may_lie_anywhere_but_not_in_place(tmp_path, algorithm):
    """They are inside a larger allocation, at another offset on each rank.

    The ranks' grids differ too, as they do on GPUs with unequal numbers of multiprocessors.
    """
    runtime = ctypes.CDLL(BUILD / "lib" / "libcommfuse_runtime.so")
    runtime.commfuseGetLastError.restype = ctypes.c_char_p

    def error_of(name, *arguments):
        return runtime["commfuse" + name](*arguments) and runtime.commfuseGetLastError().decode()

    narrow, wide = compile_sum(tmp_path, algorithm), tmp_path / "wide.so"
    widened, grids = re.subn(rb'("blocks": )1,', rb"\g<1>3,", narrow.read_bytes())
    assert grids > 0
    wide.write_bytes(widened)
    programs = [c_void_p(), c_void_p()]
    for path, program in zip([narrow, wide], programs, strict=True):
        assert not error_of("OpenProgram", bytes(path), byref(program))
    barrier, offers = threading.Barrier(2, timeout=60), [b"", b""]

    def run_rank(index):
        def gather(_, own, everyone, size):
            offers[index] = ctypes.string_at(own, size)
            barrier.wait()
            ctypes.memmove(everyone, b"".join(offers), 2 * size)
            barrier.wait()
            return 0

        options = Options(ctypes.sizeof(Options), SIM, index, AllGather(gather))
        rank, block = c_void_p(), c_void_p()
        values = np.arange(3000, dtype=np.float32)
        host, size = c_void_p(values.ctypes.data), c_size_t(values.nbytes)
        assert not error_of("CreateRank", programs[index], byref(options), byref(rank))
        assert not error_of("Allocate", rank, size, byref(block))
        assert not error_of("CopyToDevice", rank, block, host, size)

        def call(*starts):
            x, y = (Tensor(block.value + 4 * s, F32, 1, (c_int64 * 1)(COUNT)) for s in starts)
            return error_of("Call", rank, b"sum", byref(x), 1, byref(y), 1)

        assert call(4, 4) == "result 0 of sum overlaps argument 0"
        assert call(1, 1504) == "argument 0 of sum is not aligned to 16 bytes"
        assert not call(4 + 8 * index, 1504)
        assert not error_of("CopyToHost", rank, host, block, size)
        assert not error_of("DestroyRank", rank)
        return values

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run_rank, range(2)))
    for program in programs:
        runtime.commfuseCloseProgram(program)
    expected = np.arange(3000)
    expected[1504 : 1504 + COUNT] = np.arange(4, 4 + COUNT) + np.arange(12, 12 + COUNT)
    np.testing.assert_array_equal(results, [expected] * 2)
