"""No rewrite widens the error bound of the program as written, or narrows its range."""

import numpy as np
import pytest
from e2e_bounds import BoundedProgram
from e2e_random import function_of, module_of
from e2e_support import DEVICES, GPU_TARGETS, exact, execute, seeds

TOGETHER = 10
# Adding the results of bf16 GEMMs on each rank rounds them once more, by no more than they have
# been rounded already.
SLACK = 2


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("first", seeds(80)[::TOGETHER])
def test_random_programs(tmp_path, first, device):
    rng = np.random.default_rng([first, 4])
    ranks = int(rng.choice([2, 2, 3, 4]))
    programs = [BoundedProgram(seed, ranks) for seed in range(first, first + TOGETHER)]
    options = DEVICES[rng.choice(GPU_TARGETS) if device == "sim" else "cpu"]
    options = [*options, "--fuse", rng.choice(["auto", "always"])]
    inputs = [argument for program in programs for argument in program.inputs()]
    outputs = execute(tmp_path, module_of(function_of(programs), ranks), inputs, *options)
    expected = [result for program in programs for result in program.results]
    for actual, result in zip(outputs, expected, strict=True):
        known = np.isfinite(result.error)
        with np.errstate(invalid="ignore"):
            error = np.abs(exact(np.array(actual)) - result.data)[known]
        excess = np.nan_to_num(error - SLACK * result.error[known], nan=np.inf).max(initial=0)
        assert excess <= 0, f"{result.name} of {tmp_path}/program.mlir, with {options}"
