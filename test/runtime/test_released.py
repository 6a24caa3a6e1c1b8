"""Programs that the first release compiled from released/program.mlir, against NumPy."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from e2e_support import assert_equal, keyed
from runtime_support import evaluate

RELEASED = Path(__file__).with_name("released")
WAYS = {
    "cpu": ["abi1-cpu.so"],
    "sim": ["abi1-cuda.so", "--device", "sim"],
    "nccl": ["abi1-cuda.so", "--device", "sim", "--sim-collectives", "nccl", "--graph"],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_program_of_format_1_gives_right_results(tmp_path, way):
    name, *flags = WAYS[way]
    program = Path(shutil.copy(RELEASED / name, tmp_path))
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
