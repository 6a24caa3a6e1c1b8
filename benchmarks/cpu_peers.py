#!/usr/bin/env python3
"""Times a program on two CPU ranks beside each peer, and compares it with the fastest.

`benchmarks/run mpi` and `benchmarks/run tables` call this, with the tests' Python. The peers that
Debian lacks are installed from PyPI into the build directory.
"""

import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / os.environ.get("COMMFUSE_BUILD_DIR", "build")
PEERS = BUILD / "peers"
DEEPSPEED = "deepspeed-0.20.4"


class Peer(NamedTuple):
    name: str
    flags: list[str]
    launcher: list[str]
    variables: dict[str, str]


def install(name: str, *packages: str) -> Path:
    prefix, uv = PEERS / name, Path(sys.executable).with_name("uv")
    if not (prefix / "include" / "mpi.h").exists():
        subprocess.run([uv, "venv", "--quiet", "--clear", prefix], check=True)
        subprocess.run([uv, "pip", "install", "--quiet", "--python", prefix, *packages], check=True)
    return prefix


def link_with(prefix: Path, library: str) -> list[str]:
    return [f"-isystem{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", library]


def list_mpis() -> list[Peer]:
    intel = install("impi", "impi-rt==2021.18.1", "impi-devel==2021.18.1")
    mpich = install("mpich", "mpich==5.0.2")
    open_mpi = subprocess.check_output(["mpicc", "--showme"], text=True).split()[1:]
    return [
        Peer(
            "Intel MPI",
            link_with(intel, "-lmpi"),
            [f"{intel}/bin/mpiexec.hydra", "-bootstrap", "fork", "-iface", "lo"],
            {"I_MPI_FABRICS": "shm", "I_MPI_ROOT": str(intel)},
        ),
        Peer(
            "MPICH",
            link_with(mpich, "-lmpi"),
            [f"{mpich}/bin/mpiexec", "-launcher", "fork", "-iface", "lo", "-bind-to", "core"],
            {},
        ),
        Peer("Open MPI", [*open_mpi, "-DOMPI_SKIP_MPICXX"], ["mpirun", "--allow-run-as-root"], {}),
    ]


def build_deepspeed(mpi: Peer) -> list[Peer]:
    """Its ranks meet through `mpi`. Empty on a CPU that its code does not run on."""
    if "avx512bw" not in Path("/proc/cpuinfo").read_text():
        print("DeepSpeed is left out: its all-reduce needs AVX-512")
        return []
    torch, shim = Path(sysconfig.get_path("purelib"), "torch"), PEERS / f"{DEEPSPEED}.o"
    flags = [*mpi.flags, *link_with(torch, "-ltorch_cpu"), "-lc10"]
    # Its headers bring in Python bindings that nothing calls.
    flags += ["-ffunction-sections", "-fdata-sections", "-fvisibility=hidden", "-Wl,--gc-sections"]
    if not shim.exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        subprocess.run([*download, "-d", PEERS, DEEPSPEED.replace("-", "==")], check=True)
        with tarfile.open(PEERS / f"{DEEPSPEED}.tar.gz") as archive:
            archive.extractall(PEERS, filter="data")
        folders = [
            PEERS / DEEPSPEED / "csrc/cpu/comm",
            torch / "include/torch/csrc/api/include",
            Path(sysconfig.get_path("include")),
        ]
        source = ROOT / "benchmarks" / "DeepSpeedShm.cpp.in"
        command = ["g++", "-O3", "-march=native", "-std=c++17", "-w", "-c", "-xc++", str(source)]
        includes = [f"-isystem{folder}" for folder in folders]
        subprocess.run([*command, *includes, *flags, "-o", shim], check=True)
    flags = [str(shim), "-DCOMMFUSE_DEEPSPEED_SHM", *flags]
    return [mpi._replace(name="DeepSpeed", flags=flags)]


def time_beside(peer: Peer, source: Path, program: str) -> list[dict[str, Any]]:
    includes = [
        f"-I{ROOT / folder}" for folder in ("runtime", "runtime/include", "tools/commfuse-run")
    ]
    with tempfile.TemporaryDirectory() as directory:
        tool = f"{directory}/benchmark"
        command = ["clang++-22", "-O2", "-std=c++20", *includes, str(source), "-o", tool]
        subprocess.run([*command, *peer.flags, *link_with(BUILD, "-lcommfuse_runtime")], check=True)
        # Intel's launcher finds its helpers on the path.
        path = f"{Path(peer.launcher[0]).parent}{os.pathsep}{os.environ['PATH']}"
        variables = os.environ | peer.variables | ({"PATH": path} if peer.variables else {})
        output = subprocess.check_output(
            [*peer.launcher, "-n", "2", tool, program], env=variables, text=True
        )
    # DeepSpeed leaves its shared memory behind.
    for file in Path("/dev/shm").glob("*commfuse-benchmark*"):
        file.unlink()
    return [json.loads(line) | {"peer": peer.name} for line in output.splitlines()]


def main() -> None:
    source, program = Path(sys.argv[1]), sys.argv[2]
    peers = list_mpis()
    if "COMMFUSE_DEEPSPEED_SHM" in source.read_text():
        peers += build_deepspeed(peers[-1])
    cases = defaultdict(list)
    for peer in peers:
        for row in time_beside(peer, source, program):
            cases[row["case"]].append(row)

    print("Measured on two cpu ranks. A speed is the median of the peer's time over commfuse's.\n")
    names = " | ".join(peer.name for peer in peers)
    print(f"| Case | Fastest peer, µs | commfuse, µs | Speed | {names} | Share of memcpy's rate |")
    print("|---|" + "--:|" * (len(peers) + 4))
    speeds = []
    for case, rows in cases.items():
        best = min(rows, key=lambda row: row["speed"])
        speeds.append(best["speed"])
        figures = [best["peer_us"], best["us"], best["speed"], *(row["speed"] for row in rows)]
        cells = " | ".join(f"{figure:,.{2 if figure < 100 else 0}f}" for figure in figures)
        print(f"| {case} | {cells} | {best['memcpy_share']:.0%} |")
    mean = statistics.geometric_mean(speeds)
    print(f"\nAgainst the fastest: geometric mean {mean:.2f}, least {min(speeds):.2f}")


if __name__ == "__main__":
    main()
