"""What cmake --install and pip leave."""

import re
import subprocess
import sysconfig
from pathlib import Path

from runtime_support import BUILD, ROOT


def test_nothing_leads_back_to_the_build(prefix):
    for file in (prefix / "lib" / "cmake").rglob("*.cmake"):
        assert str(ROOT) not in file.read_text()
    for binary in [*prefix.glob("bin/*"), *prefix.glob("lib/*.so")]:
        header = subprocess.check_output(["readelf", "--dynamic", binary], text=True)
        (paths,) = re.findall(r"runpath: \[(.*)\]", header)
        first, *others = paths.split(":")
        assert first == "$ORIGIN/../lib"
        # An empty entry would mean the working directory.
        assert all(path.startswith("/") and not path.startswith(str(BUILD)) for path in others)


def test_a_missing_component_is_named(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(Mine NONE)\n"
        "find_package(CommFuse REQUIRED COMPONENTS Runtime Python)\n"
    )
    command = ["cmake", ".", f"-DCMAKE_PREFIX_PATH={prefix}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert "it has no component Python, only: Runtime" in done.stderr


def test_pip_gives_every_tool_a_script(prefix):
    for tool in (prefix / "bin").iterdir():
        script = Path(sysconfig.get_path("scripts")) / tool.name
        texts = [subprocess.check_output([path, "--help"], timeout=60) for path in (script, tool)]
        # CLI11 and LLVM both start with what the tool does.
        assert texts[0].splitlines()[0] == texts[1].splitlines()[0]
