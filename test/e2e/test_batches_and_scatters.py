"""A batch of products is one call of the library, and a scatter is one kernel."""

import numpy as np
import pytest
from e2e_support import (
    DEVICES,
    assert_equal,
    exact,
    execute,
    execute_calls,
    function,
    normal,
    schedules_of,
    small_integers,
    steps_of,
    tensor,
)

on_cpu_and_sim = pytest.mark.parametrize("device", ["cpu", "h100-sxm"])


@on_cpu_and_sim
@pytest.mark.parametrize("varying", ["", "b", "m"])
@pytest.mark.parametrize(
    ("lhs", "weight", "dtype"),
    [("bmk", "bkn", "f32"), ("bmk", "bnk", "bf16"), ("kbm", "bnk", "f16"), ("bkm", "nbk", "f32")],
)
def test_a_batch_of_products(tmp_path, device, varying, lhs, weight, dtype):
    sizes = {"b": 6, "m": 18, "n": 19, "k": 17}

    def kind(loops, element=dtype):
        return tensor(element, *("?" if loop == varying else sizes[loop] for loop in loops))

    def declare(loops, element=dtype):
        bound = f" {{commfuse.max_size = {sizes.get(varying)}}}"
        return kind(loops, element) + bound * (varying in set(loops))

    maps = ", ".join(
        f"affine_map<(b, m, n, k) -> ({', '.join(each)})>" for each in (lhs, weight, "bmn")
    )
    result = kind("bmn", "f32")
    body = f"""%y = linalg.contract indexing_maps = [{maps}]
        ins(%x, %w : {kind(lhs)}, {kind(weight)}) outs(%z : {result}) -> {result}"""
    arguments = {"x": declare(lhs), "w": declare(weight), "z": declare("bmn", "f32")}
    text = function(arguments, body, {"y": result})
    (gemm,) = (step for each in schedules_of(text) for step in steps_of(each, "gemm"))
    assert gemm["matrices"] == 6

    rng, calls = np.random.default_rng(3), []
    for size in [sizes[varying], 1, 4] if varying else [0]:
        now = sizes | {varying: size}
        shapes = [(dtype, lhs), (dtype, weight), ("f32", "bmn")]
        calls.append([[small_integers(rng, t, *map(now.get, loops))] for t, loops in shapes])
    outputs = execute_calls(tmp_path, text, calls, *DEVICES[device])
    for ([x], [w], [z]), actual in zip(calls, outputs, strict=True):
        assert_equal(actual, [np.einsum(f"{lhs},{weight}->bmn", exact(x), exact(w)) + z])


@on_cpu_and_sim
@pytest.mark.parametrize("reduction", ["", "sum", "min", "max"])
@pytest.mark.parametrize(
    ("dtype", "shape", "dim", "count"),
    [
        ("f32", [50, 7], 0, 300),
        ("bf16", [3, 9, 2], 1, 20),
        ("i8", [700], 0, 900),
        ("f64", [2, 3], 1, 0),
    ],
)
def test_slices_are_scattered_in_order(tmp_path, device, reduction, dtype, shape, dim, count):
    given = [*shape[:dim], count, *shape[dim + 1 :]]
    kinds = {"u": tensor(dtype, *given), "x": tensor(dtype, *shape), "i": tensor("i64", count)}
    body = f"""%y = commfuse.index_update {reduction} %u into %x at %i dim {dim}
        : {", ".join(kinds.values())} -> {kinds["x"]}"""
    # The old value must survive too.
    text = function(kinds, body, {"y": kinds["x"], "x": kinds["x"]})
    rng = np.random.default_rng(4)
    draw = small_integers if dtype == "i8" else normal
    u, x = draw(rng, dtype, *given), draw(rng, dtype, *shape)
    indices = rng.integers(-2, shape[dim] + 2, count)
    indices[:1] = 1 << 32

    expected = np.moveaxis(x.copy(), dim, 0)
    combine = {"sum": np.add, "min": np.minimum, "max": np.maximum}.get(reduction)
    for index, update in zip(indices, np.moveaxis(u, dim, 0), strict=True):
        if 0 <= index < shape[dim]:
            expected[index] = combine(expected[index], update) if combine else update
    (y,), (old,) = execute(tmp_path, text, [[u], [x], [indices]], *DEVICES[device])
    np.testing.assert_array_equal(exact(y), exact(np.moveaxis(expected, 0, dim)))
    np.testing.assert_array_equal(exact(old), exact(x))
