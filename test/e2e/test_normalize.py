"""Graphs as frameworks spell them: each must fuse, and give NumPy's results."""

import pytest
from e2e_graph import BATCH, Dynamic, Graph, count
from e2e_support import DEVICES, assert_equal, decisions_of, execute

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


@takes("reordered", "reordered", sizes=["static", "one"])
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
