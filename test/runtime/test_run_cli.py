"""The options of commfuse-run."""

import json

import numpy as np
import pytest
from runtime_support import (
    DTYPES,
    Program,
    all_reduce_program,
    evaluate,
    load_tensors,
    refuse,
    succeed,
)
from safetensors.numpy import save_file


@pytest.fixture
def program(tmp_path):
    return all_reduce_program(count=1).build(tmp_path / "sum.so")


def test_the_most_specific_key_supplies_an_argument(program):
    values = {"arg0": 1, "arg0.1": 10, "call1.arg0": 100, "call2.arg0": 1000, "call2.arg0.0": 5}
    inputs = {key: np.float32([value]) for key, value in values.items()}
    outputs = evaluate(program, inputs, "--calls", 3)
    assert {key: value[0] for key, value in outputs.items()} == {
        f"call{call}.out0.{rank}": total
        for call, total in enumerate([11, 200, 1005])
        for rank in range(2)
    }


def test_keys_name_no_call_by_default(program):
    assert evaluate(program, {"arg0": np.float32([2])}) == {"out0.0": 4, "out0.1": 4}


def test_outputs_are_compared_with_stored_ones(program):
    stored = program.with_name("expected.st")
    save_file({"out0.0": np.float32([4]), "out0.1": np.float32([4])}, stored)
    evaluate(program, {"arg0": np.float32([2])}, "--expect", stored)
    inputs = ["--inputs", program.with_name("in.st"), "--expect", stored]
    save_file({"out0.0": np.float32([4]), "out0.1": np.float32([5])}, stored)
    assert "out0.1[0] is 4, but the reference has 5" in refuse(program, *inputs)
    save_file({"out0.0": np.float32([4]), "out0.1": np.float32([4, 4])}, stored)
    assert "the reference has no out0.1 of type 1xf32" in refuse(program, *inputs)


def test_scalars_and_empty_tensors(tmp_path):
    program = Program(1, prologue="*(int64_t *)buffers[3] = *(int64_t *)buffers[1] + 1;")
    for add in (program.argument, program.result):
        add("f32", 0, 3)
        add("i64")
    inputs = {"arg0": np.zeros((0, 3), np.float32), "arg1": np.array(2**60)}
    outputs = evaluate(program.build(tmp_path / "p.so"), inputs)
    assert outputs["out0.0"].shape == (0, 3)
    assert outputs["out1.0"] == 2**60 + 1


def test_random_data_follows_the_seed_and_differs_by_call_and_rank(tmp_path):
    program = Program(2)
    operands = [program.argument("f32", 64), program.result("f32", 2, 64)]
    program.add("all_gather", operands, groups=[[0, 1]], type="f32", chunk_elements=64)
    program.build(tmp_path / "p.so")

    def draw(seed):
        succeed("p.so", "--calls", 2, "--seed", seed, "--outputs", "out.st", cwd=tmp_path)
        outputs = load_tensors(tmp_path / "out.st")
        return np.concatenate([outputs["call0.out0.0"], outputs["call1.out0.0"]])

    rows = np.concatenate([draw(1), draw(2**32 + 1)])
    assert len(np.unique(rows, axis=0)) == 8
    assert -1 <= rows.min() < -0.9 and 0.9 < rows.max() < 1
    np.testing.assert_array_equal(draw(1), rows[:4])


@pytest.mark.parametrize(
    ("flags", "lengths"), [([], [12, 12, 12]), (["--batch", "1,3"], [3, 9, 3])]
)
def test_batch_sizes_the_random_data(tmp_path, flags, lengths):
    program = all_reduce_program(count=12, max_batch=4).build(tmp_path / "p.so")
    succeed(program, "--calls", 3, "--outputs", tmp_path / "out.st", *flags)
    outputs = load_tensors(tmp_path / "out.st")
    assert [len(outputs[f"call{call}.out0.1"]) for call in range(3)] == lengths


def test_entry_chooses_among_functions(tmp_path):
    program = all_reduce_program()
    manifest = program.manifest()
    manifest["functions"].append(manifest["functions"][0] | {"name": "other"})
    path = program.build(tmp_path / "p.so", manifest)
    assert "choose one with --entry: main, other" in refuse(path)
    assert "no function 'third'" in refuse(path, "--entry", "third")
    assert json.loads(succeed(path, "--entry", "other", "--json").stdout)["function"] == "other"


def test_bench_says_what_its_figure_is(program, tmp_path):
    summary = json.loads(succeed(program, "--bench", "--json", "--threads", 2).stdout)
    assert (summary["basis"], summary["threads"], summary["ranks"]) == ("measured on cpu", 2, 2)
    assert summary["median_us"] > 0

    for_gpu = all_reduce_program(device="cuda").build(tmp_path / "gpu.so")
    flags = ["--device", "sim", "--sim-collectives", "nccl", "--bench"]
    assert json.loads(succeed(for_gpu, *flags, "--json").stdout)["basis"] == "simulated"
    assert "no GPU time" in succeed(for_gpu, *flags).stdout


def check_against(directory, dtype, actual, expected, source=None):
    """The arguments of a run whose program gives `actual`, and its reference `expected`."""
    size = np.dtype(DTYPES[dtype]).itemsize * len(actual)
    for index, name in enumerate(["actual.so", "expected.so"]):
        copy = f"__builtin_memcpy((void *)buffers[2], (void *)buffers[{index}], {size});"
        program = Program(1, source=source or f"tensor<2x{dtype}>", prologue=copy)
        for add in (program.argument, program.argument, program.result):
            add(dtype, len(actual))
        program.build(directory / name)
    inputs = {"arg0": np.array(actual, DTYPES[dtype]), "arg1": np.array(expected, DTYPES[dtype])}
    save_file(inputs, directory / "in.st")
    files = ["--inputs", directory / "in.st", "--outputs", directory / "out.st"]
    return [directory / "actual.so", "--check", "--reference", directory / "expected.so", *files]


@pytest.mark.parametrize(
    ("dtype", "actual", "expected", "source"),
    [
        ("f32", [1.00001, np.nan, np.inf, 1e-6], [1, np.nan, np.inf, 0], None),
        ("bf16", [1.0078125, 1], [1, 1], None),
        ("i64", [2**60 + 1], [2**60 + 1], None),
    ],
)
def test_check_passes(tmp_path, dtype, actual, expected, source):
    done = succeed(*check_against(tmp_path, dtype, actual, expected, source))
    assert "check passed" in done.stdout


@pytest.mark.parametrize(
    ("dtype", "actual", "expected", "source"),
    [
        ("f32", [1, 1.001], [1, 1], None),
        ("f32", [1, 1.01], [1, 1], "// bf16\nfunc.func @not_bf16(%f16: f32)"),
        ("f32", [1, 1.01], [1, 1], "tensor<4xbf16> to tensor<4xf32>"),
        ("f16", [1, 1.02], [1, 1], None),
        ("bf16", [1, 1.125], [1, 1], None),
        ("f32", [1, np.nan], [1, 1], None),
        ("f32", [1, 1], [1, np.nan], None),
        ("f32", [np.inf, 1], [np.inf, 2], None),
        ("f32", [1, -np.inf], [1, np.inf], None),
        ("f32", [0, 1e-20], [0, 0], None),
        ("i64", [0, 2**60 + 1], [0, 2**60], None),
    ],
)
def test_check_fails_and_writes_nothing(tmp_path, dtype, actual, expected, source):
    message = refuse(*check_against(tmp_path, dtype, actual, expected, source))
    assert "check failed: out0.0[1] is" in message
    assert not (tmp_path / "out.st").exists()


def test_check_covers_the_last_call_on_the_last_rank(tmp_path):
    wrong = all_reduce_program(
        prologue="static int calls; if (++calls == 3 && rank == 1) *(float *)buffers[0] += 1;"
    ).build(tmp_path / "wrong.so")
    flags = ["--check", "--reference", all_reduce_program().build(tmp_path / "right.so")]
    succeed(wrong, *flags, "--calls", 2)
    assert "check failed: call2.out0.0[0]" in refuse(wrong, *flags, "--calls", 3)


def test_help_lists_the_options():
    assert "--sim-collectives" in succeed("--help").stdout
