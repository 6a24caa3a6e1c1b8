"""Runs scenarios under torchrun, which takes too long to start once for each test."""

import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEVICE = os.environ.get("COMMFUSE_TEST_DEVICE", "cpu")


def launch(script, *arguments, ranks=2):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def serve(scenarios):
    """Runs those that the command line names, or all, and says which have passed."""
    import commfuse.torch
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl", timeout=timedelta(minutes=3))
    for name in sys.argv[1:] or scenarios:
        torch.compiler.reset()
        commfuse.torch.clear_plan()
        try:
            scenarios[name]()
        except Exception:
            sys.exit(f"{name} failed:\n{traceback.format_exc()}\n{commfuse.torch.plan()}")
        dist.barrier()
        if dist.get_rank() == 0:
            print(name, "passed", flush=True)
    dist.destroy_process_group()
