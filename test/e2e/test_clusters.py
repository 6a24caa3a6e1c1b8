"""Ranks on several hosts, started by mpirun or torchrun, against NumPy."""

import json
import os
import subprocess

import numpy as np
import pytest
from cluster_support import mpirun, mpirun_on_two_hosts, needs_mpi, torchrun
from e2e_support import (
    EXAMPLES,
    assert_equal,
    execute,
    keyed,
    ops_of,
    schedules_of,
    small_integers,
    steps_of,
)
from e2e_tables import SIM, assert_same_bits, draw_exchanges, exchanges
from runtime_support import DTYPES, ROOT, all_reduce_program, evaluate, run, succeed
from safetensors.numpy import save_file
from source_program import SourceProgram
from test_embeddings import BAD_COUNTS, spoil_counts
from test_run_ops import Case
from test_tables import mixed_tables

MLP = """\
!x = tensor<?x8xf16>
func.func @main(%x: !x {{commfuse.max_size = {rows}}}, %up: tensor<8x24xf16>,
                %down: tensor<24x8xf16>) -> !x {{
  %all = commfuse.all_gather %x dim 0 over [[0, 1, 2, 3]] : !x -> !x
  %h = commfuse.gemm %all, %up : (!x, tensor<8x24xf16>) -> tensor<?x24xf16>
  %a = math.absf %h : tensor<?x24xf16>
  %p = commfuse.gemm %a, %down : (tensor<?x24xf16>, tensor<24x8xf16>) -> !x
  %y = commfuse.reduce_scatter sum %p dim 0 over [[0, 1, 2, 3]] : !x -> !x
  return %y : !x
}}
"""


def check_mlp(directory, rows, *flags, **keys):
    """Sums of these small integers are exact in f16."""
    rng = np.random.default_rng(1)
    x = [small_integers(rng, "f16", rows, 8) for _ in range(4)]
    up, down = (
        [rng.integers(-1, 2, shape).astype(np.float16) for _ in range(4)]
        for shape in [(8, 24), (24, 8)]
    )
    whole = np.concatenate(x).astype(np.float64)
    expected = np.split(sum(np.abs(whole @ u) @ d for u, d in zip(up, down, strict=True)), 4)
    text = MLP.format(rows=rows + 1)
    assert_equal(execute(directory, text, [x, up, down], *flags, **keys), [expected])


def write_profile(directory, name, **changes):
    profile = json.loads((ROOT / "targets" / f"{name}.json").read_text()) | changes
    (directory / "profile.json").write_text(json.dumps(profile))
    return directory / "profile.json"


def add_every_op(case):
    for dtype, reduction in [("f32", "avg"), ("bf16", "min"), ("i16", "sum"), ("i8", "max")]:
        case.add_collective("all_gather", dtype, 5)
        case.add_collective("all_to_all", dtype, 3)
        case.add_collective("reduce_scatter", dtype, 1031, reduction)
        case.add_collective("all_reduce", dtype, 7, reduction)
    # The batches lie on both sides of the size from which a sum takes two rounds.
    case.add_all_reduce("f32", [1, 3001, 7, 500], "library")
    case.add_all_reduce("f64", [40001], "library", **{"async": True})
    case.program.add("wait", [], op=len(case.program.ops) - 1)
    case.add_along_axes("all_to_all", (12, 12, 2), 1, 2)
    case.add_along_axes("reduce_scatter", (2, 12), 1, None)
    case.add_along_axes("all_gather", (2, 5), None, 1)
    case.add_all_gather_gemm("bf16", 3, returns_gathered=True)
    case.add_gemm_reduce_scatter("f32", 2, "avg")


@needs_mpi
@pytest.mark.parametrize("hosts", ["aabb", "abac"])
def test_every_op_across_hosts(tmp_path, hosts):
    """On abac, one pair shares memory while the other uses MPI."""
    case = Case("cpu", [[2, 0, 3, 1]], batches=[1, 3, 2], max_batch=3, kind=SourceProgram)
    add_every_op(case)
    case.size = 2
    for case.groups in ([[0, 1], [3, 2]], [[0, 2], [1, 3]]):
        add_every_op(case)
    case.check(tmp_path, "--delay-rank", 1, launcher=mpirun(hosts))


@needs_mpi
def test_sums_have_the_bits_that_one_host_gives(tmp_path):
    program = all_reduce_program(4, "bf16", 50_001).build(tmp_path / "p.so")
    rng = np.random.default_rng(2)
    values = rng.standard_normal((4, 50_001)) * 10.0 ** rng.integers(-4, 5, (4, 50_001))
    values = values.astype(DTYPES["bf16"])
    outputs = evaluate(program, keyed([values]), launcher=mpirun("abbc"))
    expected = sum(values[1:].astype(np.float32), values[0].astype(np.float32))
    assert_same_bits([[*outputs.values()]], [[expected.astype(values.dtype)] * 4])


@needs_mpi
def test_a_group_of_tables_is_one_alltoallv(tmp_path):
    spy = """
        #include <mpi.h>
        #include <stdio.h>
        int MPI_Ialltoallv(const void *a, const int *b, const int *c, MPI_Datatype d, void *e,
                           const int *f, const int *g, MPI_Datatype h, MPI_Comm i, MPI_Request *j) {
          FILE *log = fopen("calls", "a");
          fputc('x', log);
          fclose(log);
          return PMPI_Ialltoallv(a, b, c, d, e, f, g, h, i, j);
        }"""
    command = ["mpicc", "-x", "c", "-", "-shared", "-fPIC", "-o", tmp_path / "spy.so"]
    subprocess.run(command, input=spy, text=True, check=True, timeout=60)
    tables, groups = mixed_tables(4), [[1, 0, 3, 2]]
    arguments, expected = draw_exchanges(np.random.default_rng(0), tables, groups)
    launcher = mpirun("aabb", "-x", f"LD_PRELOAD={tmp_path}/spy.so")
    text = exchanges(tables, groups)
    results = execute(tmp_path, text, arguments, "--group", "all", launcher=launcher, cwd=tmp_path)
    assert_same_bits(results, expected)
    assert (tmp_path / "calls").read_text() == "x" * 4


@needs_mpi
@pytest.mark.parametrize("case", ["negative", "beyond-capacity"])
def test_bad_counts_across_hosts(tmp_path, case):
    text, arguments = spoil_counts(case, 2)
    (tmp_path / "p.mlir").write_text(text)
    save_file(keyed(arguments), tmp_path / "inputs")
    done = run("p.mlir", "--inputs", "inputs", launcher=mpirun("aabb"), cwd=tmp_path)
    assert done.returncode == 1
    assert f"table 'table1' {BAD_COUNTS[case][1]}" in done.stderr


@needs_mpi
def test_two_hosts_in_network_namespaces(tmp_path):
    rows = 5000
    flags = ["--fuse", "always", "--target", write_profile(tmp_path, "host", ranks_per_node=2)]
    check_mlp(tmp_path, rows, *flags, launcher=mpirun_on_two_hosts(tmp_path, 2))
    kinds = ops_of(MLP.format(rows=rows), *flags)
    assert kinds == ["all_gather_gemm", "gemm_reduce_scatter"]
    # In each op, each of two ranks sends a chunk to each of two on the other host.
    crossing = 2 * 2 * 2 * rows * 8 * 2
    (link,) = json.loads((tmp_path / "link").read_text())
    assert link["stats64"]["tx"]["bytes"] > crossing
    assert link["stats64"]["rx"]["bytes"] > crossing


@needs_mpi
def test_messages_travel_while_a_rank_computes(tmp_path):
    """Rank 0 goes on to its wait only when rank 1 has had all of its 8 MB."""
    case = Case("cpu", [[0, 1]])
    case.add_collective("all_gather", "f64", 1 << 20)
    case.program.ops[0]["async"] = True
    case.program.add("wait", [], op=0)
    case.program.prologue = """
        if (run(context, 0, buffers)) return 1;
        if (rank == 0) fclose(fopen("gate", "r"));
        if (run(context, ~0, 0)) return 1;
        if (rank == 1) fclose(fopen("gate", "w"));
        return 0;"""
    os.mkfifo(tmp_path / "gate")
    case.check(tmp_path, "--timeout-ms", 20_000, launcher=mpirun("ab"), cwd=tmp_path)


@needs_mpi
def test_a_fused_op_multiplies_before_all_shards_are_there(tmp_path):
    """Rank 1 makes its call only when rank 0 has written its own rows of the product."""
    case = Case("cpu", [[0, 1]], kind=SourceProgram)
    case.add_all_gather_gemm("f32", 3, returns_gathered=True)
    gathered = len(case.program.arguments) + len(case.program.results) - 1
    case.program.preamble = """
        #include <pthread.h>
        #include <string.h>
        static void *watch(void *buffers) {
          void **tensors = buffers;
          while (memcmp(tensors[0], tensors[GATHERED], 3 * 19 * 4)) usleep(1000);
          fclose(fopen("gate", "w"));
          return 0;
        }""".replace("GATHERED", str(gathered))
    case.program.prologue = """
        if (rank == 0) pthread_create(&(pthread_t){0}, 0, watch, (void *)buffers);
        else fclose(fopen("gate", "r"));"""
    os.mkfifo(tmp_path / "gate")
    case.check(tmp_path, "--timeout-ms", 20_000, launcher=mpirun("ab"), cwd=tmp_path)


@needs_mpi
def test_only_rank_0_of_mpirun_checks_and_prints(tmp_path):
    flags = ["--check", "--bench", "--json", "--calls", 2, "--trace", tmp_path / "trace.json"]
    done = succeed(EXAMPLES / "any_batch.mlir", *flags, "--batch", "3,1", launcher=mpirun("ab"))
    summary = json.loads(done.stdout)
    assert (summary["check"], summary["mpi_in_background"]) == ("passed", True)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {0, 1}


@needs_mpi
@pytest.mark.parametrize(
    ("hosts", "flags", "message"),
    [
        ("abc", [], "has 2 rank(s), and mpirun has started 3 processes"),
        ("ab", SIM, "share one process; run them without mpirun"),
        ("ab", ["--skip-rank", 1, "--timeout-ms", 300], "300 ms in MPI, waiting for rank 1"),
    ],
)
def test_runs_that_mpirun_cannot_finish(tmp_path, hosts, flags, message):
    program = all_reduce_program(device="cuda" if flags == SIM else "cpu").build(tmp_path / "p.so")
    done = run(program, *flags, launcher=mpirun(hosts))
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_torchrun(tmp_path):
    """Groups within a host need no MPI, and the results are larger than a message."""
    case = Case("cpu", [[0, 1], [2, 3]], batches=[1, 1], kind=SourceProgram)
    case.add_collective("all_reduce", "f64", 150_000, "sum")
    case.add_all_gather_gemm("f32", 3, returns_gathered=False)
    case.check(tmp_path, launcher=torchrun("aabb"))


def test_torchrun_cannot_join_cpu_ranks_across_hosts(tmp_path):
    done = run(all_reduce_program().build(tmp_path / "p.so"), launcher=torchrun("ab"))
    assert done.returncode == 1
    assert "joins rank 0 on a with rank 1 on b. cpu ranks need MPI" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--graph"]])
def test_gpus_without_peer_memory_run_fused_ops_in_pieces(tmp_path, flags):
    """With 3 ranks, these batches give 1, 2 and 4 pieces, of uneven and unaligned sizes."""
    case = Case("doubles", [[2, 0, 1]], batches=[1, 3, 7], max_batch=7, kind=SourceProgram)
    switch = """[<sequence, upTo = 687>, <pipeline, chunks = 2, library = true, upTo = 2061>,
                 <pipeline, chunks = 4, library = true>]"""
    case.add_all_gather_gemm("bf16", 229, returns_gathered=True, schedules=switch)
    case.add_gemm_reduce_scatter("f32", 229, "avg", schedules=switch)
    case.check(tmp_path, "--delay-rank", 1, "--sim-seed", 5, *flags)
    done = succeed(tmp_path / "program.so", *case.flags, "--batch", "229,687,1603", "--json")
    assert json.loads(done.stdout)["fused_pieces"] == 2 * (2 + 4)


@pytest.mark.parametrize(("collectives", "rows"), [("nccl", 777), ("copies", 5)])
def test_gpu_programs_compiled_for_several_nodes(tmp_path, collectives, rows):
    flags = ["--fuse", "always", "--target", write_profile(tmp_path, "h100-sxm", ranks_per_node=2)]
    check_mlp(tmp_path, rows, *SIM, "--sim-collectives", collectives, *flags)
    schedules = schedules_of(MLP.format(rows=rows), "--device", "cuda", *flags)
    fused = [each for each in schedules if steps_of(each, "gemm")]
    assert [each["name"] for each in fused] == ["all_gather_gemm", "gemm_reduce_scatter"]
    assert not any("channel" in each["alternatives"][0] for each in fused)
    assert not any(way["name"] == "kernel" for each in fused for way in each["alternatives"])


TENSOR_AND_DATA_PARALLEL = """\
func.func @main(%x: tensor<5x8xf16>, %up: tensor<8x24xf16>, %down: tensor<24x8xf16>)
    -> tensor<5x8xf16> {
  %all = commfuse.all_gather %x dim 0 over [[0, 1], [2, 3]] : tensor<5x8xf16> -> tensor<10x8xf16>
  %h = commfuse.gemm %all, %up : (tensor<10x8xf16>, tensor<8x24xf16>) -> tensor<10x24xf16>
  %p = commfuse.gemm %h, %down : (tensor<10x24xf16>, tensor<24x8xf16>) -> tensor<10x8xf16>
  %y = commfuse.reduce_scatter sum %p dim 0 over [[0, 1], [2, 3]]
      : tensor<10x8xf16> -> tensor<5x8xf16>
  %z = commfuse.all_reduce sum %y over [[0, 2], [1, 3]] : tensor<5x8xf16>
  return %z : tensor<5x8xf16>
}
"""


@pytest.mark.parametrize("ranks_per_node", [2, 8], ids=["planned", "unexpected"])
def test_two_nodes_keep_their_kernels_within_each(tmp_path, ranks_per_node):
    rng = np.random.default_rng(2)
    x, up, down = (
        rng.integers(-1, 2, (4, *shape)).astype(np.float16) for shape in [(5, 8), (8, 24), (24, 8)]
    )
    products = x.reshape(2, 10, 8).repeat(2, axis=0).astype(np.float64) @ up @ down
    profile = write_profile(tmp_path, "h100-sxm", ranks_per_node=ranks_per_node)
    flags = [*SIM, "--fuse", "always", "--target", profile, "--sim-collectives", "nccl"]
    flags += ["--sim-ranks-per-node", 2, "--sim-counters", tmp_path / "counters.json"]
    results = execute(tmp_path, TENSOR_AND_DATA_PARALLEL, [x, up, down], *flags)
    assert_equal(results, [np.split(products.sum(0), 2) * 2])
    counters = json.loads((tmp_path / "counters.json").read_text())
    for gpu in range(4):
        names = " ".join(row["kernel"] for row in counters if row["gpu"] == gpu)
        assert "all_gather_gemm" in names and "gemm_reduce_scatter" in names
        assert "all_reduce" not in names
