"""Time both Triton passes in many shapes on the GPU, to choose those in `backends/triton_backend.py`."""

import argparse
import math
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import nn

import sps_triton
from sps_triton.backends import triton_backend
from sps_triton.backends.interface import Shards
from sps_triton.backends.plan import Plan
from sps_triton.backends.triton_backend import Tuning

from .record import RESULTS, save
from .workloads import WORKLOADS, Shapes

# The optimizer, and the types of its weights and of its state.
CASES = [
    *(("SPSAdam", "float32", state) for state in ("int8", "bfloat16", "float32")),
    *(("SPSAdam", "bfloat16", state) for state in ("int8", "bfloat16")),
    *((name, "bfloat16", "bfloat16") for name in ("SPS", "SPSIMA")),
]
LAYOUTS = list(product((1, 2, 4, 8), (1, 2, 4)))
BLOCKS = (1, 2, 4, 8, 16, 32)
CALLS = 5
# So that the host has queued all calls before the card starts on them.
DELAY_CYCLES = 3_000_000


def sweep(case: tuple[str, str, str], layouts: list[tuple[int, int]], shapes: Shapes) -> list[dict[str, Any]]:
    dtype, state_dtype = (getattr(torch, name) for name in case[1:])
    params = [nn.Parameter(torch.randn(shape, dtype=dtype, device="cuda")) for shape in shapes]
    gradients = [torch.randn_like(parameter) / 1e4 for parameter in params]
    optimizer, count = getattr(sps_triton, case[0])(params, state_dtype=state_dtype), len(params)
    shards = Shards(params, gradients, *optimizer.state_of(params), [0] * count, [1] * count, [0] * count)
    device = params[0].device
    settings = optimizer.stepper.settings.write(
        optimizer.param_groups, optimizer.defaults, {"grad_scale": 1}, device
    )
    optimizer.tracker.replace({"step": 10})
    tracker, rows = optimizer.tracker.on(device), []
    for (warps, vectors), blocks in product(layouts, BLOCKS):
        shape = {"warps": warps, "vectors": vectors, "blocks": blocks}
        triton_backend.REDUCE = triton_backend.UPDATE = Tuning(**shape, programs=2**20)
        plan, marks = Plan("triton", optimizer.DIRECTION), []
        for call in range(1 + CALLS):
            marks.append([torch.cuda.Event(enable_timing=True) for _ in range(3)])
            marks[-1][0].record()
            plan.reduce(shards, settings, tracker, exact=False)
            marks[-1][1].record()
            plan.update(shards, settings, tracker)
            marks[-1][2].record()
            if not call:
                torch.cuda._sleep(DELAY_CYCLES)
        torch.cuda.synchronize()
        us = {
            name: 1e3 * statistics.median(each[i].elapsed_time(each[i + 1]) for each in marks[1:])
            for i, name in enumerate(("reduce_us", "update_us"))
        }
        rows.append({**dict(zip(("optimizer", "dtype", "state"), case, strict=True)), **shape, **us})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.tune", description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    folder = parser.parse_args().out
    # Compiling takes longer than timing, so other processes fill Triton's cache first.
    with ProcessPoolExecutor(
        mp_context=get_context("fork"), max_workers=min(16, os.cpu_count() or 1)
    ) as pool:
        for case, layout in product(CASES, LAYOUTS):
            pool.submit(sweep, case, [layout], [(8,)])
    shapes, rows = WORKLOADS["gpt2"](), []
    for case in CASES:
        rows += sweep(case, LAYOUTS, shapes)
        path = save(
            folder, "tuning", torch.device("cuda"), rows, workload="gpt2", weights=sum(map(math.prod, shapes))
        )
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
