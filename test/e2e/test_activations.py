"""Activations in a GEMM's epilogue, against float64."""

import math
import re

import numpy as np
import pytest
from e2e_support import (
    DEVICES,
    EPSILON,
    exact,
    execute,
    function,
    normal,
    one_group,
    tensor,
    to_ptx,
)
from runtime_support import DTYPES
from test_tiles import wgmma

erfc = np.vectorize(math.erfc)
# Each takes %x to %y, in f32.
FORMS = {
    "gelu": (
        """%u = arith.mulf %x, %root : f32
        %e = math.erf %u : f32
        %s = arith.addf %e, %one : f32
        %h = arith.mulf %x, %half : f32
        %y = arith.mulf %h, %s : f32""",
        lambda x: x / 2 * erfc(-x / math.sqrt(2)),
    ),
    "tanh": (
        """%t = math.tanh %x : f32
        %s = arith.addf %one, %t : f32
        %y = arith.mulf %x, %s : f32""",
        lambda x: 2 * x / (1 + np.exp(-2 * x)),
    ),
    "silu": (
        """%n = arith.negf %x : f32
        %e = math.exp %n : f32
        %s = arith.addf %e, %one : f32
        %y = arith.divf %x, %s : f32""",
        lambda x: x / (1 + np.exp(-x)),
    ),
}


def elementwise(form, kind, dtype, inputs):
    """Makes %out from the first of `inputs`, times the second if there is one."""
    identity = "affine_map<(i, j) -> (i, j)>"
    gated = f"%up = arith.extf %b : {dtype} to f32\n%z = arith.mulf %y, %up : f32"
    names = ", ".join(f"%{name}: {dtype}" for name in [*"ab"[: len(inputs)], "unused"])
    return f"""
      %one = arith.constant 1.0 : f32
      %half = arith.constant 0.5 : f32
      %root = arith.constant 0.70710678 : f32
      %init = tensor.empty() : {kind}
      %out = linalg.generic {{indexing_maps = [{", ".join([identity] * (len(inputs) + 1))}],
          iterator_types = ["parallel", "parallel"]}}
          ins({", ".join(inputs)} : {", ".join([kind] * len(inputs))}) outs(%init : {kind}) {{
      ^bb0({names}):
        %x = arith.extf %a : {dtype} to f32
        {FORMS[form][0]}
        {gated * (len(inputs) > 1)}
        %r = arith.truncf {"%z" if len(inputs) > 1 else "%y"} : f32 to {dtype}
        linalg.yield %r : {dtype}
      }} -> {kind}"""


def activated_gemm(form, dtype, m, n, k, tile, bias=False):
    x, w, y = tensor(dtype, m, k), tensor(dtype, n, k), tensor(dtype, m, n)
    arguments = {"lhs": x, "w": w} | ({"bias": tensor(dtype, n)} if bias else {})
    types = ", ".join(arguments.values())
    body = f"%p = commfuse.gemm %lhs, %w transposed {'bias %bias' * bias} tile {tile}"
    body += f" : ({types}) -> {y}" + elementwise(form, y, dtype, ["%p"])
    return function(arguments, body, {"out": y})


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("form", FORMS)
def test_every_finite_input(tmp_path, form, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[dtype])
    lhs = np.where(np.isfinite(values.astype(np.float32)), values, values[0]).reshape(-1, 32)
    text = activated_gemm(form, dtype, len(lhs), 32, 32, wgmma(128, 32))
    assert "ex2.approx.ftz" in to_ptx(text)
    identity = np.eye(32).astype(DTYPES[dtype])
    ((actual,),) = execute(tmp_path, text, [[lhs], [identity]], *DEVICES["h100-sxm"])
    with np.errstate(over="ignore"):
        x, expected = exact(lhs), FORMS[form][1](exact(lhs))
        fits = np.isfinite(exact(expected.astype(DTYPES[dtype])))
    # One rounding, an eighth more, and what the written form loses where it adds 1 in f32.
    least = 2.0**-25 if dtype == "f16" else 2.0**-126
    bound = 1.125 * EPSILON[dtype] * abs(expected) + 2.0**-25 * np.minimum(abs(x), 8) + least
    assert (abs(exact(actual) - expected) <= bound)[fits].all()
    assert np.isinf(exact(actual)[~fits]).all()


def swiglu(ranks, rows, n, k, transposed, plan):
    x, y = tensor("bf16", rows, k), tensor("bf16", ranks * rows, n)
    w = tensor("bf16", *((n, k) if transposed else (k, n)))
    how = " transposed" * transposed
    body = f"""%p:2 = commfuse.all_gather_gemm %lhs [%g{how}, %v{how}] over {one_group(ranks)}
        {plan} : ({x}, {w}, {w}) -> ({y}, {y})"""
    body += elementwise("silu", y, "bf16", ["%p#0", "%p#1"])
    return function({"lhs": x, "g": w, "v": w}, body, {"out": y})


@pytest.mark.parametrize(
    ("tile", "transposed", "collectives", "is_paired"),
    [
        (wgmma(128, 96), True, "copies", True),
        (wgmma(64, 128, cluster=2, pingPong=True), True, "copies", True),
        (wgmma(128, 256, 4, cluster=2), False, "copies", True),
        (wgmma(64, 128, cluster=2, sharesLhs=True, splits=2), False, "copies", True),
        (wgmma(128, 128), True, "nccl-no-windows", True),
        (wgmma(128, 192), False, "copies", False),
    ],
)
def test_swiglu(tmp_path, tile, transposed, collectives, is_paired):
    ranks, rows, n, k = 2, 70, 200, 136
    text = swiglu(ranks, rows, n, k, transposed, f"tile {tile}")
    assert bool(re.search(r"\.entry all_gather_gemm\w*_paired", to_ptx(text))) == is_paired
    rng = np.random.default_rng(2)
    lhs = [normal(rng, "bf16", rows, k, scale=k**-0.5) for _ in range(ranks)]
    shape = (n, k) if transposed else (k, n)
    gates, ups = ([normal(rng, "bf16", *shape) for _ in range(ranks)] for _ in "gu")
    options = [*DEVICES["h100-sxm"], "--sim-collectives", collectives]
    (actual,) = execute(tmp_path, text, [lhs, gates, ups], *options)
    for rank in range(ranks):
        gate, up = (
            exact(np.concatenate(lhs)) @ exact(w[rank].T if transposed else w[rank])
            for w in (gates, ups)
        )
        expected = FORMS["silu"][1](gate) * up
        np.testing.assert_allclose(exact(actual[rank]), expected, 6 * EPSILON["bf16"], 1e-5)
