"""Mixed calls on 4 ranks, with random delays. COMMFUSE_SOAK_CALLS=100000 makes the long run."""

import json
import os
import subprocess

import numpy as np
import pytest
from e2e_support import DTYPES, function, keyed, output_of, tensor
from e2e_tables import Counted, Fixed, draw_exchanges, exchanges
from runtime_support import BUILD
from safetensors.numpy import save_file

CALLS = int(os.environ.get("COMMFUSE_SOAK_CALLS", 2000))
RANKS, WIDTH = 4, 64
ALL, PAIRS = [[0, 1, 2, 3]], [[2, 0], [1, 3]]
TABLES = [Counted("f32", 9, (8,), 36, (4,)), Counted("i64", 5, (), 20, (4,)), Fixed("i8", (8, 3))]


def all_reduce(algorithm, groups=ALL, source="%x"):
    return f"commfuse.all_reduce sum {source} over {groups} using <{algorithm}> : !rows"


def pair_sums(x):
    return x + x[[2, 3, 0, 1]]


def shares(x):
    return x.reshape(RANKS, -1, WIDTH)


def gathered(x):
    return np.stack([np.concatenate(x)] * RANKS)


def summed(x):
    return np.stack([x.sum(0)] * RANKS)


GEMM = "(!rows, !weight) -> !rows"
# The body, and what it gives for x and w, whose first dimension is the rank.
FUNCTIONS = {
    "one_shot": (f"%y = {all_reduce('one_shot')}", lambda x, w: summed(x)),
    "two_shot": (f"%y = {all_reduce('two_shot')}", lambda x, w: summed(x)),
    "pairs": (f"%y = {all_reduce('library', PAIRS)}", lambda x, w: pair_sums(x)),
    "gather": (
        f"%y = commfuse.all_gather %x dim 0 over {ALL} : !rows -> !rows",
        lambda x, w: gathered(x),
    ),
    "scatter": (
        f"%y = commfuse.reduce_scatter max %x dim 0 over {ALL} : !rows -> !rows",
        lambda x, w: shares(x.max(0)),
    ),
    "all_to_all": (
        f"%y = commfuse.all_to_all %x split 0 concat 0 over {ALL} : !rows -> !rows",
        lambda x, w: shares(x.reshape(RANKS, RANKS, -1).swapaxes(0, 1)),
    ),
    "gather_gemm": (
        f"%y = commfuse.all_gather_gemm %x [%w] over {ALL} : {GEMM}",
        lambda x, w: gathered(x) @ w,
    ),
    "gemm_scatter": (
        f"%y = commfuse.gemm_reduce_scatter sum %x, %w over {ALL} : {GEMM}",
        lambda x, w: shares((x @ w).sum(0)),
    ),
    "overlapped": (
        f"""%all = commfuse.all_reduce sum %x over {ALL} : !rows
        %product = commfuse.gemm %x, %w : {GEMM}
        %two = {all_reduce("one_shot", PAIRS, "%product")}
        %y = arith.addf %all, %two : !rows""",
        lambda x, w: summed(x) + pair_sums(x @ w),
    ),
}


def write_program(directory, most_rows, *options):
    text = f"!rows = {tensor('bf16', '?', WIDTH)}\n!weight = {tensor('bf16', WIDTH, WIDTH)}\n"
    arguments = {"x": f"!rows {{commfuse.max_size = {most_rows}}}", "w": "!weight"}
    for name, (body, _) in FUNCTIONS.items():
        text += function(arguments, body, {"y": "!rows"}).replace("@main", f"@{name}")
    text += exchanges(TABLES, ALL).replace("@main", "@tables")
    flags = ["--overlap", "always", "--fuse", "always", "-o", directory / "program.so"]
    output_of("commfuse-compile", "-", *options, *flags, input=text)


def write_cases(directory, sizes):
    rng = np.random.default_rng(0)
    directory.mkdir()

    def save(name, arguments, results):
        results = {key.replace("arg", "out"): value for key, value in keyed(results).items()}
        save_file(keyed(arguments) | results, directory / name)

    for name, (_, compute) in FUNCTIONS.items():
        for number, rows in enumerate(sizes[name]):
            # Sums of these are exact in any order, and never -0.
            x, w = (rng.integers(2, size=(RANKS, n, WIDTH)).astype("f") for n in (rows, WIDTH))
            x, w, y = (list(each.astype(DTYPES["bf16"])) for each in (x, w, compute(x, w)))
            save(f"{name}.{number}", [x, w], [y])
    for number in range(4):
        save(f"tables.{number}", *draw_exchanges(rng, TABLES, ALL))


@pytest.fixture(scope="module", params=["processes", "threads", "sim"])
def reports(request, tmp_path_factory):
    directory, mode = tmp_path_factory.mktemp("soak"), request.param
    if mode == "sim":
        calls, sizes = CALLS // 10, dict.fromkeys(FUNCTIONS, [4, 20, 36])
        write_program(directory, 36, "--device", "cuda", "--target", "h100-sxm")
    else:
        # These reach several segments of shared memory, and reads of the others' tensors.
        calls, sizes = CALLS, dict.fromkeys(FUNCTIONS, [4, 4, 8, 8, 12, 20, 36, 68, 132, 260])
        sizes["one_shot"] = [*sizes["one_shot"], 2052]
        sizes["two_shot"] = [*sizes["two_shot"], 4100, 16388]
        write_program(directory, 16388)
    write_cases(directory / "cases", sizes)
    command = [BUILD / "bin/commfuse-soak", "program.so", "cases", str(calls), mode]
    # What glibc keeps at hand for each thread would count as in use.
    variables = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    done = subprocess.run(
        command,
        cwd=directory,
        env=variables,
        capture_output=True,
        text=True,
        timeout=300 + CALLS / 20,
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    return mode, calls, [json.loads(line) for line in done.stdout.splitlines()]


def test_no_bit_is_wrong(reports):
    _, calls, ranks = reports
    assert [rank["calls"] for rank in ranks] == [calls] * RANKS


def test_memory_does_not_grow(reports):
    # What the allocator keeps at hand varies a little, however many calls there are.
    allowed = {"heap": 16 << 10, "mapped": 256 << 10, "resident": 1 << 20, "files": 0}
    mode, _, ranks = reports
    if mode == "sim":
        # The simulator's short-lived memory lands on other pages of its heap from call to call.
        del allowed["resident"]
    for rank in ranks:
        for kind, most in allowed.items():
            assert rank["last"][kind] - rank["warm"][kind] <= most, rank
