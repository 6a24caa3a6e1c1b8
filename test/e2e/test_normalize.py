"""Graphs as frameworks spell them: each must fuse, and give NumPy's results."""

import numpy as np
import pytest
from e2e_graph import BATCH, Dynamic, Graph, count, resized
from e2e_support import (
    DEVICES,
    assert_equal,
    decisions_of,
    execute,
    function,
    one_group,
    ops_of,
    tensor,
    tool,
)

D, F = 8, 24
# The batch and a member's part of the sequence.
SIZES = {"static": (2, 4), "one": (1, 4), "sequence": (2, Dynamic(2 * BATCH))}
SIZES["batch"] = (Dynamic(BATCH), 2)

# For each graph, the rewrites that fusing it takes when rows interleave.
GRAPHS = {}


def takes(*rewrites, sizes=tuple(SIZES)):
    def register(build):
        GRAPHS[build.__name__] = build, sorted(rewrites), sizes
        return build

    return register


def project(g, x, width):
    return g.einsum("bsk,nk->bsn", x, g.argument(width, x.shape[-1]))


def whole(g, b, s, width):
    return g.argument(b, count([s, g.members]), width)


@takes("reordered")
def mlp_with_bias(g, b, s):
    x = g.gather(g.argument(b, s, D), 1)
    hidden = g.multiply("bsn,bsn->bsn", g.add(project(g, x, F), g.argument(F)), project(g, x, F))
    return [g.scatter(g.add(project(g, hidden, D), g.argument(D)), 1)]


@takes("reordered", "reordered")
def split_and_concat(g, b, s):
    x = g.rejoin(g.gather(g.argument(b, s, D), 0), 0, 1)
    y = g.scatter(g.rejoin(project(g, whole(g, b, s, F), D), 1, 0), 0)
    return [project(g, x, F), project(g, x, D), x, g.reshape(x, count(x.shape[:2]), D), y]


@takes("reordered", "reordered")
def backward(g, b, s):
    gradient, saved = g.gather(g.argument(b, s, D), 1), whole(g, b, s, F)
    weight_gradient = g.einsum("bsk,bsn->kn", gradient, saved)
    hidden = g.multiply("bsn,bsn->bsn", project(g, gradient, F), saved)
    terms = [project(g, x, D) for x in (hidden, saved, whole(g, b, s, D))]
    return [weight_gradient, g.scatter(g.add(g.add(*terms[:2]), terms[2]), 1)]


@takes("reordered", "reordered")
def one_region_feeds_another(g, b, s):
    first = g.gather(g.argument(b, s, D), 1)
    second = g.gather(g.scatter(project(g, whole(g, b, s, F), D), 1), 1)
    return [g.add(project(g, first, F), project(g, second, F))]


@takes("reordered")
def rows_are_reduced(g, b, s):
    x = g.gather(g.argument(b, s, D), 1)
    y = project(g, x, D)
    scaled = g.multiply("bsn,bs->bsn", y, g.total("bsn->bs", y))
    by_position = g.multiply("bsn,s->bsn", y, g.argument(y.shape[1]))
    return [scaled, by_position, g.total("bsn->sn", y), g.einsum("bsk,bsn->kn", x, y)]


@takes("merged", "sum", "sum", "reordered")
def one_collective_for_each_layer(g, b, s):
    x = g.argument(b, s, D)
    ys = [project(g, g.gather(x, 1), F) for _ in range(2)]
    parts = [g.scatter(project(g, y, D), 1) for y in [*ys, whole(g, b, s, F)]]
    return [g.add(g.add(*parts[:2]), parts[2])]


@takes()
def sequence_first_between_casts(g, b, s):
    x = g.cast(g.gather(g.argument(b, s, D, dtype="f32"), 1), g.dtype)
    y = project(g, project(g, g.transpose(x, 1, 0, 2), F), D)
    return [g.scatter(g.transpose(y, 1, 0, 2), 1)]


@takes("widened", "reordered")
def reduced_in_f32(g, b, s):
    return [g.scatter(g.cast(project(g, whole(g, b, s, F), D), "f32"), 1)]


@takes("transposed", sizes=["static"])
def weight_gathered_along_columns(g, b, s):
    weight = g.gather(g.argument(D, F), 1)
    y = g.add(g.einsum("bsk,kn->bsn", g.argument(b, s, D), weight), g.argument(F * g.members))
    return [y, weight]


@takes("resharded", sizes=["static"])
def weight_gathered_along_the_sum(g, b, s):
    weight = g.gather(g.argument(D, F), 0)
    return [g.einsum("bsk,kn->bsn", g.argument(b, s, weight.shape[0]), weight)]


@takes("transposed", "reordered", sizes=["static"])
def weight_gathered_within_heads(g, b, s):
    return [g.einsum("bsk,khn->bshn", g.argument(b, s, D), g.gather(g.argument(D, 2, 4), 2))]


@takes("resharded")
def features_gathered(g, b, s):
    return [project(g, g.gather(whole(g, b, s, D), 2), F)]


@takes("resharded", sizes=["static"])
def only_a_weight_gradient(g, b, s):
    x = g.gather(g.argument(b, s, F), 1)
    return [g.einsum("bsk,bsn->kn", x, whole(g, b, s, D)), x]


@takes("transposed", sizes=["static"])
def columns_scattered(g, b, s):
    terms = [project(g, g.argument(b, s, width), F) for width in (D, F)]
    return [g.scatter(g.add(*terms), 2)]


@takes(sizes=["static"])
def weight_gradients_transposed_and_scattered(g, b, s):
    pairs = [(g.argument(b, s, F), g.argument(b, s, D)) for _ in range(2)]
    terms = [g.transpose(g.einsum("bsk,bsn->kn", *pair), 1, 0) for pair in pairs]
    return [g.scatter(g.add(*terms), 1)]


def check(tmp_path, g, results, *options):
    outputs = execute(tmp_path, g.text(results), g.arguments, *options)
    for actual, expected in zip(outputs, results, strict=True):
        assert_equal(actual, expected.data)


CASES = [(name, size) for name, (_, _, sizes) in GRAPHS.items() for size in sizes]


@pytest.mark.parametrize("name, size", CASES)
def test_fuses(tmp_path, name, size):
    build, rewrites, _ = GRAPHS[name]
    g = Graph([[2, 0, 1]] if size == "static" else [[0, 2], [3, 1]], "bf16")
    results = build(g, *SIZES[size])
    decisions = decisions_of(g.text(results), "--fuse", "always", "--target", "h100-sxm")
    made = [d["choice"] for d in decisions if d["kind"].endswith("_rewrite")]
    assert sorted(made) == [r for r in rewrites if size != "one" or r != "reordered"]
    fusions = [d for d in decisions if d["kind"] in ("all_gather_gemm", "gemm_reduce_scatter")]
    assert {d["choice"] for d in fusions} == {"fused"}, fusions
    device = "h100-sxm" if size == "sequence" else "cpu"
    check(tmp_path, g, results, "--fuse", "always", *DEVICES[device])


def grow(g, pool):
    """A random op on values of `pool`, or None if the one picked does not fit."""
    rng = g.rng
    x = pool[-1 - min(int(rng.exponential(2)), len(pool) - 1)]
    letters = "abc"[: len(x.shape)]
    dim = int(rng.integers(len(letters)))
    size = x.shape[dim]
    is_even = (size // BATCH if isinstance(size, Dynamic) else size) % g.members == 0
    like = [y for y in pool if y is not x and y.type == x.type and y.shape == x.shape]
    y = like[rng.integers(len(like))] if like and rng.random() < 0.8 else None
    is_static = not isinstance(x.shape[-1], Dynamic)
    odds = {"gather": 0.2, "scatter": 0.15, "project": 0.35, "pair": 0.15, "view": 0.1, "sum": 0.05}
    match rng.choice(list(odds), p=list(odds.values())):
        case "gather" if size < 13:
            return g.gather(x, dim)
        case "scatter" if is_even:
            return g.scatter(x, dim)
        case "project" if is_static:
            shape, read = [([4, x.shape[-1]], "n{}"), ([x.shape[-1], 4], "{}n")][rng.integers(2)]
            split = int(rng.integers(6))
            if split < 2 and shape[split] % g.members == 0:
                weight = g.gather(g.argument(*resized(shape, split, 1 / g.members)), split)
            else:
                weight = g.argument(*shape)
            return g.einsum(f"{letters},{read.format(letters[-1])}->{letters[:-1]}n", x, weight)
        case "pair":
            other = y or g.argument(*x.shape[rng.integers(len(letters)) :])
            formula = f"{letters},{letters[-len(other.shape) :]}->{letters}"
            return g.add(x, other) if rng.random() < 0.7 else g.multiply(formula, x, other)
        case "view" if len(letters) == 3 and rng.random() < 0.3:
            return g.reshape(x, count(x.shape[:2]), x.shape[2])
        case "view":
            return g.transpose(x, *map(int, rng.permutation(len(letters))))
        case "sum" if is_static:
            rows = letters[:-1]
            return g.einsum(f"{rows}m,{rows}n->mn", x, y or x)


@pytest.mark.parametrize("seed", range(8))
def test_random_graph(tmp_path, seed):
    g = Graph([[0, 1]], "f32", seed)
    pool = [g.argument(*SIZES[list(SIZES)[seed % 4]], 4)]
    pool.append(g.gather(pool[0], 1))
    while len(pool) < 16:
        if (value := grow(g, pool)) and np.abs(value.data).max() < 2**16:
            pool.append(value)
    results = [value for value in pool[1:-1] if g.rng.random() < 0.3] + pool[-1:]
    check(tmp_path, g, results, "--fuse", "always")


def decide_gather(k, n, target):
    x, gathered = tensor("bf16", 4, 512, k), tensor("bf16", 4, 4096, k)
    rows, w, y = tensor("bf16", 16384, k), tensor("bf16", n, k), tensor("bf16", 16384, n)
    body = f"""%all = commfuse.all_gather %x dim 1 over {one_group(8)} : {x} -> {gathered}
        %rows = tensor.collapse_shape %all [[0, 1], [2]] : {gathered} into {rows}
        %y = commfuse.gemm %rows, %w transposed : ({rows}, {w}) -> {y}"""
    return decisions_of(function({"x": x, "w": w}, body, {"y": y}), "--target", target)[:2]


@pytest.mark.parametrize("target", ["host", "h100-sxm"])
def test_reordering_must_repay_its_copy(target):
    """Fusion saves in proportion to K, and the product's copy costs in proportion to N."""
    rewrite, fusion = decide_gather(8192, 3584, target)
    assert (rewrite["choice"], fusion["choice"]) == ("reordered", "fused")
    assert "with 1 copy" in rewrite["reason"]
    rewrite, fusion = decide_gather(256, 32768, target)
    assert (rewrite["choice"], fusion["choice"]) == ("unfused", "unfused")
    assert "not runs of the GEMM's rows" in fusion["reason"]


@pytest.mark.parametrize("device", ["cpu", "h100-sxm"])
def test_results_that_start_from_one_tensor_stay_apart(tmp_path, device):
    """The three sums share their zeros, which must not be made in any one result's buffer."""
    g = Graph([[0]], "f32")
    results = [g.total("ab->b", g.argument(9, 4)) for _ in range(3)]
    check(tmp_path, g, [*results, results[0]], *DEVICES[device])


@pytest.mark.parametrize("device", ["cpu", "h100-sxm"])
@pytest.mark.parametrize(
    "formula, sizes, gemms",
    [
        ("bmk,bnk->bmn", {"b": 2, "m": 256, "n": 256, "k": 256}, 1),
        ("kbm,bkn->nbm", {"b": Dynamic(BATCH), "m": 128, "n": 128, "k": 1024}, 1),
        ("bkm,bkn->mn", {"b": 2, "m": 96, "n": 96, "k": Dynamic(230 * BATCH)}, 1),
        ("bmk,bkn->bmn", {"b": 2, "m": 256, "n": 256, "k": Dynamic(64 * BATCH)}, 1),
        ("mk,nk->mn", {"m": 5, "n": Dynamic(2 * BATCH), "k": 7}, 1),
        ("ajbk,kjcd->cabd", dict(zip("abcdjk", [2, 3, 4, 5, 6, 7], strict=True)), 1),
        ("bmk,bkn->bmn", {"b": 2, "m": 8, "n": 8, "k": 8}, 0),
    ],
)
def test_contraction(tmp_path, device, formula, sizes, gemms):
    g = Graph([[0]], "f32")
    operands = [g.argument(*map(sizes.get, each)) for each in formula.split("->")[0].split(",")]
    results = [g.einsum(formula, *operands)]
    assert sum(op.endswith("gemm") for op in ops_of(g.text(results))) == gemms
    check(tmp_path, g, results, *DEVICES[device])


@pytest.mark.parametrize("device", ["cpu", "h100-sxm"])
def test_offsets_and_scalars_from_data(tmp_path, device):
    """The tensor that an offset was read from is overwritten before the offset is used."""
    table, matrix, at = tensor("f32", 4, 8, 8), tensor("f32", 8, 8), tensor("i32", 2)
    body = f"""%c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %twice = arith.addi %at, %at : {at}
        %first = tensor.extract %twice[%c0] : {at}
        %i = arith.index_cast %first : i32 to index
        %second = tensor.extract %at[%c1] : {at}
        %changed = tensor.insert %second into %twice[%c0] : {at}
        %j = arith.index_cast %second : i32 to index
        %scale = tensor.extract %table[%i, %j, %j] : {table}
        %scales = tensor.splat %scale : {matrix}
        %w = tensor.extract_slice %table[%i, 0, 0] [1, 8, 8] [1, 1, 1] : {table} to {matrix}
        %y = commfuse.gemm %scales, %w : ({matrix}, {matrix}) -> {matrix}
        %z = tensor.insert_slice %y into %table[%j, 0, 0] [1, 8, 8] [1, 1, 1]
            : {matrix} into {table}"""
    text = function({"table": table, "at": at}, body, {"z": table, "changed": at})
    data = np.random.default_rng(0).integers(1, 9, (4, 8, 8)).astype(np.float32)
    z, changed = execute(tmp_path, text, [[data], [np.int32([1, 3])]], *DEVICES[device])
    data[3] = np.full((8, 8), data[2, 3, 3]) @ data[2]
    assert_equal(z, [data])
    assert_equal(changed, [[3, 6]])


def test_a_gpus_host_cannot_branch_on_data():
    flag = tensor("i32")
    body = f"""%number = tensor.extract %x[] : {flag}
        %odd = arith.trunci %number : i32 to i1
        %y = scf.if %odd -> {flag} {{
          %square = arith.muli %x, %x : {flag}
          scf.yield %square : {flag}
        }} else {{ scf.yield %x : {flag} }}"""
    options = ["--device", "cuda", "--target", "h100-sxm", "--emit", "ptx", "-o", "-"]
    done = tool("commfuse-compile", "-", *options, input=function({"x": flag}, body, {"y": flag}))
    assert done.returncode == 1
    assert "<stdin>:4:14: error: on GPUs, loops and branches cannot depend" in done.stderr
