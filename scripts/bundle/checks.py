"""What the GPU bundle checks. To add a case, yield one more."""

from collections.abc import Iterator
from dataclasses import replace

import programs
from cases import (
    GENERATED,
    KERNEL,
    LIBRARIES,
    MOST_PUSHED_BYTES,
    PIPELINE,
    TUNED,
    Check,
    Setting,
    Variant,
)
from programs import Matrix, Weight


def fused_both_ways(source: str) -> dict[str, Variant]:
    return {"fused": Variant(source, KERNEL), "pipeline": Variant(source, PIPELINE)}


def fused_and_unfused(source: str) -> dict[str, Variant]:
    return {"unfused": Variant(source, LIBRARIES)} | fused_both_ways(source)


def mlps(setting: Setting) -> Iterator[Check]:
    shapes = [
        (2, Matrix(67, 72, "f16"), Weight(40, transposed=True, bias=True)),
        (3, Matrix(1, 77, "bf16"), Weight(45, bias=True)),
        (1, Matrix(129, 200, "bf16"), Weight(328)),
        (2, Matrix(127, 264, "bf16"), Weight(136, transposed=True)),
        (4, Matrix(129, 333, "f16"), Weight(271)),
        (6, Matrix(127, 520, "bf16"), Weight(72)),
        (8, Matrix(65, 136, "f16"), Weight(264, transposed=True, bias=True)),
        # Far more tiles than a GPU holds at once.
        (2, Matrix(2049, 4104, "bf16"), Weight(3696)),
        (8, Matrix(512, 4096, "bf16"), Weight(1792, transposed=True)),
    ]
    for ranks, shard, up in shapes[:2] if setting.small else shapes:
        source = programs.mlp(ranks, shard, up)
        name = f"mlp-{ranks}x{shard.rows}x{shard.columns}x{up.columns}-{shard.dtype}"
        yield Check(name, source, fused_and_unfused(source))


def pipelines_in_f32(setting: Setting) -> Iterator[Check]:
    for ranks, rows in [(3, 5)] if setting.small else [(3, 5), (4, 1025), (8, 513)]:
        source = programs.mlp(ranks, Matrix(rows, 77 if setting.small else 1031, "f32"), Weight(45))
        yield Check(f"mlp-{ranks}x{rows}-f32", source, {"pipeline": Variant(source, PIPELINE)})


def check_every_tile(setting: Setting) -> Check:
    shard, up = Matrix(9 if setting.small else 300, 264, "bf16"), Weight(520)
    tiles = setting.tiles[:1] if setting.small else setting.tiles
    variants = {t: Variant(programs.mlp(2, shard, replace(up, tile=t)), KERNEL) for t in tiles}
    return Check("mlp-every-tile", programs.mlp(2, shard, up), variants)


def other_ops(setting: Setting) -> Iterator[Check]:
    products = [
        (Matrix(33, 9, "f16"), Weight(17, transposed=True, bias=True)),
        (Matrix(1, 1, "bf16"), Weight(1)),
        (Matrix(777, 515, "bf16"), Weight(1001, bias=True)),
        (Matrix(3001, 1032, "f16"), Weight(2056)),
    ]
    for x, weight in products[:1] if setting.small else products:
        source = programs.gemm(x, weight)
        variants = {"cublaslt": Variant(source, LIBRARIES), "generated": Variant(source, GENERATED)}
        yield Check(f"gemm-{x.rows}x{weight.columns}x{x.columns}-{x.dtype}", source, variants)

    for ranks in [3] if setting.small else [2, 3, 8]:
        source = programs.collectives(ranks, Matrix(5 * ranks, 4099, "f32"))
        yield Check(f"collectives-{ranks}", source, {"library": Variant(source, [])})


def all_reduces(setting: Setting) -> Iterator[Check]:
    shapes = [(3, 5, "bf16"), (2, 5000, "f32"), (8, 999, "f16"), (4, 400_000, "bf16")]
    for ranks, rows, dtype in shapes[:1] if setting.small else shapes:
        x = Matrix(rows, 13, dtype, varies=True)
        flags = ["--calls", "6", "--batch", f"1,{rows},3", "--delay-rank", "1"]
        for group, algorithms in setting.all_reduce_groups().items():
            variants = {
                algorithm: Variant(programs.all_reduce(ranks, x, algorithm), [])
                for algorithm in algorithms
                if algorithm != "push" or x.bytes <= MOST_PUSHED_BYTES
            }
            reference = programs.all_reduce(ranks, x, "library")
            yield Check(f"{group}-{ranks}x{rows}-{dtype}", reference, variants, flags)


def first_use(setting: Setting) -> Iterator[Check]:
    """A candidate that the tuner rejects fails the case."""
    shard = Matrix(9, 24, "bf16") if setting.small else Matrix(1024, 2048, "bf16", varies=True)
    source = programs.mlp(2, shard, Weight(16 if setting.small else 3584, transposed=True))
    yield Check("first-use-mlp", source, {"tuned": Variant(source, ["--fuse", "always", *TUNED])})


def around_the_ops(setting: Setting) -> Iterator[Check]:
    rows, columns = (3, 64) if setting.small else (1027, 4096)
    x = Matrix(rows, columns, "bf16")
    source = programs.gated(2, x, Weight(128 if setting.small else 1792, transposed=True))
    yield Check("mlp-swiglu", source, {"fused": Variant(source, KERNEL)})
    variants = {a: Variant(programs.layer_norm(2, x, a), []) for a in ["one_shot", "two_shot"]}
    yield Check("all-reduce-layer-norm", programs.layer_norm(2, x, "library"), variants)


def stress(setting: Setting) -> Iterator[Check]:
    rows, hidden, ffn = (9, 24, 16) if setting.small else (1024, 520, 264)
    calls = ["--calls", "4" if setting.small else "100", "--batch", f"{rows // 8},{rows},3"]
    for ranks in [2] if setting.small else [2, 4]:
        source = programs.mlp(ranks, Matrix(rows, hidden, "bf16", varies=True), Weight(ffn))
        both, fused = fused_and_unfused(source), fused_both_ways(source)
        lagging = [*calls, "--delay-rank", "1", "--first-epoch", str(2**32 - 3)]
        yield Check(f"lagging-rank-{ranks}", source, both, lagging)
        yield Check(f"graphs-{ranks}", source, both, [*calls, "--graph"])
        missing = ["--skip-rank", "1", "--timeout-ms", "500"]
        yield Check(f"missing-rank-{ranks}", source, fused, missing, error="timed out")
        # Virtual ranks need a hardware queue for each of their streams.
        for queues in ["1"] if setting.small else ["1", "8", "32"]:
            variables = {"CUDA_DEVICE_MAX_CONNECTIONS": queues}
            yield Check(f"{queues}-queues-{ranks}", source, fused, calls, variables, gpus=ranks)


def full_grid_in_a_graph(setting: Setting) -> Iterator[Check]:
    """A GEMM that waits on every multiprocessor would starve a copy that runs as a kernel."""
    shard = Matrix(200, 16, "bf16") if setting.small else Matrix(1024, 1024, "bf16")
    for ranks in [2] if setting.small else [2, 8]:
        source = programs.mlp(ranks, shard, Weight(264 if setting.small else 4096))
        fused, flags = fused_both_ways(source), ["--graph", "--calls", "2"]
        yield Check(f"graphs-full-grid-{ranks}", source, fused, flags, gpus=ranks)


def sanitized(setting: Setting) -> Iterator[Check]:
    """The tools may run one kernel at a time, so no kernel waits for another on its GPU."""
    x, weight = Matrix(9 if setting.small else 139, 136, "bf16"), Weight(264, bias=True)
    tiles = setting.tiles[:1] if setting.small else [setting.tiles[0], setting.tiles[-1]]
    gemms = {t: Variant(programs.gemm(x, replace(weight, tile=t)), GENERATED) for t in tiles}
    for tool in ["memcheck"] if setting.small else ["memcheck", "synccheck", "racecheck"]:
        yield Check(f"{tool}-gemm", programs.gemm(x, weight), gemms, sanitizer=tool)
    fused = {t: Variant(programs.mlp(2, x, replace(weight, tile=t)), KERNEL) for t in tiles}
    yield Check("memcheck-fused", "", fused, ["--emulate-link", "inf"], sanitizer="memcheck")
    if setting.small:
        return
    x = Matrix(5, 13, "bf16")
    variants = {a: Variant(programs.all_reduce(2, x, a), []) for a in ["push", "two_shot"]}
    reference = programs.all_reduce(2, x, "library")
    yield Check("memcheck-all-reduce", reference, variants, gpus=2, sanitizer="memcheck")


def through_nccl(setting: Setting) -> Iterator[Check]:
    """NCCL itself, which the simulator cannot run."""
    if setting.small:
        return
    hosts = ["--virtual-hosts"]
    source = programs.collectives(3, Matrix(15, 4099, "f32"))
    yield Check("nccl-collectives", source, {"library": Variant(source, LIBRARIES)}, hosts)
    source = programs.mlp(2, Matrix(1024, 520, "bf16", varies=True), Weight(264))
    calls = [*hosts, "--calls", "6", "--batch", "128,1024,3"]
    yield Check("nccl-mlp", source, fused_and_unfused(source), calls)
    yield Check("nccl-graphs", source, fused_and_unfused(source), [*calls, "--graph"])
    missing = [*calls, "--skip-rank", "1", "--timeout-ms", "2000"]
    unfused = {"unfused": Variant(source, LIBRARIES)}
    yield Check("nccl-missing-rank", source, unfused, missing, error="timed out")


def in_pieces(setting: Setting) -> Iterator[Check]:
    """Pipelines over NCCL: on the ranks of one node, and on more ranks than one has."""
    if setting.small:
        return
    for ranks in [2, setting.profile["ranks_per_node"] + 1]:
        rows = 4608 // ranks + 1
        f = programs.Function(ranks)
        switch = f"[<sequence, upTo = {3 * ranks}>, <pipeline, chunks = 3, library = true>]"
        x = f.input(Matrix(rows, 520, "bf16", varies=True))
        hidden = f.all_gather_gemm(x, Weight(263, schedules=switch))
        source = f.returning(
            hidden, f.gemm_reduce_scatter(hidden, Weight(136, bias=True, schedules=switch))
        )
        fused = {"fused": Variant(source, KERNEL)}
        calls = ["--calls", "6", "--batch", f"{rows},3,{rows // 2}", "--delay-rank", "1"]
        yield Check(f"nccl-pieces-{ranks}", source, fused, [*calls, "--virtual-hosts"])
        if ranks != 2:
            yield Check(f"two-nodes-on-one-gpu-{ranks}", source, fused, calls)
            continue
        calls += ["--virtual-hosts"]
        yield Check("nccl-pieces-graphs", source, fused, [*calls, "--graph"])
        missing = [*calls, "--skip-rank", "1", "--timeout-ms", "2000"]
        error = "rank 1 has not made call 5"
        yield Check("nccl-pieces-missing-rank", source, fused, missing, error=error)


def list_checks(setting: Setting) -> list[Check]:
    return [
        *mlps(setting),
        *pipelines_in_f32(setting),
        check_every_tile(setting),
        *other_ops(setting),
        *all_reduces(setting),
        *around_the_ops(setting),
        *first_use(setting),
        *stress(setting),
        *full_grid_in_a_graph(setting),
        *sanitized(setting),
        *through_nccl(setting),
        *in_pieces(setting),
    ]
