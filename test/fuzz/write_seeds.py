"""Writes valid inputs for each fuzzer into a directory of its name, in the current one."""

import re
from pathlib import Path

import numpy as np
from e2e_support import DTYPES, EXAMPLES, GPU_TARGETS, ROOT, output_of
from e2e_tables import Counted, Fixed, exchanges
from plan_support import KINDS, nccl_log
from safetensors.numpy import save

PROGRAMS = [
    (EXAMPLES / "any_batch.mlir").read_text(),
    (EXAMPLES / "decode.mlir").read_text(),
    (EXAMPLES / "reshard.mlir").read_text(),
    (ROOT / "test/sim/every_kernel.mlir").read_text(),
    exchanges([Counted("f32", 6, (8,), 12, (2,)), Fixed("i8", (4,))], [[0, 1]]),
]


def emit(kind):
    for text in PROGRAMS:
        for target in GPU_TARGETS:
            options = ["--device", "cuda", "--target", target, "--fuse", "always", "--emit", kind]
            yield output_of("commfuse-compile", "-", *options, "-o", "-", input=text)


def ptx():
    """A small kernel for each opcode, as most of a real one repeats the same few."""
    for text in emit("ptx"):
        for kernel in text.split(".entry")[1:]:
            start, body = text.split(".visible")[0] + ".entry", kernel.split("\n}")[0]
            head, _, rest = body.partition("\n\n")
            for line in re.findall(r"^\s*(?:@\S+ +)?[a-z][^;:]*(?:::[^;:]*)*;", rest, re.M):
                yield line.split()[0], f"{start}{head}\n{line}\n}}\n"


def program():
    yield from enumerate(re.sub(r"\s", "", text) for text in emit("manifest"))
    output_of("commfuse-compile", EXAMPLES / "reshard.mlir", "-o", "program.so")
    yield "elf", Path("program.so").read_bytes()


def safetensors():
    for name, dtype in DTYPES.items():
        tensors = {"arg0": np.ones((2, 3), dtype), "call0.arg1.1": np.ones((0,), dtype)}
        yield name, save(tensors, {"format": "pt"})


def measurements():
    for kind in KINDS:
        for version in (2019, 2023, 2025):
            lines = nccl_log(kind, 2, version=version).splitlines()
            yield f"{kind}-{version}", "\n".join(lines[:-12] + lines[-4:])
    table = 'gpu,collective,ranks,nodes,bytes,impl,time_us\nH100,"all_reduce",8,1,64,one_shot,4.5\n'
    yield "collectives", table
    yield "utf-16", table.encode("utf-16")
    yield "gemms", "op;ranks;m;n;k;dtype;gemm_only_us;unfused_us\nag_gemm;8;64;64;64;bf16;1;2\n"


for seeds in (ptx, program, safetensors, measurements):
    directory = Path(seeds.__name__)
    directory.mkdir(exist_ok=True)
    for name, data in seeds():
        (directory / f"seed-{name}").write_bytes(data.encode() if isinstance(data, str) else data)
