"""Commands that start a program on several ranks, as if on several hosts."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--quiet"]
MPIRUN += ["--timeout", "100", "--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
# It would wait a second between the signals that end a job.
MPIRUN += ["--mca", "odls_base_sigkill_timeout", "0"]
LOOPBACK = ["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]


def as_hosts(hosts, variable):
    """`hosts` has a letter for each rank, and `variable` holds the rank."""
    script = f'hosts=$0; COMMFUSE_HOST_ID=${{hosts:${variable}:1}} exec "$@"'
    return ["bash", "-c", script, hosts]


def mpirun(hosts, *flags):
    ranks = ["-n", str(len(hosts))]
    return [*MPIRUN, *LOOPBACK, *flags, *ranks, *as_hosts(hosts, "OMPI_COMM_WORLD_RANK")]


def torchrun(hosts):
    command = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*command, f"--nproc-per-node={len(hosts)}", *as_hosts(hosts, "RANK")]


def in_two_hosts(directory):
    """Nothing in these namespaces can reach the real network, or outlive the command."""
    namespaces = ["--user", "--map-root-user", "--net", "--uts", "--pid", "--mount-proc"]
    return ["unshare", *namespaces, "--kill-child", HERE / "two-hosts", directory]


@functools.cache
def explain_no_namespaces(directory):
    if not shutil.which("ip") or not shutil.which("unshare"):
        return "ip or unshare is not installed"
    done = subprocess.run([*in_two_hosts(directory), "true"], capture_output=True, timeout=60)
    return done.stderr.decode().strip() if done.returncode else ""


def mpirun_on_two_hosts(directory, ranks_each):
    """Leaves the counters of the link between the hosts in `directory`/link."""
    if reason := explain_no_namespaces(directory):
        pytest.skip(f"network namespaces are not permitted here: {reason}")
    agent = ["--mca", "plm_rsh_agent", os.fspath(HERE / "two-hosts") + " --on-second"]
    hosts = [
        "--host",
        f"first:{ranks_each},second:{ranks_each}",
        "--mca",
        "if_base_do_not_resolve",
        "1",
    ]
    return [*in_two_hosts(directory), *MPIRUN, *agent, *hosts]
