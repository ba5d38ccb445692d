"""A lower bound on the default run: importing Lightning, and the matrix products. Usage: RUNS"""

import gc
import multiprocessing
import sys
from collections.abc import Callable

import lightning  # noqa: F401
import psutil
import torch


def build_matmul_workload(steps: int, scored_batches: int) -> Callable[[], None]:
    """Return a function with the matrix products of `steps` steps and `scored_batches` passes."""
    x, h, o = torch.randn(256, 784), torch.randn(256, 256), torch.randn(256, 10)
    w1, w2, w3 = torch.randn(256, 784), torch.randn(256, 256), torch.randn(10, 256)
    forward = [(x, w1.T), (h, w2.T), (h, w3.T)]
    backward = [(o, w3), (o.T, h), (h, w2), (h.T, h), (h.T, x)]

    def multiply() -> None:
        for left, right in (forward + backward) * steps + forward * scored_batches:
            torch.mm(left, right)

    return multiply


def simulate_run(threads: int) -> None:
    torch.set_num_threads(threads)
    # Ten epochs, each with its validation, and then the training and test sets are scored.
    build_matmul_workload(10 * 55_000 // 256, (10 * 5_000 + 55_000 + 10_000) // 256)()


if __name__ == "__main__":
    gc.freeze()  # otherwise the garbage collection at exit takes a second
    run_count, core_count = int(sys.argv[1]), psutil.cpu_count(logical=False)
    worker_count = min(run_count, core_count)
    with multiprocessing.get_context("fork").Pool(worker_count) as pool:
        pool.map(simulate_run, [core_count // worker_count] * run_count, chunksize=1)
