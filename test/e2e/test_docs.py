import re

import pytest
from e2e_support import ROOT
from runtime_support import succeed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = [
    program
    for page in ["programs.md", "tables.md"]
    for program in re.findall(r"```mlir\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
]


@pytest.mark.parametrize("text", PROGRAMS, ids=range(len(PROGRAMS)))
def test_the_programs_run(tmp_path, text):
    (tmp_path / "program.mlir").write_text(text)
    assert "check passed" in succeed(tmp_path / "program.mlir", "--check").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
