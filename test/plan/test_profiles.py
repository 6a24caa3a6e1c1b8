"""What the built-in profiles decide, and how other profiles are read."""

import json

import pytest
from e2e_support import ROOT, output_of
from plan_support import (
    GPUS,
    KINDS,
    collective,
    library_us,
    llama_mlp,
    plan,
    refusal,
    write_profile,
)

H100 = ROOT / "targets/h100-sxm.json"
PROGRAM = collective("all_gather", 2, 1024)
TILE = "<m = 64, n = 64, k = 32, stages = {}, warpsM = 2, warpsN = 2>"


def choices(text, target):
    return [decision["choice"] for decision in plan(text, "--target", target)["decisions"]]


@pytest.mark.parametrize("tokens, choice", [(8192, "fused"), (8, "unfused")])
def test_a_70b_mlp_on_h100s_is_fused_only_for_many_tokens(tokens, choice):
    assert choices(llama_mlp(tokens), "h100-sxm") == [choice, choice]


def test_the_profile_alone_flips_the_decisions(tmp_path):
    slow_kernels = write_profile(
        tmp_path, H100, wgmma_share=0.5, mma_sync_share=0.5, pipeline_step_us=200
    )
    assert choices(llama_mlp(8192), slow_kernels) == ["unfused", "unfused"]
    slow_library = write_profile(tmp_path, H100, collective_launch_us=500)
    assert choices(llama_mlp(8), slow_library) == ["fused", "fused"]


@pytest.mark.parametrize("target", [*GPUS, "host"])
def test_no_collective_is_faster_for_more_bytes(target):
    for kind in KINDS:
        times = [library_us(kind, 8, 2**power, target) for power in (10, 20, 30)]
        assert 0 < times[0] < times[1] < times[2]


@pytest.mark.parametrize("target, ranks", [("h100-sxm", 8), ("a100-sxm", 2), ("b200", 16)])
def test_the_thresholds_are_what_the_compiler_chooses(target, ranks):
    options = ["--target", target, "--ranks", ranks, "--json"]
    table = json.loads(output_of("commfuse-plan", "--thresholds", *options))
    assert [row["bytes"] for row in table["sizes"]] == [2**power for power in range(10, 31)]
    for row in table["sizes"][::4]:
        band = next(b for b in table["thresholds"] if row["bytes"] <= (b["up_to_bytes"] or 2**31))
        times = {name: entry["time_us"] for name, entry in row["algorithms"].items()}
        assert row["choice"] == band["algorithm"] == min(times, key=times.get)
        planned = plan(collective("all_reduce", ranks, row["bytes"]), "--target", target)
        assert planned["decisions"][0]["choice"] == row["choice"].replace("push", "one-shot")
        assert planned["time_us"] == pytest.approx(times[row["choice"]])


def test_thresholds_that_cannot_exist_are_refused():
    assert "2 to 4096 ranks, not 1" in refusal("commfuse-plan", "--thresholds", "--ranks", 1)
    options = ["--thresholds", "--ranks", 16, "--deterministic"]
    assert "a group spans nodes" in refusal("commfuse-plan", *options)


def test_an_unknown_target_lists_the_known_ones():
    error = refusal("commfuse-plan", "-", "--target", "h100", input=PROGRAM)
    assert all(name in error for name in [*GPUS, "host"])


MEASURED = {"op": "all_reduce sum f32", "ranks": 2, "size": 4096, "times_us": {"library": 3}}


def tuned(kind="gemm", stages=5, **changes):
    sizes = {"m": 8192, "n": 3584, "k": 8192, "transposed": True}
    return {"kind": kind, **sizes, "tile": TILE.format(stages), "time_us": 900} | changes


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"link_gb_per_s": None}, "field 'link_gb_per_s' is missing"),
        ({"signal_us": None, "signl_us": 1}, "unknown field 'signl_us'; field 'signal_us'"),
        ({"launch_us": -1}, "field 'launch_us' must be a number from 0"),
        ({"memory_gb_per_s": 0}, "field 'memory_gb_per_s' must be a number from 1e-06"),
        ({"ll_share": "half"}, "field 'll_share' must be a number"),
        ({"multiprocessors": 2**64 + 8}, "field 'multiprocessors' must be a whole number"),
        ({"ranks_per_node": 1.5}, "field 'ranks_per_node' must be a whole number"),
        ({"multicast": 1}, "field 'multicast' must be true or false"),
        ({"arch": "sm_70"}, "field 'arch' must be one of host, sm_80"),
        ({"sources": [1]}, "field 'sources' must be a list of strings"),
        ({"version": 2}, "has version 2, but this commfuse reads up to 1"),
        ({"model_error": 1}, "field 'model_error' must be a number from 0 to 0.9"),
        ({"measurements": {}}, "field 'measurements' must be a list of objects"),
        ({"measurements": [MEASURED | {"size": 0}]}, "measurements[0]: field 'size' must be"),
        ({"measurements": [MEASURED | {"times_us": {"push": 0}}]}, "object of positive numbers"),
        ({"tuned_gemms": [1]}, "field 'tuned_gemms' must be a list of objects"),
        ({"tuned_gemms": [tuned(), tuned(k=-8)]}, "tuned_gemms[1]: field 'k' must be"),
        ({"tuned_gemms": [tuned(stages=99)]}, "tuned_gemms[0]: field 'tile'"),
    ],
)
def test_a_bad_profile_is_refused_with_the_file_and_field(tmp_path, changes, message):
    profile = write_profile(tmp_path, **changes)
    error = refusal("commfuse-plan", "-", "--target", profile, input=PROGRAM)
    assert str(profile) in error and message in error


def test_a_value_that_is_not_json_is_quoted_with_its_field(tmp_path):
    profile = write_profile(tmp_path, fence_us=float("nan"))
    assert '"fence_us": NaN' in refusal("commfuse-plan", "-", "--target", profile, input=PROGRAM)


def test_a_size_beyond_64_bits_is_an_error():
    text = collective("all_reduce", 2, 1024).replace("256x", f"{2**40}x{2**40}x")
    assert "larger than the limit" in refusal("commfuse-plan", "-", input=text)


def test_the_fastest_tuned_tile_of_the_same_kind_and_sizes_is_taken(tmp_path):
    entries = [
        tuned("all_gather_gemm", 5),
        tuned("all_gather_gemm", 6, time_us=800),
        tuned("all_gather_gemm", 7, time_us=1, m=4096),
        tuned("gemm", 8, time_us=1),
    ]
    profile = write_profile(tmp_path, tuned_gemms=entries, ranks_per_node=8)
    options = f"--commfuse-optimize=fuse=always target={profile}"
    lines = output_of("commfuse-opt", options, input=llama_mlp(8192)).splitlines()
    (gather,) = (line for line in lines if "commfuse.all_gather_gemm" in line)
    (scatter,) = (line for line in lines if "commfuse.gemm_reduce_scatter" in line)
    assert TILE.format(6) in gather
    assert "stages = 4" in scatter
