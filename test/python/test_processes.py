"""What a rank sees when the other stalls, forks, dies or comes late."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import commfuse
import numpy as np
import pytest
from commfuse._rank import export
from commfuse._threads import run_ranks


@pytest.mark.parametrize(
    "case, outcome",
    [("stalls", "KeyboardInterrupt"), ("forks", "4.0"), ("killed", "rank 1, which has ended")],
)
def test_the_other_process(case, outcome):
    script = Path(__file__).with_name("process_ranks.py")
    done = subprocess.run(
        [sys.executable, script, case], capture_output=True, text=True, timeout=90
    )
    assert outcome in done.stdout, done.stderr


UPDATE = """!table = tensor<1x256xf32>
!ids = tensor<2xi32>
func.func @f(%table: !table) -> !table {
  %ids = arith.constant dense<[0, 1]> : !ids
  %lengths = arith.constant dense<1> : !ids
  %slope = arith.constant dense<1.0> : tensor<2x256xf32>
  %rate = arith.constant dense<0.25> : tensor<f32>
  %new = commfuse.embedding_update [(%table, %ids, %lengths, %slope) <sum row_wise "user" 2>]
      rate %rate over [[0, 1]] : (!table, !ids, !ids, tensor<2x256xf32>, tensor<f32>) -> !table
  return %new : !table
}"""


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_rank_that_comes_after_the_time_out_leaves_its_shard_alone(device):
    program, has_failed = commfuse.compile(UPDATE, device), threading.Event()

    def work(index, all_gather):
        joined = program.join(index, all_gather, timeout_s=2, earlier_updates=10)
        rank = joined._native
        rows = np.ones((1, 256), np.float32)
        table = rank.upload(export(rows))

        def step():
            if device == "cpu":
                return joined.call("f", [rows], [rows])
            rank.call("f", [table], [table])
            rank.wait()

        step()
        if index == 1:
            has_failed.wait(60)
        with pytest.raises(commfuse.Error):
            step()
        has_failed.set()
        (entry,) = json.loads(rank.report())["table_updates"]
        if device == "cpu":
            assert (rows == 0.75).all()
        return entry["table"], entry["updates"]

    assert run_ranks(2, work) == [("user", 11)] * 2
