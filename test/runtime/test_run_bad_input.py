"""Bad files and options give one clear message, and leave nothing behind."""

import json
import os
import re
import resource
import struct

import numpy as np
import pytest
from runtime_support import Program, all_reduce_program, compile_c, refuse
from safetensors.numpy import save

ONES = np.ones(4, np.float32)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return all_reduce_program().build(tmp_path_factory.mktemp("program") / "sum.so")


def with_header(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(16)


def with_entry(**keys):
    return with_header({"arg0": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16], **keys}})


BAD_INPUTS = {
    "lacks 'arg0.1' or 'arg0' (4xf32)": save({"arg0.0": ONES}),
    "'arg0' is 2x2xf32, but must be 4xf32": save({"arg0": ONES.reshape(2, 2)}),
    "'arg0.1' is 4xi32, but must be 4xf32": save({"arg0": ONES, "arg0.1": ONES.astype(np.int32)}),
    "unsupported type U8": save({"arg0": ONES.astype(np.uint8)}),
    "unknown tensor 'weight'": save({"arg0": ONES, "weight": ONES}),
    "unknown tensor 'arg0.2'": save({"arg0": ONES, "arg0.2": ONES}),
    "unknown tensor 'call1.arg0'": save({"arg0": ONES, "call1.arg0": ONES}),
    "which is truncated": save({"arg0": ONES})[:-1],
    "in.st is truncated": save({"arg0": ONES})[:20],
    "is truncated, or is not a safetensors file": b"",
    "header is not a JSON object": with_header([1]),
    "lacks a valid dtype": with_header({"arg0": 1}),
    "valid dtype, shape": with_entry(shape=[-4]),
    "do not fit 4xf32": with_entry(data_offsets=[16, 0]),
    "would exceed": with_entry(shape=[2**62, 4]),
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_inputs(program, tmp_path, message):
    (tmp_path / "in.st").write_bytes(BAD_INPUTS[message])
    assert message in refuse(program, "--inputs", "in.st", "--outputs", "out.st", cwd=tmp_path)
    assert os.listdir(tmp_path) == ["in.st"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fuse", "never"], "--fuse has no effect on a compiled program"),
        (["--device", "tpu"], "tpu not in"),
        (["--device", "sim"], "was compiled for cpu"),
        (["--calls", "0"], "--calls takes a whole number from 1"),
        (["--seed", "-1"], "--seed takes a whole number"),
        (["--first-epoch", 2**32], "--first-epoch takes a whole number"),
        (["--delay-rank", "2"], "the last rank is 1"),
        (["--sim-seed", "1"], "--sim-seed needs --device sim"),
        (["--virtual-ranks"], "needs --device cuda or sim"),
        (["--reference", "x.so"], "requires --check"),
        (["--batch", "1,2"], "--batch is 2, but the largest batch of main is 1"),
        (["--batch", "1,,1"], "--batch takes a whole number"),
        (["--batch", "1", "--inputs", "x"], "excludes"),
        (["--emulate-link", "100"], "needs --device cuda or sim"),
        (["--emulate-link", "nan"], "takes a positive number"),
        (["--emulate-link", "100", "--check"], "excludes"),
        (["--frobnicate"], "--frobnicate"),
        (["--inputs", "absent.st"], "cannot read absent.st: No such file"),
        (["--inputs", "pipe"], "cannot read pipe: not a regular file"),
        (["--outputs", "pipe"], "cannot write pipe: not a regular file"),
        (["--outputs", "absent/out.st"], "cannot write absent/out.st: No such file"),
    ],
)
def test_bad_options(program, tmp_path, flags, message):
    os.mkfifo(tmp_path / "pipe")
    assert message in refuse(program, *flags, cwd=tmp_path)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([4, 4], "'arg0.0' is 4xf32, but must be (3b)xf32 for a batch b from 1 to 4"),
        ([0, 0], "is 0xf32, but must be (3b)xf32"),
        ([15, 15], "is 15xf32, but must be (3b)xf32"),
        ([6, 9], "'arg0.1' is 9xf32, but must be 6xf32, since 'arg0.0' has a batch of 2"),
    ],
)
def test_shapes_that_fit_no_batch(tmp_path, lengths, message):
    program = all_reduce_program(count=12, max_batch=4).build(tmp_path / "p.so")
    inputs = {f"arg0.{rank}": np.ones(n, np.float32) for rank, n in enumerate(lengths)}
    (tmp_path / "in.st").write_bytes(save(inputs))
    assert message in refuse(program, "--inputs", tmp_path / "in.st")


def test_a_program_cut_anywhere_is_refused(program, tmp_path):
    whole = program.read_bytes()
    for length in [4, 63, 64, 500, 4096, len(whole) // 2, len(whole) - 1]:
        (tmp_path / "cut.so").write_bytes(whole[:length])
        assert "cut.so: it is truncated" in refuse(tmp_path / "cut.so")


def test_other_files_are_no_programs(tmp_path):
    assert "cannot read absent.so" in refuse("absent.so", cwd=tmp_path)
    (tmp_path / "text.so").write_text("hello")
    assert "not a shared object" in refuse(tmp_path / "text.so")
    # Its constructor shows whether it was loaded.
    code = "__attribute__((constructor)) void start(void) { __builtin_trap(); }"
    compile_c(code, tmp_path / "other.so", "-shared", "-fPIC")
    assert "not a commfuse program" in refuse(tmp_path / "other.so")


GEMM = {"kind": "gemm", "max_rows": 3, "n": 2, "k": 2, "alignment": 16}
GEMM |= {"input_type": "f32", "result_type": "f32"}
KERNEL = {"name": "k", "blocks": 3, "threads": 32}


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (None, {"abi_version": 3}, "needs ABI version 3"),
        (None, {"ranks": 0}, "manifest.ranks must be a whole number from 1 to 4096"),
        (None, {"host_cpu": "x86-64-v9"}, "needs a CPU of the kind 'x86-64-v9'"),
        (None, {"constants_bytes": 8}, "lacks the symbol commfuse_constants"),
        (None, {"ptx_arch": 80}, "manifest.ptx_arch must be a string"),
        (None, {"functions": []}, "has no function to run"),
        (None, {"ops": []}, "asks for op 0, which its manifest lacks"),
        ("functions", {"symbol": "printf"}, "lacks the symbol printf"),
        ("functions", {"scratch_bytes": 2**45}, "not enough memory"),
        ("functions", {"results": [{"type": "f32", "shape": [2**40]}]}, "not enough memory"),
        ("functions", {"results": [{"type": "f32", "shape": [2**40, 2**40]}]}, "would exceed"),
        ("functions", {"max_batch": 2}, "has no tensor that gives its batch"),
        (
            "functions",
            {"results": [{"type": "f32", "shape": [4], "batch_dim": 1}]},
            "a batch_dim that",
        ),
        ("ops", {"async": True}, "left an async op without its wait"),
        ("ops", {"schedule": 1}, "manifest.ops[0] names a schedule that is not there"),
        ("schedules", {"groups": [[0, 0]]}, "do not hold every rank once"),
        ("schedules", {"groups": [[0], [1]]}, "in groups of one rank"),
        ("schedules", {"groups": []}, "communicates, but has no groups"),
        ("schedules", {"alternatives": []}, "manifest.schedules[0] has no alternative"),
        ("alternative", {"symbol": "printf"}, "lacks the symbol printf"),
        ("alternative", {"steps": []}, "asks for step 0, which its manifest lacks"),
        ("alternative", {"staging_bytes": 2**45}, "not enough memory"),
        ("step", {"kind": "scan"}, "steps[0].kind has the unknown value 'scan'"),
        ("step", {"queue": "other"}, "steps[0].queue has the unknown value 'other'"),
        ("step", {"kind": "record"}, "only for cuda programs"),
        ("step", {"kind": "signal"}, "has a step that needs a channel"),
        (
            "step",
            {"kind": "dispatch", "kernel": KERNEL | {"cluster": 2}},
            "multiple of its cluster",
        ),
        ("step", {"pattern": "all_gather", "parts": [1, 2]}, "the wrong number of parts"),
        ("step", {"pattern": "collective_permute"}, "needs a source for each member"),
        ("step", {"type": "i32", "reduction": "avg"}, "averages integers"),
        ("step", {"pattern": "all_gather", "parts": [2**40]}, "not enough memory"),
        ("step", GEMM | {"input_type": "i8"}, "a type that is not f32, bf16 or f16"),
    ],
)
def test_bad_manifests(tmp_path, part, change, message):
    program = all_reduce_program()
    manifest = program.manifest()
    parts = {"step": program.step_of(0), "alternative": manifest["schedules"][0]["alternatives"][0]}
    (parts.get(part) or manifest[part][0] if part else manifest).update(change)
    assert message in refuse(program.build(tmp_path / "p.so", manifest))


def test_a_manifest_that_is_no_json(tmp_path):
    assert "not a JSON object" in refuse(all_reduce_program().build(tmp_path / "p.so", "{"))


@pytest.mark.parametrize(("device", "ranks", "most"), [("cpu", 4096, 256), ("sim", 65, 64)])
def test_too_many_ranks(tmp_path, device, ranks, most):
    program = Program(ranks, "cpu" if device == "cpu" else "cuda").build(tmp_path / "p.so")
    assert f"at most {most}" in refuse(program, "--device", device)


def test_what_the_libraries_lack_is_refused_at_load(tmp_path):
    flags = ["--device", "sim", "--sim-collectives", "nccl"]
    program = all_reduce_program(dtype="i16", device="cuda")
    message = refuse(program.build(tmp_path / "p.so"), *flags)
    assert "all_reduce at made.mlir:1:1: NCCL cannot reduce i16" in message

    program = Program(1, "cuda")
    program.add_step("gemm", GEMM | {"result_type": "f16"}, ["0"] * 4)
    message = refuse(program.build(tmp_path / "p.so"), *flags)
    assert "gemm at made.mlir:1:1: cuBLASLt cannot multiply 3x2 by 2x2 from f32 to f16" in message


def test_kernels_for_another_chip(tmp_path):
    program = all_reduce_program(device="cuda")
    path = program.build(tmp_path / "p.so", program.manifest() | {"ptx_arch": "sm_100a"})
    assert "are for sm_100a alone, and Simulated GPU is sm_90" in refuse(path, "--device", "sim")


def test_a_reference_must_fit(program, tmp_path):
    for other, message in [
        (all_reduce_program(count=5), "another signature"),
        (all_reduce_program(device="cuda"), "must be compiled for cpu"),
    ]:
        assert message in refuse(program, "--check", "--reference", other.build(tmp_path / "r.so"))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "but OMPI_COMM_WORLD_RANK is not set"),
        ({"PMI_SIZE": "2", "PMI_RANK": "2"}, "PMI_RANK is '2', which is no number below 2"),
        ({"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2x"}, "WORLD_SIZE is '2x'"),
    ],
)
def test_the_variables_of_a_launcher_must_fit(program, variables, message):
    assert message in refuse(program, env=os.environ | variables)


def test_no_gpu(tmp_path):
    program = all_reduce_program(device="cuda").build(tmp_path / "p.so")
    message = refuse(program, "--device", "cuda", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert re.search("cannot find a GPU|cannot load the NVIDIA GPU driver", message)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    program = Program(1)
    program.result("f32", 1 << 20)
    program.build(tmp_path / "p.so")
    (tmp_path / "out.st").write_text("old")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    message = refuse("p.so", "--outputs", "out.st", cwd=tmp_path, preexec_fn=limit_files)
    assert "cannot write out.st: File too large" in message
    assert (tmp_path / "out.st").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["out.st", "p.so"]
