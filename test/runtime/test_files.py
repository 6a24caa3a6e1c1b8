"""No output replaces another file of the run, and comparisons are not fooled."""

import shutil

import pytest
from e2e_support import EXAMPLES, ROOT, tool

CLASHES = [
    "run p.mlir --outputs p.mlir",
    "run p.mlir --outputs link.mlir",
    "run p.mlir --trace ./p.mlir",
    "run p.mlir --outputs both --trace both",
    "run p.mlir --inputs data --outputs data",
    "run p.mlir --expect data --trace data",
    "run p.mlir --device sim --target mine.json --sim-counters mine.json",
    "plan p.mlir --target mine.json --html mine.json",
    "plan p.mlir --html link.mlir",
    "compile p.mlir --device cuda --target mine.json -o mine.json",
    "opt p.mlir -o link.mlir",
]


@pytest.mark.parametrize("command", CLASHES)
def test_an_output_never_replaces_a_file_of_the_run(tmp_path, command):
    shutil.copy(EXAMPLES / "reshard.mlir", tmp_path / "p.mlir")
    shutil.copy(ROOT / "targets/h100-sxm.json", tmp_path / "mine.json")
    (tmp_path / "link.mlir").symlink_to("p.mlir")
    (tmp_path / "data").write_text("tensors")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    name, *arguments = command.split()
    done = tool(f"commfuse-{name}", *arguments, cwd=tmp_path)
    assert done.returncode == 1 and "would overwrite" in done.stderr, done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def masked(factor, mask):
    return f"""!t = tensor<4xf32>
    func.func @f(%x: !t) -> !t {{
      %factor = arith.constant dense<{factor}> : !t
      %mask = arith.constant dense<[0.0, 0.0, 0.0, {mask}]> : !t
      %sum = commfuse.all_reduce sum %x over [[0, 1]] : !t
      %scaled = arith.mulf %sum, %factor : !t
      %y = arith.addf %scaled, %mask : !t
      return %y : !t
    }}
    func.func private @unused(%x: tensor<1xbf16>) {{ return }}"""


@pytest.mark.parametrize(
    "factor, mask, options, status",
    [
        ("1.0", "-1.0e9", [], 0),
        ("-100.0", "-1.0e9", [], 1),
        ("1.04", "0.0", [], 1),
        ("1.04", "0.0", ["--tolerance", "0.05"], 0),
    ],
)
def test_neither_a_mask_nor_another_type_hides_an_error(tmp_path, factor, mask, options, status):
    program, expected = tmp_path / "p.mlir", tmp_path / "expected"
    program.write_text(masked("1.0", mask))
    assert tool("commfuse-run", program, "--outputs", expected).returncode == 0
    program.write_text(masked(factor, mask))
    assert tool("commfuse-run", program, "--expect", expected, *options).returncode == status


@pytest.mark.parametrize("fuse, is_same", [("never", True), ("always", False)])
def test_a_check_says_when_its_reference_is_the_program(fuse, is_same):
    flags = ["--fuse", fuse, "--overlap", "never", "--check", "--json"]
    done = tool("commfuse-run", EXAMPLES / "sp_mlp.mlir", *flags)
    assert done.returncode == 0, done.stderr
    assert ('"reference_is_the_program":true' in done.stdout.replace(" ", "")) == is_same
