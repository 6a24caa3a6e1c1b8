"""Reductions that a GPU shares between lanes, parts and two kernels."""

import numpy as np
import pytest
from e2e_support import (
    DEVICES,
    assert_equal,
    exact,
    execute_calls,
    function,
    schedules_of,
    small_integers,
    steps_of,
    tensor,
)

COMBINERS = {
    "addf": ("f32", np.sum, "0.0"),
    "maximumf": ("bf16", np.max, "-1.0e4"),
    "addi": ("i64", np.sum, "0"),
    "minsi": ("i8", np.min, "100"),
}


def reduction(combiner, shape, axes, dynamic=False):
    """Of an argument. The first dimension may vary."""
    dtype, _, start = COMBINERS[combiner]
    sizes = ["?" if dynamic else shape[0], *shape[1:]]
    kept = [size for axis, size in enumerate(sizes) if axis not in axes]
    whole, result = tensor(dtype, *sizes), tensor(dtype, *kept)
    body = f"""
      %c0 = arith.constant 0 : index
      %rows = tensor.dim %x, %c0 : {whole}
      %start = arith.constant {start} : {dtype}
      %empty = tensor.empty({"%rows" * ("?" in kept)}) : {result}
      %init = linalg.fill ins(%start : {dtype}) outs(%empty : {result}) -> {result}
      %y = linalg.reduce {{ arith.{combiner} }} ins(%x : {whole}) outs(%init : {result})
          dimensions = {[*axes]}"""
    bound = f" {{commfuse.max_size = {shape[0]}}}" * dynamic
    return function({"x": whole + bound}, body, {"y": result})


def count_threads(text):
    """Of each kernel."""
    dispatches = [step for each in schedules_of(text) for step in steps_of(each, "dispatch")]
    return [step["kernel"]["blocks"] * step["kernel"]["threads"] for step in dispatches]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("combiner", "shape", "axes"),
    [
        ("addf", (67, 301), (0, 1)),
        ("addf", (701, 5), (0,)),
        ("addf", (3, 4099), (1,)),
        ("addf", (9, 4, 333), (0, 2)),
        ("addf", (5, 130, 3), (1,)),
        ("addf", (7, 9), (0,)),
        ("maximumf", (2, 5003), (1,)),
        ("addi", (20011,), (0,)),
        ("minsi", (3, 70), (1,)),
    ],
    ids=str,
)
def test_against_numpy(tmp_path, combiner, shape, axes, dynamic):
    dtype, reduce, _ = COMBINERS[combiner]
    rng = np.random.default_rng(8)
    calls = []
    for rows in (shape[0], 1 if dynamic else shape[0]):
        values = exact(small_integers(rng, dtype, rows, *shape[1:]))
        # Only one term decides a maximum or a minimum.
        values.flat[rng.integers(values.size, size=2)] = 50, -50
        calls.append([[values.astype(small_integers(rng, dtype, 1).dtype)]])
    text = reduction(combiner, shape, axes, dynamic)
    for actual, ((x,),) in zip(
        execute_calls(tmp_path, text, calls, *DEVICES["h100-sxm"]), calls, strict=True
    ):
        assert_equal(actual, [reduce(exact(x), axes)])


@pytest.mark.parametrize("axes", [(0, 1), (0,), (1,)], ids=str)
def test_a_large_sum_fills_the_chip(axes):
    # An H100 has 132 multiprocessors, and about 1,000 threads on each hide the memory's latency.
    assert max(count_threads(reduction("addf", (4096, 4096), axes))) >= 132 * 990
