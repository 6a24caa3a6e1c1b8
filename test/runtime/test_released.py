"""What the first release stored, all made from released/program.mlir, against NumPy."""

import ctypes
import shutil
from pathlib import Path

import commfuse
import numpy as np
import pytest
from e2e_support import assert_equal, keyed, output_of, tool
from runtime_support import BUILD, evaluate

RELEASED = Path(__file__).with_name("released")
WAYS = {
    "cpu": ["abi1-cpu.so"],
    "sim": ["abi1-cuda.so", "--device", "sim"],
    "nccl": ["abi1-cuda.so", "--device", "sim", "--sim-collectives", "nccl", "--graph"],
    "source": ["program.mlir"],
    "decided": ["decided.mlir", "--device", "sim"],
    "profile": ["program.mlir", "--device", "sim", "--target", RELEASED / "profile.json"],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_stored_file_gives_right_results(tmp_path, way):
    name, *flags = WAYS[way]
    program = Path(shutil.copy(RELEASED / name, tmp_path))
    check(program, *flags)
    assert program.read_bytes() == (RELEASED / name).read_bytes()


@pytest.mark.parametrize("way", ["cpu", "sim"])
def test_the_c_runtime_names_the_command_that_upgrades(tmp_path, way):
    name, *flags = WAYS[way]
    runtime = ctypes.CDLL(BUILD / "lib" / "libcommfuse_runtime.so")
    runtime.commfuseGetLastError.restype = ctypes.c_char_p

    def refusal_of(path):
        opened = ctypes.c_void_p()
        if runtime.commfuseOpenProgram(bytes(path), ctypes.byref(opened)):
            return runtime.commfuseGetLastError().decode()
        runtime.commfuseCloseProgram(opened)
        return None

    assert "commfuse-compile OLD.so -o NEW.so" in refusal_of(RELEASED / name)
    upgraded = tmp_path / "new.so"
    output_of("commfuse-compile", RELEASED / name, "-o", upgraded)
    assert refusal_of(upgraded) is None
    check(upgraded, *flags)
    again = tool("commfuse-compile", upgraded, "-o", tmp_path / "newer.so")
    assert "only one below 2 needs an upgrade" in again.stderr


@pytest.mark.parametrize(("name", "device"), [("abi1-cpu.so", "cpu"), ("abi1-cuda.so", "sim")])
def test_python_upgrades_as_it_loads(name, device):
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    results = commfuse.load(RELEASED / name, device).run([[own] for own in x], function="sum")
    assert_equal(results, [[x.sum(0)]] * 2)


def check(program, *flags):
    rng = np.random.default_rng(0)

    def draw(dtype, *shape):
        return rng.integers(-1, 2, (2, *shape)).astype(dtype)

    def call(function, *arguments):
        outputs = evaluate(program, keyed(arguments), "--entry", function, *flags)
        return [[outputs[f"out{i}.{rank}"] for rank in (0, 1)] for i in range(len(outputs) // 2)]

    x, up, down = (draw(np.float16, *shape) for shape in [(8, 16), (16, 24), (24, 16)])
    whole = x.reshape(16, 16).astype(np.float64)
    assert_equal(call("mlp", x, up, down), [(whole @ up @ down).sum(0).reshape(2, 8, 16)])

    x = draw(np.float32, 4)
    assert_equal(call("sum", x), [[x.sum(0)] * 2])

    rows, counts = np.arange(16, dtype=np.float32).reshape(2, 4, 2), np.array([[1, 2], [2, 0]])
    received, received_counts = call("exchange", rows, counts)
    assert_equal(received_counts, counts.T)
    zeros = [0, 0]
    assert_equal(received, [[rows[0, 0], *rows[1, :2], zeros], [*rows[0, 1:3], zeros, zeros]])
