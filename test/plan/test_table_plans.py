"""How tables are grouped and loops over batches are ordered, and what the plan says of it."""

import re

import dlrm
import numpy as np
import pytest
from e2e_support import function, one_group, output_of, tensor
from e2e_tables import Counted, Fixed, exchanges
from plan_support import plan, write_profile
from test_plan_forms import Page

STRATEGIES = ["all", "by-dim", "threshold", "none"]


def of_kind(report, kind):
    return [decision for decision in report["decisions"] if decision["kind"] == kind]


def group_sizes(report):
    reasons = [decision["reason"] for decision in of_kind(report, "all_to_all")]
    return [int(n[1]) if (n := re.match(r"(\d+) table", reason)) else 1 for reason in reasons]


def with_work(tables, ranks=4):
    """For each (rows, columns, counted, depth): an exchange, and then a GEMM if it has a depth."""
    arguments, lines, results = {}, [], {}
    for name, (rows, columns, counted, depth) in enumerate(tables):
        kind = tensor("bf16", rows, columns)
        table = Counted("bf16", rows, (columns,), rows, (ranks,))
        table = table if counted else Fixed("bf16", (rows, columns))
        arguments |= {f"x{name}_{i}": own for i, own in enumerate(table.types(ranks)[0])}
        lines.append(table.op(name, one_group(ranks)))
        if not depth:
            results[f"y{name}_0"] = kind
            continue
        arguments[f"w{name}"] = weight = tensor("bf16", columns, depth)
        results[f"z{name}"] = product = tensor("bf16", rows, depth)
        lines.append(
            f"%z{name} = commfuse.gemm %y{name}_0, %w{name} : ({kind}, {weight}) -> {product}"
        )
    return function(arguments, "\n".join(lines), results)


@pytest.mark.parametrize("target", ["h100-sxm", "l40s-pcie", "host", "no-peers"])
@pytest.mark.parametrize("seed", range(4))
def test_auto_is_never_predicted_worse(tmp_path, target, seed):
    rng = np.random.default_rng(seed)
    tables = [
        (4 << rng.integers(14), 8 << rng.integers(8), rng.integers(2), rng.choice([0, 64, 8192]))
        for _ in range(rng.integers(2, 12))
    ]
    target = write_profile(tmp_path, peer_access=False) if target == "no-peers" else target
    others = [["--group", strategy] for strategy in STRATEGIES] + [["--fuse", "never"]]
    auto, *rest = (
        plan(with_work(tables), "--target", target, *options)["time_us"]
        for options in [[], *others]
    )
    assert auto <= min(rest)


def test_small_tables_make_one_fused_decision():
    text = exchanges([Counted("bf16", 512, (64,), 640, (8,))] * 16, one_group(8))
    (decision,) = plan(text)["decisions"]
    assert (decision["kind"], decision["choice"]) == ("all_to_all", "fused")
    assert decision["reason"].startswith("16 tables")
    assert decision["alternatives"]["unfused"] > 4 * decision["alternatives"]["fused"]
    apart = plan(text, "--group", "none")["decisions"]
    assert [(d["kind"], d["choice"]) for d in apart] == [("all_to_all", "unfused")] * 16


def test_auto_counts_the_copies_of_packing(tmp_path):
    """At 1000 GB/s, packing and unpacking 64 MiB takes 268 us, and a call of its own only 6."""
    text = with_work([(64, 8, False, 0)] * 12 + [(8192, 4096, False, 0)] * 2)
    options = ["--target", write_profile(tmp_path, peer_access=False)]
    assert sorted(group_sizes(plan(text, *options))) == [1, 1, 12]
    assert plan(text, *options)["time_us"] < plan(text, *options, "--group", "all")["time_us"] - 400


def test_auto_counts_the_overlap_that_a_group_loses():
    """A table's GEMM can hide the next one's exchange, but not if they all arrive together."""
    text = with_work([(16384, 2048, True, 4096)] * 4)
    assert group_sizes(plan(text, "--overlap", "never")) == [4]
    assert len(group_sizes(plan(text))) > 1
    assert plan(text)["time_us"] < 0.9 * plan(text, "--group", "all")["time_us"]


def test_more_tables_than_an_op_takes_make_two_groups():
    text = exchanges([Counted("i8", 2, (), 4, (2,))] * 4100, one_group(2))
    assert group_sizes(plan(text, "--group", "all")) == [4096, 4]


STEP = """
!table = tensor<100000x64xf32>
!ids = tensor<65536xi64>
!lengths = tensor<4x256xi32>
!rows = tensor<4x256x64xf32>
!dense = tensor<1024x64xf32>
!weight = tensor<64x4096xf32>
func.func @main(%table: !table, %ids: !ids, %lengths: !lengths, %w: !weight, %rate: tensor<f32>)
    -> !table {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %steps = arith.constant 100 : index
  %last = scf.for %i = %c0 to %steps step %c1 iter_args(%t = %table) -> !table {
    %in:2 = commfuse.all_to_all_v [(%ids, %lengths) <padded>] over [[0, 1, 2, 3]]
        : (!ids, !lengths) -> (!ids, !lengths)
    %p = commfuse.embedding_lookup [(%t, %in#0, %in#1) <sum>] over [[0, 1, 2, 3]]
        : (!table, !ids, !lengths) -> !rows
    %y = commfuse.all_to_all %p split 0 concat 0 over [[0, 1, 2, 3]] : !rows -> !rows
    %x = tensor.collapse_shape %y [[0, 1], [2]] : !rows into !dense
    %h = commfuse.gemm %x, %w : (!dense, !weight) -> tensor<1024x4096xf32>
    %d = commfuse.gemm %h, %w transposed : (tensor<1024x4096xf32>, !weight) -> !dense
    %g = tensor.expand_shape %d [[0, 1], [2]] output_shape [4, 256, 64] : !dense into !rows
    %back = commfuse.all_to_all %g split 0 concat 0 over [[0, 1, 2, 3]] : !rows -> !rows
    %t2 = commfuse.embedding_update [(%t, %in#0, %in#1, %back) <sum>] rate %rate
        over [[0, 1, 2, 3]] : (!table, !ids, !lengths, !rows, tensor<f32>) -> !table
    scf.yield %t2 : !table
  }
  return %last : !table
}"""


@pytest.mark.parametrize(
    "changes, winner",
    [
        # The ids take about 30 us, and travel during a lookup of about as long.
        ({}, "lookup-after-dist"),
        # They take 100 us. In front of the pooled rows they would hold up the GEMMs.
        ({"link_gb_per_s": 10}, "lookup-before-dist"),
        # The host sets the pace, and the pipeline has more to launch.
        ({"host_call_us": 100}, "serial"),
    ],
)
def test_the_profile_decides_the_lookup_order(tmp_path, changes, winner):
    report = plan(STEP, "--target", write_profile(tmp_path, **changes))
    (decision,) = of_kind(report, "embedding_pipeline")
    times = decision["alternatives"]
    assert decision["choice"] == winner
    assert report["time_us"] == pytest.approx(times.pop(winner))
    assert len(times) == 2 and report["time_us"] < 0.99 * min(times.values())


@pytest.mark.parametrize("peer_access", [True, False])
def test_the_pipeline_keeps_the_overlap_of_the_dense_collectives(tmp_path, peer_access):
    """The gradients' exchange and all-reduces overlap the backward pass in both loops."""
    text = dlrm.write_program(dlrm.Model(ranks=4, batch=2048, dim=128, hidden=512))
    options = ["--target", write_profile(tmp_path, peer_access=peer_access), "--group", "all"]
    (decision,) = of_kind(plan(text, *options), "embedding_pipeline")
    times = decision["alternatives"]
    in_sequence = plan(text, *options, "--overlap", "never")["time_us"]
    assert times[decision["choice"]] < times["serial"] < in_sequence


def test_the_page_shows_a_pipelined_step(tmp_path):
    program, page = tmp_path / "dlrm.mlir", tmp_path / "plan.html"
    program.write_text(dlrm.write_program(dlrm.Model(ranks=8, batch=2048, dim=128, hidden=512)))
    table = output_of("commfuse-plan", program, "--html", page)
    assert re.search(r"embedding_pipeline +lookup-(before|after)-dist", table)
    spans = {a["title"].split(":")[0] for _, a in Page(page).elements if "title" in a}
    assert {
        "all_to_all_v (library, table by table)",
        "all_to_all_v (peer)",
        "embedding_lookup (own stream)",
        "embedding_update",
    } <= spans
