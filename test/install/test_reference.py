"""The generated pages in docs/reference."""

import re
import subprocess

import pytest
from runtime_support import BUILD, ROOT, needs_compiler

pytestmark = needs_compiler

REFERENCE = ROOT / "docs" / "reference"
OP_EXAMPLES = {
    name: example
    for name, text in re.findall(
        r"^### `commfuse\.(\w+)`(.*?)(?=^###? )",
        (REFERENCE / "dialect.md").read_text(),
        re.S | re.M,
    )
    for example in re.findall(r"```mlir\n(.*?)```", text, re.S)
}


def test_the_pages_are_current(tmp_path):
    subprocess.run([ROOT / "scripts" / "generate-reference", tmp_path], check=True, timeout=120)
    written = {page.name: page.read_text() for page in tmp_path.iterdir()}
    kept = {page.name: page.read_text() for page in REFERENCE.iterdir()}
    assert kept == written, "run scripts/generate-reference"


@pytest.mark.parametrize("op", OP_EXAMPLES)
def test_the_example_verifies(op):
    """Values that it does not define become arguments, whose types the parser's errors give."""
    example = OP_EXAMPLES[op]
    defined = re.findall(r"%\w+", " ".join(re.findall(r"^ *(%[%\w:, ]+) =", example, re.M)))
    types = {name: "none" for name in re.findall(r"%\w+", example) if name not in defined}
    for _ in range(len(types) + 1):
        arguments = ", ".join(f"{name}: {kind}" for name, kind in types.items())
        text = (
            f"func.func @f({arguments}) attributes {{commfuse.max_batch = 8}} {{{example}return}}"
        )
        done = subprocess.run(
            [BUILD / "bin" / "commfuse-opt"], input=text, capture_output=True, text=True, timeout=60
        )
        wanted = re.findall(r"value '(%\w+)' expects different type .*?: '(.*?)' vs", done.stderr)
        if not wanted:
            break
        types.update(wanted)
    assert done.returncode == 0, done.stderr
    assert f"commfuse.{op}" in done.stdout
