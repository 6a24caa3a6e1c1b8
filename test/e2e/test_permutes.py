"""Permutes and broadcasts against NumPy, and loops that carry their tokens."""

import json
from collections import Counter

import numpy as np
import pytest
from cluster_support import mpirun, needs_mpi
from e2e_support import (
    DEVICES,
    assert_equal,
    exact,
    execute,
    execute_calls,
    function,
    one_group,
    small_integers,
    tensor,
)
from runtime_support import succeed

SIM = DEVICES["h100-sxm"]
PATHS = {
    "cpu": DEVICES["cpu"],
    "copy engines": [*SIM, "--fuse", "always"],
    "copy engines in a graph": [*SIM, "--fuse", "always", "--graph", "--sim-collectives", "nccl"],
    "nccl": [*SIM, "--sim-collectives", "nccl-no-windows"],
    "virtual ranks": [*SIM, "--virtual-ranks"],
}
GROUPS = [[3, 0, 5, 6], [1, 7, 2, 4]]
SOURCES = [[3, 0, 1, 2], [1, 0, 3, 2], [-1, 0, 1, 2], [0, 3, -1, 1], [-1] * 4, [0, 1, 2, 3]]


def permuted(values, sources, groups):
    results = list(values)
    for group in groups:
        for rank, source in zip(group, sources, strict=True):
            results[rank] = values[group[source]] * (source >= 0)
    return results


def every_pattern(kind):
    """Each op is followed by work that it can overlap with."""
    ops = [f"collective_permute %x from {sources}" for sources in SOURCES]
    ops += ["broadcast %x root 0", "broadcast %x root 2"]
    body = "".join(f"%y{i} = commfuse.{op} over {GROUPS} : {kind}\n" for i, op in enumerate(ops))
    return body, {f"y{i}": kind for i in range(len(ops))}, [*SOURCES, [0] * 4, [2] * 4]


def check_every_pattern(directory, dtype, *options, **keys):
    kind = tensor(dtype, 7, 3)
    body, results, patterns = every_pattern(kind)
    values = list(small_integers(np.random.default_rng(0), dtype, 8, 7, 3))
    outputs = execute(directory, function({"x": kind}, body, results), [values], *options, **keys)
    assert_equal(outputs, [permuted(values, sources, GROUPS) for sources in patterns])


@pytest.mark.parametrize("dtype", ["i8", "bf16", "f64"])
@pytest.mark.parametrize("path", PATHS)
def test_every_pattern(tmp_path, path, dtype):
    check_every_pattern(tmp_path, dtype, *PATHS[path])


@needs_mpi
def test_every_pattern_across_hosts(tmp_path):
    check_every_pattern(tmp_path, "f32", launcher=mpirun("aabbaabb"))


@pytest.mark.parametrize("path", PATHS)
def test_changing_batches_while_a_rank_lags_and_the_epochs_wrap(tmp_path, path):
    kind = tensor("f32", "?", 5)
    body = f"""%a = commfuse.collective_permute %x from [2, 0, 1] over [[0, 1, 2]] : {kind}
        %b = commfuse.collective_permute %a from [-1, 2, 1] over [[0, 1, 2]] : {kind}
        %c = commfuse.broadcast %b root 1 over [[0, 1, 2]] : {kind}
        %y = arith.addf %b, %c : {kind}"""
    text = function({"x": kind + " {commfuse.max_size = 300}"}, body, {"y": kind})
    rng = np.random.default_rng(1)
    calls = [[list(small_integers(rng, "f32", 3, rows, 5))] for rows in [300, 1, 17] * 2]
    stress = ["--delay-rank", 1, "--first-epoch", 2**32 - 3]
    outputs = execute_calls(tmp_path, text, calls, *PATHS[path], *stress)
    for actual, (x,) in zip(outputs, calls, strict=True):
        assert_equal(actual, [x[1], 2 * x[1], x[0] + x[1]])


def test_a_ring_of_7_moves_each_byte_once(tmp_path):
    ranks, elements = 7, 25_000
    kind, sources = tensor("f32", elements), [(rank - 1) % ranks for rank in range(ranks)]
    body = f"%y = commfuse.collective_permute %x from {sources} over {one_group(ranks)} : {kind}"
    path, counters = tmp_path / "ring.mlir", tmp_path / "counters.json"
    path.write_text(function({"x": kind}, body, {"y": kind}))
    succeed(path, *SIM, "--sim-counters", counters)
    moved = Counter()
    for row in json.loads(counters.read_text()):
        moved.update({(link["from"], link["to"]): link["bytes"] for link in row["links"]})
    ring = {(source, rank): 4 * elements for rank, source in enumerate(sources)}
    # Besides, each pair passes a few flags.
    assert all(0 <= moved[link] - ring.get(link, 0) <= 32 for link in moved.keys() | ring.keys())


def ring_of_products(trips, rows=6):
    """Each rank adds up q times each k that passes. Work lies on both sides of the wait."""
    x, w, y = tensor("f32", rows, 8), tensor("f32", 8, 8), tensor("f32", rows, 8)

    def start(name, source, kind):
        return f"""%{name} = commfuse.start {{
          %moved = commfuse.collective_permute %{source} from [2, 0, 1] over [[0, 1, 2]] : {kind}
          commfuse.yield %moved : {kind}
        }}"""

    token = "!commfuse.token"
    body = f"""%c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      {trips}
      {start("firstK", "k", w)}
      {start("firstV", "q", x)}
      %r:4 = scf.for %i = %c0 to %trips step %c1
          iter_args(%tk = %firstK, %held = %k, %sum = %q, %tv = %firstV)
          -> ({token}, {w}, {y}, {token}) {{
        %term = commfuse.gemm %q, %held : ({x}, {w}) -> {y}
        %number = arith.index_cast %i : index to i32
        %weight = arith.sitofp %number : i32 to f32
        %arrived = commfuse.wait %tk : {w}
        {start("nextK", "arrived", w)}
        %v = commfuse.wait %tv : {x}
        {start("nextV", "v", x)}
        %partial = arith.addf %sum, %term : {y}
        %total = linalg.map ins(%partial, %v : {y}, {x}) outs(%sum : {y})
            (%a: f32, %b: f32, %unused: f32) {{
          %scaled = arith.mulf %b, %weight : f32
          %both = arith.addf %a, %scaled : f32
          linalg.yield %both : f32
        }}
        scf.yield %nextK, %arrived, %total, %nextV : {token}, {w}, {y}, {token}
      }}
      %y = arith.negf %r#2 : {y}
      %lastK = commfuse.wait %r#0 : {w}
      %lastV = commfuse.wait %r#3 : {x}"""
    bound = " {commfuse.max_size = 6}" * (rows == "?")
    return function({"q": x + bound, "k": w}, body, {"y": y, "lastK": w, "lastV": x})


def check_ring(directory, text, trips, *options):
    rng = np.random.default_rng(2)
    q, k = small_integers(rng, "f32", 3, 6, 8), small_integers(rng, "f32", 3, 8, 8)
    total = exact(q)
    for trip in range(trips):
        total = total + exact(q) @ np.roll(k, trip, 0) + trip * np.roll(q, trip + 1, 0)
    y, last_k, last_v = execute(directory, text, [q, k], *options)
    assert_equal(y, -total)
    assert_equal(last_k, np.roll(k, trips + 1, 0))
    assert_equal(last_v, np.roll(q, trips + 1, 0))


@pytest.mark.parametrize("trips", [0, 1, 2, 4])
@pytest.mark.parametrize("path", PATHS)
def test_tokens_cross_a_loops_trips(tmp_path, path, trips):
    text = ring_of_products(f"%trips = arith.constant {trips} : index")
    check_ring(tmp_path, text, trips, *PATHS[path])


@pytest.mark.parametrize("flags", [[], ["--overlap", "never"]], ids=str)
@pytest.mark.parametrize("device", ["cpu", "h100-sxm"])
def test_trips_that_follow_the_batch(tmp_path, device, flags):
    text = ring_of_products("%trips = tensor.dim %q, %c0 : tensor<?x8xf32>", rows="?")
    check_ring(tmp_path, text, 6, *DEVICES[device], *flags)


def test_every_gemm_of_a_ring_runs_beside_its_permutes(tmp_path):
    text = ring_of_products("%trips = arith.constant 4 : index", rows="?")
    check_ring(tmp_path, text, 4, *DEVICES["cpu"])
    done = succeed(tmp_path / "program.mlir", "--json", "--trace", tmp_path / "trace.json")
    assert json.loads(done.stdout)["async"]["starts"] == 2 * 5
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X" and event["pid"] == 0]
    flying, beside = 0, []
    for span in sorted(spans, key=lambda span: span["ts"]):
        flying += span["name"].startswith("collective_permute") - span["name"].startswith("wait")
        if span["name"].startswith("gemm"):
            beside.append(flying)
    assert beside == [2] * 4
