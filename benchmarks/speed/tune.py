"""Time both Triton passes in many shapes on the GPU, to choose those in `backends/triton_backend.py`."""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from sps_triton.backends import triton_backend
from sps_triton.backends.triton_backend import Tuning

from .contenders import contenders
from .record import RESULTS, save
from .workloads import WORKLOADS, Shapes

CASES = [
    (d, name) for d in (torch.float32, torch.bfloat16) for name in contenders(d) if name.startswith("SPS")
]
LAYOUTS = list(product((4, 8), (1, 2, 4)))
BLOCKS = (1, 2, 4, 8, 16, 32)
CALLS = 5


def sweep(case: tuple[torch.dtype, str], layout: tuple[int, int], shapes: Shapes) -> list[dict[str, Any]]:
    dtype, name = case
    params = [nn.Parameter(torch.randn(shape, dtype=dtype, device="cuda")) for shape in shapes]
    for parameter in params:
        parameter.grad = torch.randn_like(parameter) / 1e4
    rows = []
    for blocks in BLOCKS:
        tuning = Tuning(warps=layout[0], vectors=layout[1], blocks=blocks, programs=2**20)
        triton_backend.REDUCE = triton_backend.UPDATE = tuning
        step, _ = contenders(dtype)[name].start(params)
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for _ in range(CALLS):
                step()
            torch.cuda.synchronize()
        us = {
            e.key.replace("kernel", "us"): e.device_time for e in trace.key_averages() if "_kernel" in e.key
        }
        shape = {"warps": layout[0], "vectors": layout[1], "blocks": blocks}
        rows.append({"dtype": str(dtype).removeprefix("torch."), "optimizer": name, **shape, **us})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.tune", description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    folder = parser.parse_args().out
    cases, layouts = zip(*product(CASES, LAYOUTS), strict=True)
    # Compiling takes longer than timing, so other processes fill Triton's cache first.
    with ProcessPoolExecutor(12, get_context("spawn")) as pool:
        list(pool.map(sweep, cases, layouts, [[(8,)]] * len(cases)))
    shapes = WORKLOADS["gpt2"]()
    rows = [row for case, layout in zip(cases, layouts, strict=True) for row in sweep(case, layout, shapes)]
    weights = sum(map(math.prod, shapes))
    print(f"Wrote {save(folder, 'tuning', torch.device('cuda'), rows, workload='gpt2', weights=weights)}")


if __name__ == "__main__":
    main()
