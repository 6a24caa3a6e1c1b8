"""Finds the tools through COMMFUSE_BUILD_DIR, as the other tests do."""

import os
from pathlib import Path

import lit.formats

config = globals()["config"]
here = Path(__file__).resolve().parent
root = here.parents[1]
build = root / os.environ.get("COMMFUSE_BUILD_DIR", "build")

config.name = "commfuse"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = str(here)
config.test_exec_root = str(build / "test" / "lit")
config.environment["PATH"] = os.pathsep.join(
    [str(build / "bin"), "/usr/lib/llvm-22/bin", os.environ["PATH"]]
)
# Freed memory is overwritten, so a pass that uses an erased op crashes every time.
config.environment["GLIBC_TUNABLES"] = "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"
config.substitutions += [("%examples", str(root / "examples"))]
