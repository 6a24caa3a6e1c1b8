"""What the GPU bundle times. To add a benchmark, yield one more."""

from collections.abc import Iterable, Iterator
from typing import Any

import programs
from cases import (
    GENERATED,
    KERNEL,
    LIBRARIES,
    MOST_PUSHED_BYTES,
    PIPELINE,
    TUNED,
    Benchmark,
    Setting,
    Variant,
)
from programs import Matrix, Projection

GATHER, SCATTER = "all_gather_gemm", "gemm_reduce_scatter"

# The hidden size, and the widths of QKV and of the MLP.
LLAMAS = {"llama8b": (4096, 6144, 14336), "llama70b": (8192, 10240, 28672)}


def llama(model: str, ranks: int, m: int) -> list[Projection]:
    hidden, qkv, ffn = LLAMAS[model]
    return [
        Projection(f"{model}_qkv_{m}", GATHER, ranks, m, qkv // ranks, hidden),
        Projection(f"{model}_out_{m}", SCATTER, ranks, m, hidden, hidden // ranks),
        Projection(f"{model}_up_{m}", GATHER, ranks, m, 2 * ffn // ranks, hidden),
        Projection(f"{model}_down_{m}", SCATTER, ranks, m, hidden, ffn // ranks),
    ]


def sweep(setting: Setting) -> list[Projection]:
    if setting.small:
        return [Projection("up", GATHER, 2, 16, 24, 32), Projection("down", SCATTER, 2, 16, 32, 24)]
    return [
        Projection("flux_up", GATHER, 8, 4096, 49152 // 8, 12288),
        Projection("flux_down", SCATTER, 8, 4096, 12288, 49152 // 8),
        *(p for model in LLAMAS for m in (1024, 4096, 16384) for p in llama(model, 8, m)),
    ]


def facts(projections: Iterable[Projection], kind: str = "") -> dict[str, dict[str, Any]]:
    return {
        p.name: {"kind": kind or p.kind, "m": p.m, "n": p.n, "k": p.k, "transposed": True}
        for p in projections
    }


def on_one_gpu(setting: Setting) -> Iterator[Benchmark]:
    shapes = sweep(setting)
    plain = "".join(p.alone() for p in shapes)
    library = {"cublaslt": Variant(plain, LIBRARIES)}
    kernels = {"generated": Variant(plain, GENERATED)}
    if setting.profile["arch"] == "sm_90":
        tile = next(tile for tile in setting.tiles if "wgmma" not in tile)
        kernels["sm_80"] = Variant("".join(p.alone(tile) for p in shapes), GENERATED)
    yield Benchmark("time-gemm", library | kernels, facts(shapes, "gemm"))

    fused = "".join(p.with_collective() for p in shapes)
    arrived = {
        "fused": Variant(fused, KERNEL, link="inf"),
        "pipeline": Variant(fused, PIPELINE, link="inf"),
    }
    yield Benchmark("time-data-already-there", library | arrived, facts(shapes))

    # A reduce-scatter's stores cannot be slowed to a link's pace, so it is left out.
    gathers = [p for p in shapes if p.kind == GATHER]
    rate = setting.profile["link_gb_per_s"]
    about = facts(gathers)
    for p in gathers:
        received_bytes = (p.m - p.m // p.ranks) * p.k * 2
        about[p.name]["emulated_link_us"] = received_bytes / rate / 1000
    variants = {
        "cublaslt": Variant("".join(p.alone() for p in gathers), LIBRARIES),
        "fused": Variant(fused, KERNEL, link=str(rate)),
        "pipeline": Variant(fused, PIPELINE, link=str(rate)),
    }
    yield Benchmark("time-emulated-link", variants, about)


def on_several_ranks(setting: Setting) -> Iterator[Benchmark]:
    def compare(name: str, shapes: list[Projection], gpus: int) -> Benchmark:
        source = "".join(p.with_collective() for p in shapes)
        variants = {
            "unfused": Variant(source, LIBRARIES),
            "fused": Variant(source, KERNEL),
            "pipeline": Variant(source, PIPELINE),
        }
        return Benchmark(name, variants, facts(shapes), gpus)

    shapes = sweep(setting)
    yield compare(f"time-{shapes[0].ranks}-gpus", shapes, gpus=shapes[0].ranks)
    # What a user gets who chooses nothing. No op may be slower than the libraries.
    few = shapes if setting.small else [p for m in (64, 4096) for p in llama("llama8b", 8, m)]
    source = "".join(p.with_collective() for p in few)
    variants = {"unfused": Variant(source, LIBRARIES), "default": Variant(source, TUNED)}
    yield Benchmark("time-default", variants, facts(few), gpus=few[0].ranks)
    for ranks in [] if setting.small else [2, 4, 8]:
        yield compare(f"time-{ranks}-ranks", llama("llama8b", ranks, 4096), gpus=1)


def all_reduces(setting: Setting) -> Iterator[Benchmark]:
    kibs = [1] if setting.small else [8**power for power in range(7)]
    inputs = {f"kib_{kib}": Matrix(kib, 512, "bf16") for kib in kibs}
    about = {name: {"kind": "all_reduce", "bytes": x.bytes} for name, x in inputs.items()}

    def using(algorithm: str, ranks: int) -> Variant:
        functions = [
            programs.all_reduce(ranks, x, algorithm, name)
            for name, x in inputs.items()
            if algorithm != "push" or x.bytes <= MOST_PUSHED_BYTES
        ]
        return Variant("".join(functions), [])

    for ranks in [2] if setting.small else [2, 8]:
        for group, algorithms in setting.all_reduce_groups().items():
            variants = {name: using(name, ranks) for name in ["library", *algorithms]}
            yield Benchmark(f"time-{group}-{ranks}", variants, about)


def list_benchmarks(setting: Setting) -> list[Benchmark]:
    return [*on_one_gpu(setting), *on_several_ranks(setting), *all_reduces(setting)]


def list_tuning_runs(setting: Setting) -> list[Benchmark]:
    """The variants are named after their tiles."""
    shapes = sweep(setting)
    tiles = setting.tiles[-2:] if setting.small else setting.tiles
    plain = {t: Variant("".join(p.alone(t) for p in shapes), GENERATED) for t in tiles}
    fused = {
        t: Variant("".join(p.with_collective(t) for p in shapes), KERNEL, "inf") for t in tiles
    }
    return [
        Benchmark("tune-gemm", plain, facts(shapes, "gemm")),
        Benchmark("tune-fused", fused, facts(shapes)),
    ]
