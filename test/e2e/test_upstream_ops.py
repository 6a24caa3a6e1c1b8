"""What the commfuse dialect leaves to upstream's dialects and passes."""

import math
import subprocess

import numpy as np
import pytest
from e2e_support import (
    DEVICES,
    EPSILON,
    EXAMPLES,
    TOOLKIT,
    assert_close,
    assert_equal,
    exact,
    execute,
    function,
    normal,
    rounded,
    small_integers,
    tensor,
)

pytestmark = pytest.mark.parametrize("device", ["cpu", "h100-sxm"])


def run_on_one_rank(directory, device, arguments, body, results, *inputs):
    text = function(arguments, body, results)
    outputs = execute(directory, text, [[value] for value in inputs], *DEVICES[device])
    return [ranks[0] for ranks in outputs]


def test_decode_example(tmp_path, device):
    rng = np.random.default_rng(15)
    shapes = [(16, 64), (64, 512), (16, 512)]
    x, w, residual = inputs = [[normal(rng, "bf16", *s) for _ in range(8)] for s in shapes]
    (outputs,) = execute(tmp_path, (EXAMPLES / "decode.mlir").read_text(), inputs, *DEVICES[device])
    total = exact(np.hstack(x)) @ exact(np.vstack(w))
    assert_close(outputs, total + exact(np.array(residual)), "bf16", 3)


def test_reshard_example(tmp_path, device):
    whole = normal(np.random.default_rng(16), "bf16", 256, 8, 64)
    text = (EXAMPLES / "reshard.mlir").read_text()
    (outputs,) = execute(tmp_path, text, [np.split(whole, 4)], *DEVICES[device])
    assert_equal(np.concatenate(outputs, 1), exact(whole))


MATH = {
    "absf": np.abs,
    "ceil": np.ceil,
    "erf": np.vectorize(math.erf),
    "exp": np.exp,
    "floor": np.floor,
    "log": np.log,
    "rsqrt": lambda x: x**-0.5,
    "roundeven": np.rint,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}
FROM_THE_TOOLKIT = {"sin": np.sin, "cos": np.cos}


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("ops", [MATH, FROM_THE_TOOLKIT], ids=["built in", "toolkit"])
def test_math(tmp_path, device, dtype, ops):
    if ops is FROM_THE_TOOLKIT and device != "cpu" and not TOOLKIT.exists():
        pytest.skip("sines on a GPU need the CUDA toolkit's libdevice")
    kind = tensor(dtype, 300)
    x = np.abs(normal(np.random.default_rng(9), dtype, 300, scale=2))
    body = "\n".join(f"%{name} = math.{name} %x : {kind}" for name in ops)
    outputs = run_on_one_rank(tmp_path, device, {"x": kind}, body, dict.fromkeys(ops, kind), x)
    for actual, compute in zip(outputs, ops.values(), strict=True):
        assert_close(actual, compute(exact(x)), dtype, 8 if dtype == "f32" else 1.1)


@pytest.mark.parametrize("narrow", ["bf16", "f16"])
@pytest.mark.parametrize("wide", ["f32", "f64"])
def test_rounding(tmp_path, device, wide, narrow):
    x = normal(np.random.default_rng(10), wide, 64)
    x[:6] = [np.nan, np.inf, -0.0, 1 + 2**-8, 1 + 3 * 2**-11, 1e-7]
    expected = rounded(x, narrow)
    if wide == "f64":
        # Just off a tie, which rounding to f32 first would turn into one.
        step = 2 * EPSILON[narrow]
        x[6:8] = [1 + step / 2 + 2**-40, 1 + 3 * step / 2 - 2**-40]
        expected[6:8] = 1 + step
    given, made = tensor(wide, 64), tensor(narrow, 64)
    body = f"%y = arith.truncf %x : {given} to {made}\n%z = arith.extf %y : {made} to {given}"
    y, z = run_on_one_rank(tmp_path, device, {"x": given}, body, {"y": made, "z": given}, x)
    assert_equal([y, exact(z).astype(y.dtype)], [expected] * 2)


@pytest.mark.parametrize("rows", ["5", "?"])
@pytest.mark.parametrize("width", [7, 40, 77])
def test_reductions_and_softmax(tmp_path, device, rows, width):
    matrix, row = tensor("f32", rows, width), tensor("f32", width)
    body = f"""
      %zero = arith.constant dense<0.0> : {row}
      %sums = linalg.reduce {{arith.addf}} ins(%x : {matrix}) outs(%zero : {row}) dimensions = [0]
      %soft = linalg.softmax dimension(1) ins(%x : {matrix}) outs(%x : {matrix}) -> {matrix}"""
    x = normal(np.random.default_rng(11), "f32", 5, width)
    arguments = {"x": matrix + " {commfuse.max_size = 900}" * (rows == "?")}
    sums, soft = run_on_one_rank(
        tmp_path, device, arguments, body, {"sums": row, "soft": matrix}, x
    )
    assert_close(sums, exact(x).sum(0), "f32", 8)
    assert_close(soft, np.exp(exact(x)) / np.exp(exact(x)).sum(1, keepdims=True), "f32", 8)


@pytest.mark.parametrize("combine", ["addi", "maxsi", "xori"])
def test_a_row_reduction_counts_its_start_once(tmp_path, device, combine):
    matrix, column = tensor("i32", 3, 70), tensor("i32", 3)
    body = f"""%y = linalg.reduce {{arith.{combine}}} ins(%x : {matrix}) outs(%start : {column})
        dimensions = [1]"""
    x = np.random.default_rng(27).integers(-99, -9, (3, 70), np.int32)
    start = np.array([-200, 5, -11], np.int32)
    arguments = {"x": matrix, "start": column}
    (y,) = run_on_one_rank(tmp_path, device, arguments, body, {"y": column}, x, start)
    op = {"addi": np.add, "maxsi": np.maximum, "xori": np.bitwise_xor}[combine]
    assert_equal(y, op(op.reduce(x, 1), start))


@pytest.mark.parametrize("width", [6, 12, 16])
def test_an_elementwise_op_with_every_kind_of_operand(tmp_path, device, width):
    matrix, turned = tensor("i16", 3, width), tensor("i16", width, 3)
    wider, column = tensor("i16", 3, width + 1), tensor("i16", 3)
    maps = ", ".join(f"affine_map<(i, j) -> ({at})>" for at in ["i,j", "j,i", "i", "i,j", "i,j"])
    body = f"""
      %cut = tensor.extract_slice %w[0, 1] [3, {width}] [1, 1] : {wider} to {matrix}
      %y = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel", "parallel"]}}
          ins(%x, %t, %c, %cut : {matrix}, {turned}, {column}, {matrix}) outs(%x : {matrix}) {{
      ^bb0(%a: i16, %b: i16, %d: i16, %e: i16, %old: i16):
        %j = linalg.index 1 : index
        %place = arith.index_cast %j : index to i16
        %0 = arith.muli %a, %b : i16
        %1 = arith.muli %d, %e : i16
        %2 = arith.muli %old, %place : i16
        %3 = arith.addi %0, %1 : i16
        %4 = arith.addi %3, %2 : i16
        linalg.yield %4 : i16
      }} -> {matrix}"""
    rng = np.random.default_rng(28)
    shapes = [(3, width), (width, 3), (3,), (3, width + 1)]
    x, t, c, w = inputs = [small_integers(rng, "i16", *shape) for shape in shapes]
    arguments = {"x": matrix, "t": turned, "c": column, "w": wider}
    (y,) = run_on_one_rank(tmp_path, device, arguments, body, {"y": matrix}, *inputs)
    assert_equal(y, x * t.T + c[:, None] * w[:, 1:] + x * np.arange(width))


def test_views_and_branches_that_follow_the_batch(tmp_path, device):
    kind, half, padded = tensor("f32", "?", 8), tensor("f32", "?", 4), tensor("f32", "?", 5)
    body = f"""
      %c0 = arith.constant 0 : index
      %c4 = arith.constant 4 : index
      %one = arith.constant 1.0 : f32
      %rows = tensor.dim %x, %c0 : {kind}
      %right = tensor.extract_slice %x[0, 4] [%rows, 4] [1, 1] : {kind} to {half}
      %few = arith.cmpi ult, %rows, %c4 : index
      %chosen = scf.if %few -> {half} {{
        %sum = commfuse.all_reduce sum %right over [[0, 1]] : {half}
        scf.yield %sum : {half}
      }} else {{
        scf.yield %right : {half}
      }}
      %put = tensor.insert_slice %chosen into %x[0, 0] [%rows, 4] [1, 1] : {half} into {kind}
      %padded = tensor.pad %chosen low[0, 1] high[0, 0] {{
      ^bb0(%i: index, %j: index):
        tensor.yield %one : f32
      }} : {half} to {padded}"""
    results = {"put": kind, "padded": padded}
    text = function({"x": kind + " {commfuse.max_size = 6}"}, body, results)
    for rows in (3, 5):
        x = small_integers(np.random.default_rng(rows), "f32", 2, rows, 8)
        put, with_ones = execute(tmp_path, text, [x], *DEVICES[device])
        chosen = x[..., 4:] + (x[::-1, :, 4:] if rows < 4 else 0)
        assert_equal(put, np.concatenate([chosen, x[..., 4:]], 2))
        assert_equal(with_ones, np.pad(chosen, [(0, 0), (0, 0), (1, 0)], constant_values=1))


def test_views_constants_and_repeated_results(tmp_path, device):
    given, cut, padded = tensor("i32", 4, 6), tensor("i32", 2, 3), tensor("i32", 3, 5)
    joined = tensor("i32", 2, 6)
    body = f"""
      %seven = arith.constant 7 : i32
      %table = arith.constant dense<[[1, 2, 3], [4, 5, 6]]> : {cut}
      %cut = tensor.extract_slice %x[1, 0] [2, 3] [1, 2] : {given} to {cut}
      %put = tensor.insert_slice %table into %x[2, 3] [2, 3] [1, 1] : {cut} into {given}
      %joined = tensor.concat dim(1) %cut, %table : ({cut}, {cut}) -> {joined}
      %padded = tensor.pad %cut low[1, 0] high[0, 2] {{
      ^bb0(%i: index, %j: index):
        tensor.yield %seven : i32
      }} : {cut} to {padded}
      %same = tensor.cast %x : {given} to {given}"""
    results = dict(cut=cut, put=given, joined=joined, padded=padded, x=given, same=given, table=cut)
    x, table = np.arange(24, dtype=np.int32).reshape(4, 6), np.arange(1, 7).reshape(2, 3)
    outputs = run_on_one_rank(tmp_path, device, {"x": given}, body, results, x)
    put = x.copy()
    put[2:, 3:] = table
    part = x[1:3, ::2]
    with_border = np.pad(part, [(1, 0), (0, 2)], constant_values=7)
    expected = [part, put, np.hstack([part, table]), with_border, x, x, table]
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_equal(actual, wanted)


@pytest.mark.parametrize("trips", [0, 1, 3])
@pytest.mark.parametrize("rows", ["2", "?"])
def test_a_loop_over_layers_that_swaps_its_values(tmp_path, device, trips, rows):
    kind, weight, stack = tensor("f32", rows, 3), tensor("f32", 3, 3), tensor("f32", 3, 3, 3)
    body = f"""
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %trips = arith.constant {trips} : index
      %r:2 = scf.for %i = %c0 to %trips step %c1 iter_args(%a = %x, %b = %x) -> ({kind}, {kind}) {{
        %w = tensor.extract_slice %layers[%i, 0, 0] [1, 3, 3] [1, 1, 1] : {stack} to {weight}
        %p = commfuse.gemm %a, %w : ({kind}, {weight}) -> {kind}
        %s = commfuse.all_reduce sum %p over [[0, 1]] : {kind}
        %next = arith.addf %s, %b : {kind}
        scf.yield %next, %a : {kind}, {kind}
      }}"""
    rng = np.random.default_rng(12)
    x, layers = ([small_integers(rng, "f32", *s) for _ in range(2)] for s in [(2, 3), (3, 3, 3)])
    arguments = {"x": kind + " {commfuse.max_size = 64}" * (rows == "?"), "layers": stack}
    text = function(arguments, body, {"r#0": kind, "r#1": kind})
    outputs = execute(tmp_path, text, [x, layers], *DEVICES[device])
    a = b = np.array(x)
    for trip in range(trips):
        a, b = (a @ np.array(layers)[:, trip]).sum(0) + b, a
    assert_equal(outputs, [a, b])


@pytest.mark.parametrize("rows", ["4", "?"])
def test_a_batched_activation(tmp_path, device, rows):
    shard, whole = tensor("bf16", rows, 3, 8), tensor("bf16", "?" if rows == "?" else 8, 3, 8)
    weight = tensor("bf16", 8, 8)
    maps = ", ".join(f"affine_map<(s, b, n, k) -> ({ends})>" for ends in ["s,b,k", "n,k", "s,b,n"])
    body = f"""
      %zero = arith.constant 0.0 : bf16
      %all = commfuse.all_gather %x dim 0 over [[0, 1]] : {shard} -> {whole}
      %start = linalg.fill ins(%zero : bf16) outs(%all : {whole}) -> {whole}
      %p = linalg.contract indexing_maps = [{maps}]
          ins(%all, %w : {whole}, {weight}) outs(%start : {whole}) -> {whole}
      %y = commfuse.reduce_scatter sum %p dim 0 over [[0, 1]] : {whole} -> {shard}"""
    rng = np.random.default_rng(13)
    x, w = ([small_integers(rng, "bf16", *s) for _ in range(2)] for s in [(4, 3, 8), (8, 8)])
    arguments = {"x": shard + " {commfuse.max_size = 10}" * (rows == "?"), "w": weight}
    text = function(arguments, body, {"y": shard})
    (outputs,) = execute(tmp_path, text, [x, w], *DEVICES[device], "--fuse", "always")
    assert_equal(np.concatenate(outputs), exact(np.concatenate(x)) @ exact(np.array(w)).sum(0).T)


ANNOTATED = """
shard.grid @g(shape = 2)
func.func @main(%x: tensor<4x6xf32>, %w: tensor<6x8xf32>, %c: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %columns = shard.sharding @g split_axes = [[], [0]] : !shard.sharding
  %rows = shard.sharding @g split_axes = [[0]] : !shard.sharding
  %whole = shard.sharding @g split_axes = [[]] : !shard.sharding
  %x1 = shard.shard %x to %columns : tensor<4x6xf32>
  %x2 = shard.shard %x1 to %columns annotate_for_users : tensor<4x6xf32>
  %w1 = shard.shard %w to %rows : tensor<6x8xf32>
  %w2 = shard.shard %w1 to %rows annotate_for_users : tensor<6x8xf32>
  %c1 = shard.shard %c to %whole : tensor<4x8xf32>
  %c2 = shard.shard %c1 to %whole annotate_for_users : tensor<4x8xf32>
  %p = linalg.matmul ins(%x2, %w2 : tensor<4x6xf32>, tensor<6x8xf32>)
      outs(%c2 : tensor<4x8xf32>) -> tensor<4x8xf32>
  %p1 = shard.shard %p to %whole : tensor<4x8xf32>
  %p2 = shard.shard %p1 to %rows annotate_for_users : tensor<4x8xf32>
  return %p2 : tensor<4x8xf32>
}
"""


def test_what_the_upstream_partitioner_makes(tmp_path, device):
    partition = "--pass-pipeline=builtin.module(func.func(shard-partition))"
    text = subprocess.check_output(["mlir-opt-22", partition], input=ANNOTATED, text=True)
    rng = np.random.default_rng(14)
    x, w, c = (small_integers(rng, "f32", *shape) for shape in [(4, 6), (6, 8), (4, 8)])
    inputs = [np.split(x, 2, 1), np.split(w, 2), [c, c]]
    (outputs,) = execute(tmp_path, text, inputs, *DEVICES[device])
    assert_equal(np.concatenate(outputs), x @ w + c)


def test_empty_parts(tmp_path, device):
    body = """%one = arith.constant 1.0 : f32
      %joined = tensor.concat dim(0) %x, %none
          : (tensor<2x3xf32>, tensor<0x3xf32>) -> tensor<2x3xf32>
      %nothing = tensor.concat dim(1) %none, %none
          : (tensor<0x3xf32>, tensor<0x3xf32>) -> tensor<0x6xf32>
      %padded = tensor.pad %nothing low[2, 0] high[0, 1] {
        ^bb0(%i: index, %j: index):
        tensor.yield %one : f32
      } : tensor<0x6xf32> to tensor<2x7xf32>"""
    arguments = {"x": tensor("f32", 2, 3), "none": tensor("f32", 0, 3)}
    results = {"joined": tensor("f32", 2, 3), "padded": tensor("f32", 2, 7)}
    x = np.arange(6, dtype="f").reshape(2, 3)
    joined, padded = run_on_one_rank(tmp_path, device, arguments, body, results, x, x[:0])
    assert_equal(joined, x)
    assert_equal(padded, np.ones((2, 7)))


def test_a_view_of_an_empty_product(tmp_path, device):
    body = """%p = commfuse.gemm %x, %w : (tensor<2x3xf32>, tensor<3x0xf32>) -> tensor<2x0xf32>
      %view = tensor.expand_shape %p [[0], [1, 2]] output_shape [2, 4, 0]
          : tensor<2x0xf32> into tensor<2x4x0xf32>
      %y = arith.addf %view, %view : tensor<2x4x0xf32>"""
    arguments = {"x": tensor("f32", 2, 3), "w": tensor("f32", 3, 0)}
    inputs = np.ones((2, 3), "f"), np.ones((3, 0), "f")
    (y,) = run_on_one_rank(tmp_path, device, arguments, body, {"y": "tensor<2x4x0xf32>"}, *inputs)
    assert y.shape == (2, 4, 0)


def test_dynamic_rows_are_joined_padded_and_split(tmp_path, device):
    body = """%one = arith.constant 1.0 : f32
      %c0 = arith.constant 0 : index
      %c2 = arith.constant 2 : index
      %joined = tensor.concat dim(0) %x, %y : (tensor<?x3xf32>, tensor<?x3xf32>) -> tensor<?x3xf32>
      %padded = tensor.pad %joined low[0, 1] high[0, 0] {
        ^bb0(%i: index, %j: index):
        tensor.yield %one : f32
      } : tensor<?x3xf32> to tensor<?x4xf32>
      %rows = tensor.dim %padded, %c0 : tensor<?x4xf32>
      %half = arith.divui %rows, %c2 : index
      %z = tensor.expand_shape %padded [[0, 1], [2]] output_shape [2, %half, 4]
          : tensor<?x4xf32> into tensor<2x?x4xf32>"""
    arguments = {
        name: f"tensor<?x3xf32> {{commfuse.max_size = {n}}}" for name, n in [("x", 3), ("y", 9)]
    }
    x, y = np.split(np.arange(24, dtype="f").reshape(8, 3), [2])
    (z,) = run_on_one_rank(tmp_path, device, arguments, body, {"z": "tensor<2x?x4xf32>"}, x, y)
    padded = np.pad(np.concatenate([x, y]), [(0, 0), (1, 0)], constant_values=1)
    assert_equal(z, padded.reshape(2, 4, 4))


def test_bf16_sums_that_stay_in_registers(tmp_path, device):
    body = """%zero = arith.constant dense<0.0> : tensor<5xbf16>
      %one = arith.constant 1.0 : bf16
      %sum = linalg.reduce {arith.addf} ins(%x : tensor<24x5xbf16>) outs(%zero : tensor<5xbf16>)
          dimensions = [0]
      %y = tensor.pad %sum low[3] high[1] {
        ^bb0(%i: index):
        tensor.yield %one : bf16
      } : tensor<5xbf16> to tensor<9xbf16>"""
    x = small_integers(np.random.default_rng(0), "bf16", 24, 5)
    arguments, results = {"x": tensor("bf16", 24, 5)}, {"y": tensor("bf16", 9)}
    (y,) = run_on_one_rank(tmp_path, device, arguments, body, results, x)
    assert_equal(y, np.pad(exact(x).sum(0), (3, 1), constant_values=1))


def test_a_result_that_another_starts_from(tmp_path, device):
    whole, part = tensor("f32", 8), tensor("f32", 3)
    body = f"""%y = arith.mulf %x, %x : {whole}
      %z = tensor.insert_slice %part into %y[2] [3] [1] : {part} into {whole}
      %again = tensor.cast %y : {whole} to {whole}"""
    x, values = np.arange(8, dtype="f"), np.float32([-1, -2, -3])
    results = dict.fromkeys(["z", "y", "again"], whole)
    z, y, again = run_on_one_rank(
        tmp_path, device, {"x": whole, "part": part}, body, results, x, values
    )
    assert z.tolist() == [0, 1, -1, -2, -3, 25, 36, 49]
    assert y.tolist() == again.tolist() == (x * x).tolist()


def test_a_branch_gives_one_value_twice(tmp_path, device):
    kind = tensor("i32", 8)
    body = f"""%rank = commfuse.rank
        %zero = arith.constant 0 : index
        %is_first = arith.cmpi eq, %rank, %zero : index
        %y:2 = scf.if %is_first -> ({kind}, {kind}) {{
          %a = arith.addi %x, %x : {kind}
          scf.yield %a, %a : {kind}, {kind}
        }} else {{
          %a = arith.muli %x, %x : {kind}
          %b = arith.subi %a, %x : {kind}
          scf.yield %b, %a : {kind}, {kind}
        }}"""
    x = np.arange(8, dtype=np.int32)
    text = function({"x": kind}, body, {"y#0": kind, "y#1": kind}, ranks=2)
    actual = execute(tmp_path, text, [[x, x]], *DEVICES[device])
    np.testing.assert_array_equal(actual, [[2 * x, x * x - x], [2 * x, x * x]])
