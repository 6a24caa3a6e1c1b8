"""Inputs at which a rewrite or a narrow sum would lose range or precision."""

import commfuse
import numpy as np
import pytest
from e2e_support import exact, function, tensor
from runtime_support import DTYPES

BF16 = DTYPES["bf16"]
pytestmark = pytest.mark.parametrize("device", ["cpu", "sim"])


@pytest.mark.parametrize("choices", [{}, {"deterministic": True}, {"fuse": "always"}], ids=str)
@pytest.mark.parametrize("collective", ["all_reduce", "reduce_scatter"])
@pytest.mark.parametrize(
    "dtype, terms, total",
    [("f16", [(40000, 40000), (-40000, -39008)], 992), ("bf16", [(1024, 1), (-1024, 1)], 2)],
)
def test_terms_that_cancel_across_ranks(device, choices, collective, dtype, terms, total):
    whole = result = tensor(dtype, 2)
    rest = f"over [[0, 1]] : {whole}"
    if collective == "reduce_scatter":
        result = tensor(dtype, 1)
        rest = f"dim 0 {rest} -> {result}"
    body = f"""%x = commfuse.{collective} sum %a {rest}
        %y = commfuse.{collective} sum %b {rest}
        %z = arith.addf %x, %y : {result}"""
    program = commfuse.compile(
        function({"a": whole, "b": whole}, body, {"z": result}), device, **choices
    )
    for (z,) in program.run([[np.full(2, v, DTYPES[dtype]) for v in own] for own in terms]):
        assert (z == total).all()


def norm(dtype, summed):
    """`summed` makes the f32 value %h of the all-reduced %a and of %other."""
    end = f"%s = arith.truncf %o : f32 to {dtype}\nlinalg.yield %s"
    end = "linalg.yield %o" if dtype == "f32" else end
    body = f"""%eps = arith.constant 1.0e-5 : f32
      %n = arith.constant 64.0 : f32
      %zero = arith.constant dense<0.0> : tensor<64xf32>
      %a = commfuse.all_reduce sum %x over [[0, 1]] : !t
      {summed}
      %squares = linalg.reduce ins(%h : !w) outs(%zero : tensor<64xf32>) dimensions = [1]
          (%v: f32, %sum: f32) {{
        %q = arith.mulf %v, %v : f32
        %o = arith.addf %sum, %q : f32
        linalg.yield %o : f32
      }}
      %e = tensor.empty() : !t
      %y = linalg.generic {{indexing_maps = [#id, affine_map<(m, n) -> (m)>, #id],
                           iterator_types = ["parallel", "parallel"]}}
          ins(%h, %squares : !w, tensor<64xf32>) outs(%e : !t) {{
      ^bb0(%v: f32, %q: f32, %u: {dtype}):
        %m = arith.divf %q, %n : f32
        %p = arith.addf %m, %eps : f32
        %r = math.rsqrt %p : f32
        %o = arith.mulf %v, %r : f32
        {end} : {dtype}
      }} -> !t"""
    aliases = f"!t = {tensor(dtype, 64, 64)}\n!w = tensor<64x64xf32>\n"
    aliases += "#id = affine_map<(m, n) -> (m, n)>\n"
    return aliases + function({"x": "!t", "other": "!t"}, body, {"y": "!t"})


def normalized(h):
    return h / np.sqrt((h**2).mean(axis=1, keepdims=True) + 1e-5)


def test_a_norm_of_a_sum_that_f16_cannot_hold(device):
    summed = """%a32 = arith.extf %a : !t to !w
      %other32 = arith.extf %other : !t to !w
      %h = arith.addf %a32, %other32 : !w"""
    text = norm("f16", summed)
    assert (
        "norm" in commfuse.plan(text, target="h100-sxm")["functions"][0]["decisions"][0]["choice"]
    )
    x, residual = np.ones((2, 64, 64), np.float16)
    x[0, 0], residual[0, 0] = 20000, 30000
    for (y,) in commfuse.compile(text, device).run([[x, residual]] * 2):
        np.testing.assert_allclose(y, normalized(2 * exact(x) + residual), rtol=2**-10)


def test_a_norm_whose_residual_comes_from_the_all_reduce(device):
    text = norm("f32", "%g = arith.mulf %a, %other : !t\n%h = arith.addf %a, %g : !t")
    x, gate = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    for (y,) in commfuse.compile(text, device).run([[x, gate]] * 2):
        np.testing.assert_allclose(y, normalized(2 * exact(x) * (1 + exact(gate))), atol=1e-5)


@pytest.mark.parametrize(
    "op, types, shapes, bound",
    [
        ("batch_matmul", ["2x7x1024", "2x1024x8", "2x7x8"], [(2, 7, 1024), (2, 1024, 8)], 0),
        ("matmul", ["8x?", "?x8", "8x8"], [(8, 1024), (1024, 8)], 2048),
        ("matmul", ["64x?", "?x64", "64x64"], [(64, 1024), (1024, 64)], 4096),
        ("matvec", ["8x1024", "1024", "8"], [(8, 1024), 1024], 0),
    ],
)
def test_a_product_of_ones_counts_past_256(device, op, types, shapes, bound):
    a, b, y = (tensor("bf16", shape) for shape in types)
    body = f"""%z = arith.constant dense<0.0> : {y}
        %y = linalg.{op} ins(%a, %b : {a}, {b}) outs(%z : {y}) -> {y}"""
    limit = f" {{commfuse.max_size = {bound}}}" * bool(bound)
    program = commfuse.compile(function({"a": a + limit, "b": b + limit}, body, {"y": y}), device)
    assert (program.run([[np.ones(shape, BF16) for shape in shapes]])[0][0] == 1024).all()


def test_a_long_softmax(device):
    kind = tensor("bf16", 1, 4096)
    body = f"""%e = tensor.empty() : {kind}
        %y = linalg.softmax dimension(1) ins(%x : {kind}) outs(%e : {kind}) -> {kind}"""
    x = np.random.default_rng(0).standard_normal((1, 4096)).astype(BF16)
    [[y]] = commfuse.compile(function({"x": kind}, body, {"y": kind}), device).run([[x]])
    np.testing.assert_allclose(exact(y), np.exp(exact(x)) / np.exp(exact(x)).sum(), rtol=2**-7)


def descend(device, dtype, ids, steps, rate):
    """Returns a row of ones after that many steps, each with as many ids of a gradient of one."""
    table, slope, index = tensor(dtype, 4, 256), tensor(dtype, ids, 256), tensor("i32", ids)
    body = f"""%rate = arith.constant dense<{rate}> : tensor<f32>
        %new = commfuse.embedding_update [(%table, %ids, %lengths, %slope) <sum>] rate %rate
            over [[0]] : ({table}, {index}, {index}, {slope}, tensor<f32>) -> {table}"""
    arguments = {"table": table, "ids": index, "lengths": index, "slope": slope}
    program = commfuse.compile(function(arguments, body, {"new": table}), device)
    rest = np.zeros(ids, np.int32), np.ones(ids, np.int32), np.ones((ids, 256), DTYPES[dtype])
    rows = np.ones((4, 256), DTYPES[dtype])
    for _ in range(steps):
        [[rows]] = program.run([[rows, *rest]])
    assert (rows[1:] == 1).all()
    return exact(rows[0])


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_small_gradients_of_one_batch_add_up(device, dtype):
    np.testing.assert_allclose(descend(device, dtype, 500, 1, 0.001), 0.5, atol=1e-6)


@pytest.mark.parametrize("dtype, rate", [("bf16", 0.001), ("f16", 0.0001)])
def test_steps_below_half_a_unit_add_up(device, dtype, rate):
    row = descend(device, dtype, 1, 40, rate)
    assert 1 - row.mean() == pytest.approx(40 * rate, rel=0.1)
    # The same random numbers at each step would move an element always or never.
    assert row.std() < 15 * rate
