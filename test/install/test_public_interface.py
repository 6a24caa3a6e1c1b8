"""docs/public-interface.md against the product. A name that is added or removed must be meant."""

import inspect
import json
import pkgutil
import re
import subprocess

import pytest
from runtime_support import ROOT, needs_compiler

pytestmark = needs_compiler

PAGE = (ROOT / "docs" / "public-interface.md").read_text()
LISTS, FORMATS = PAGE.split("## Formats")
ROWS = {
    title.strip("`"): cells
    for title, cells in re.findall(r"^\| (.*?) \|(.*)\|$", LISTS, re.M)
    if title != "Of"
}
SUM = ROOT / "examples" / "embedding" / "c-runtime" / "sum.mlir"
# What each row is compared with, as a function of the installed tree and the row's title.
FINDERS = {}


def listed(title):
    names = set(re.findall(r"`(.*?)`", ROWS[title]))
    return names | listed("choices") if "the choices" in ROWS[title] else names


def finds(*titles):
    return lambda finder: FINDERS.update(dict.fromkeys(titles, finder)) or finder


def call(prefix, tool, *arguments):
    return subprocess.check_output([prefix / "bin" / tool, *arguments], text=True, timeout=60)


def search_sources(pattern, *directories):
    suffixes = (".cpp", ".h", ".py")
    files = [f for name in directories for f in (ROOT / name).rglob("*") if f.suffix in suffixes]
    return {name for file in files for name in re.findall(pattern, file.read_text())}


@finds(*(title for title in ROWS if title.startswith("commfuse-")))
def find_options(prefix, title):
    options = re.findall(r"^ {2,10}(--?[a-z-]+)", call(prefix, *title.split(), "--help"), re.M)
    return set(options) - {"-h", "--help", "--help-list", "--version", "--color"}


@finds("choices")
def find_choices(prefix, _):
    usage = call(prefix, "commfuse-opt", "--help").split("  --commfuse-optimize")[1]
    return set(re.findall(r"^ {8}(--[a-z-]+)", re.split(r"\n {,6}--", usage)[0], re.M))


@finds("built-in targets")
def find_targets(*_):
    return {path.stem for path in (ROOT / "targets").glob("*.json")}


@finds("environment variables")
def find_variables(*_):
    return search_sources(r'"(COMMFUSE_\w+)"', "lib", "python", "runtime", "tools")


@finds("ops")
def find_ops(prefix, _):
    classes = (prefix / "include/commfuse/Dialect/CommFuse/CommFuseOps.h.inc").read_text()
    return set(re.findall(r'StringLiteral\("commfuse\.(\w+)"\)', classes))


@finds("attributes")
def find_attributes(prefix, _):
    pattern = r'"(commfuse\.\w+)"'
    dialect = (prefix / "include/commfuse/Dialect/CommFuse/CommFuseDialect.h.inc").read_text()
    return set(re.findall(pattern, dialect)) | search_sources(pattern, "include", "lib")


@finds("passes", "pipelines")
def find_passes(prefix, title):
    passes, pipelines = call(prefix, "commfuse-opt", "--help").split("Pass Pipelines:")
    return set(
        re.findall(
            r"^ {6}--(\S*commfuse\S*|convert-(?:sched|tile)\S*)",
            passes if title == "passes" else pipelines,
            re.M,
        )
    )


@finds("libcommfuse_runtime.so", "libcommfuse_compiler.so")
def find_symbols(prefix, title):
    command = ["nm", "--dynamic", "--defined-only", "--format=posix", prefix / "lib" / title]
    symbols = re.findall(r"^([^@ ]+)\S* (\w)", subprocess.check_output(command, text=True), re.M)
    return {name for name, kind in symbols if kind not in "AVWu" or "commfuse" in name}


@finds("CommfuseRankOptions")
def find_members(prefix, title):
    header = (prefix / "include" / "commfuse-rt" / "Runtime.h").read_text()
    body = header.split(f"struct {title} {{")[1].split(f"}} {title};")[0]
    return set(re.findall(r"^  \w.*?(\w+)(?:\)\(.*\))?;$", body, re.M))


@finds("headers")
def find_headers(prefix, _):
    return {str(path.relative_to(prefix / "include")) for path in prefix.rglob("*.h")}


@finds("mlir::commfuse")
def find_declarations(prefix, title):
    code = " ".join(path.read_text() for path in (prefix / "include" / "commfuse").rglob("*.h*"))
    declared = r"(?:class|struct) {0} [:{{]|^\S+ {0}\("
    return {name for name in listed(title) if re.search(declared.format(name), code, re.M)}


@finds("CMake targets")
def find_cmake_targets(prefix, _):
    code = " ".join(path.read_text() for path in prefix.rglob("*.cmake"))
    return set(re.findall(r"add_library\((\S+)", code))


@finds("programs and libraries")
def find_binaries(prefix, _):
    return {path.name for path in prefix.glob("*/*") if path.is_file()}


@finds(*(title for title in ROWS if re.fullmatch(r"commfuse(\.\w+)*", title)))
def find_python_names(_, title):
    owner = pkgutil.resolve_name(title)
    if inspect.ismodule(owner):
        names = [*owner.__all__, *(module.name for module in pkgutil.iter_modules(owner.__path__))]
    else:
        assigned = re.findall(r"\bself\.(\w+) = ", inspect.getsource(owner))
        names = [*vars(owner), *inspect.get_annotations(owner), *assigned]
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize("title", ROWS)
def test_the_row_is_complete_and_true(title, prefix):
    assert FINDERS[title](prefix, title) == listed(title)


def test_every_tool_gives_the_package_version(prefix):
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    for tool in (prefix / "bin").iterdir():
        assert call(prefix, tool, "--version").startswith(f"commfuse {version}")


def test_formats_state_their_versions(prefix, tmp_path):
    def read(tool, *arguments):
        return json.loads(call(prefix, f"commfuse-{tool}", *arguments))

    table, profile, trace = (tmp_path / name for name in ("t.csv", "p.json", "trace.json"))
    table.write_text("collective,ranks,bytes,time_us\nall_reduce,8,1048576,40\n")
    source = call(prefix, "commfuse-opt", SUM, "--commfuse-check-program")
    written = {
        "a program's source": {
            "commfuse": {"version": int(re.search(r"version = (\d+)", source)[1])}
        },
        "a compiled program": read("compile", SUM, "--emit", "manifest", "-o", "-"),
        "a plan as JSON": read("plan", SUM, "--json"),
        "thresholds as JSON": read("plan", "--thresholds", "--ranks", "8", "--json"),
        "a calibration's errors as JSON": read(
            "calibrate", table, "--target", "h100-sxm", "-o", profile, "--json"
        ),
        "a target profile": json.loads(profile.read_text()),
        "a run's summary as JSON": read("run", SUM, "--json", "--trace", trace),
        "a trace": json.loads(trace.read_text()),
    }
    for title, version, keys in re.findall(r"^\| (.*?) \| (\d+) \| `(.*?)`", FORMATS, re.M):
        value = written.pop(title)
        for key in keys.split("."):
            value = value[key]
        assert value == int(version), title
    assert not written
