"""commfuse-run --trace."""

import json
import time
from collections import defaultdict

import pytest
from runtime_support import all_reduce_program, needs_compiler, refuse, succeed

OVERLAPPED = """\
func.func @layer(%x: tensor<?x8xf32> {commfuse.max_size = 4}, %w: tensor<8x8xf32>)
    -> (tensor<8x8xf32>, tensor<?x8xf32>) {
  %token = commfuse.start {
    %sum = commfuse.all_reduce sum %w over [[0, 1]] : tensor<8x8xf32>
    commfuse.yield %sum : tensor<8x8xf32>
  }
  %y = commfuse.gemm %x, %w : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
  %sum = commfuse.wait %token : tensor<8x8xf32>
  return %sum, %y : tensor<8x8xf32>, tensor<?x8xf32>
}
"""


def nanoseconds(event):
    start = round(event["ts"] * 1000)
    return start, start + round(event["dur"] * 1000)


def trace(program, *options):
    """Returns the file, and its spans by rank and by the name of their track."""
    path = program.parent / "trace.json"
    before = time.time_ns()
    succeed(program.name, "--trace", path, *options, cwd=program.parent)
    after = time.time_ns()
    whole = json.loads(path.read_text())
    events = whole["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event["ph"] == "X":
            start, end = (whole["baseTimeNanoseconds"] + t for t in nanoseconds(event))
            assert before < start <= end < after
            tracks[event["pid"]][names[event["pid"], event["tid"]]].append(event)
    return whole, tracks


def assert_nested(spans):
    """Viewers drop a span that overlaps another of its track in part."""
    ends = []
    for start, end in map(nanoseconds, spans):
        ends = [other for other in ends if other > start]
        assert all(end <= other for other in ends)
        ends.append(end)


def test_ranks_share_one_clock(tmp_path):
    program = all_reduce_program(ranks=3).build(tmp_path / "p.so")
    whole, tracks = trace(program, "--calls", 200, "--delay-rank", 2)
    assert whole["otherData"] == {"version": 1, "basis": "measured on cpu", "dropped_spans": 0}
    for rank in range(3):
        names = [span["name"] for span in tracks[rank]["host"]]
        assert names == ["main", "all_reduce at made.mlir:1:1"] * 200
        assert_nested(tracks[rank]["host"])
    # No rank can have the sum before the late one has started on it.
    for early, late in zip(tracks[0]["host"], tracks[2]["host"], strict=True):
        assert nanoseconds(early)[1] > nanoseconds(late)[0]


@needs_compiler
@pytest.mark.parametrize("collectives", ["copies", "nccl"])
def test_overlapped_ops_have_their_own_track(tmp_path, collectives):
    (program := tmp_path / "p.mlir").write_text(OVERLAPPED)
    options = ["--device", "sim", "--sim-collectives", collectives, "--check"]
    whole, tracks = trace(program, *options, "--calls", 2, "--batch", "3,1")
    titles = [e["args"]["name"] for e in whole["traceEvents"] if e["name"] == "process_name"]
    assert titles == [f"rank {rank} (simulated: no GPU times)" for rank in (0, 1)]
    for rank in (0, 1):
        stream, aside = tracks[rank]["stream"], tracks[rank]["overlapped communication"]
        assert [span["name"] for span in aside] == ["all_reduce at p.mlir:4:12"] * 2
        assert [span["name"] for span in stream] == [
            "layer",
            "gemm at p.mlir:7:8",
            "wait for all_reduce at p.mlir:4:12",
        ] * 2
        assert [span["args"]["batch"] for span in stream if span["cat"] == "compute"] == [3, 1]
        assert len(tracks[rank]["host, enqueuing"]) == len(stream) + len(aside)
        for call, op in zip(stream[::3], aside, strict=True):
            assert call["ts"] <= op["ts"] < call["ts"] + call["dur"]
        for spans in tracks[rank].values():
            assert_nested(spans)


def test_a_replayed_graph_is_one_span(tmp_path):
    program = all_reduce_program(device="cuda").build(tmp_path / "p.so")
    _, tracks = trace(program, "--device", "sim", "--sim-collectives", "nccl", "--graph")
    assert [span["name"] for span in tracks[1]["stream"]] == ["main"] * 2


def test_a_full_trace_says_what_it_lacks(tmp_path):
    program = all_reduce_program()
    program.ops *= 1000
    program.calls = [(op, program.calls[0][1]) for op in range(1000)]
    options = ["--trace", tmp_path / "trace.json", "--calls", 100]
    done = succeed(program.build(tmp_path / "p.so"), *options)
    assert "lacks a rank's last 100 calls and ops" in done.stderr
    assert (tmp_path / "trace.json").read_text().count('"ph":"X"') == 2 * 100_000


def test_a_failed_run_leaves_no_trace(tmp_path):
    program = all_reduce_program().build(tmp_path / "p.so")
    assert "cannot write" in refuse(program, "--trace", tmp_path / "absent" / "trace.json")
    refuse(program, "--trace", tmp_path / "trace.json", "--skip-rank", 1, "--timeout-ms", 50)
    assert [path.name for path in tmp_path.iterdir()] == ["p.so"]
