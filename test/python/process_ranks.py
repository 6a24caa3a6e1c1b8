"""Two ranks as a process and its child. Rank 0 prints how its second call ends."""

import multiprocessing
import os
import signal
import sys
import threading

import commfuse
import numpy as np

SUM = """func.func @sum(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = commfuse.all_reduce sum %x over [[0, 1]] : tensor<8xf32>
  return %y : tensor<8xf32>
}"""


def main(case):
    program, pipes = commfuse.compile(SUM), multiprocessing.Pipe()
    x, y = np.ones((2, 8), np.float32)
    child = os.fork()
    me = int(child == 0)

    def all_gather(own):
        pipes[me].send(own)
        return [own, pipes[me].recv()][:: 1 - 2 * me]

    # Longer than the test waits.
    rank = program.join(me, all_gather, timeout_s=300)
    rank.call("sum", [x], [y])
    if me == 1:
        if case == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if case == "forks":
            if (helper := os.fork()) == 0:
                sys.exit()
            os.waitpid(helper, 0)
            rank.call("sum", [3 * x], [y])
        pipes[me].recv()
        os._exit(0)

    if case == "stalls":
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        rank.call("sum", [x], [y])
        print(y[0], flush=True)
    except (commfuse.Error, KeyboardInterrupt) as error:
        print(repr(error), flush=True)
    os.kill(child, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
