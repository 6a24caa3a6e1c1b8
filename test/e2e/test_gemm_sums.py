"""A sum of GEMMs before a reduce-scatter, as in the backward pass of QKV."""

import numpy as np
import pytest
from e2e_support import (
    DEVICES,
    assert_equal,
    exact,
    execute,
    function,
    one_group,
    schedules_of,
    small_integers,
    steps_of,
    tensor,
)

RANKS, ROWS, COLUMNS = 3, 3 * 70, 136
WITHOUT_PEERS = [*DEVICES["h100-sxm"], "--sim-collectives", "nccl-no-windows"]


def summed_gemms(dtype, result, depths, transposed):
    """The second GEMM has a bias."""
    whole = tensor(result, "?", COLUMNS)
    arguments, lines = {"b": tensor(result, COLUMNS)}, []
    for i, k in enumerate(depths):
        x = tensor(dtype, "?", k)
        w = tensor(dtype, *((COLUMNS, k) if transposed else (k, COLUMNS)))
        arguments |= {f"x{i}": f"{x} {{commfuse.max_size = {2 * ROWS}}}", f"w{i}": w}
        types = ", ".join([x, w, arguments["b"]][: 2 + (i == 1)])
        weight = f"%w{i}" + " transposed" * transposed + " bias %b" * (i == 1)
        lines.append(f"%p{i} = commfuse.gemm %x{i}, {weight} : ({types}) -> {whole}")
    lines += [
        f"%s = arith.addf %p0, %p1 : {whole}",
        f"%t = arith.addf %s, %p2 : {whole}",
        f"%y = commfuse.reduce_scatter sum %t dim 0 over {one_group(RANKS)} : {whole} -> {whole}",
    ]
    return function(arguments, "\n".join(lines), {"y": whole})


@pytest.mark.parametrize("options", [*DEVICES.values(), WITHOUT_PEERS], ids=[*DEVICES, "nccl"])
@pytest.mark.parametrize(
    ("dtype", "result", "depths", "transposed"),
    [("bf16", "f32", (200, 8, 72), False), ("f16", "f16", (16, 7, 9), True)],
)
def test_three_gemms_are_one_launch(tmp_path, options, dtype, result, depths, transposed):
    rng = np.random.default_rng(8)

    def on_ranks(dtype, *shape):
        return [small_integers(rng, dtype, *shape) for _ in range(RANKS)]

    inputs = [on_ranks(result, COLUMNS)]
    expected = sum(map(exact, inputs[0]))
    for k in depths:
        xs = on_ranks(dtype, ROWS, k)
        ws = on_ranks(dtype, *((COLUMNS, k) if transposed else (k, COLUMNS)))
        inputs += [xs, ws]
        for x, w in zip(xs, ws, strict=True):
            expected = expected + exact(x) @ exact(w.T if transposed else w)

    text = summed_gemms(dtype, result, depths, transposed)
    (parts,) = execute(tmp_path, text, inputs, *options, "--fuse", "always")
    assert_equal(np.concatenate(parts), expected)
    (schedule,) = schedules_of(text, "--fuse", "always")
    assert sorted(gemm["k"] for gemm in steps_of(schedule, "gemm")) == sorted(depths)
