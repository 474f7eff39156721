"""Time each optimizer's step, on the GPU if there is one, and store the figures as JSON."""

import argparse
import gc
import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import torch

from . import steps
from .contenders import contenders, peers
from .record import RESULTS, hardware, save
from .timing import copy_bandwidth
from .workloads import REPORTED, WORKLOADS

DTYPES = ["float32", "bfloat16", "float16"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="by default those of the manual")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES)
    parser.add_argument("--peers", action="store_true", help="time other packages' optimizers, in fp32")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    options = parser.parse_args(argv)
    device, kind = options.device, "peers" if options.peers else "steps"
    workloads = options.workloads or (["gpt2"] if options.peers else REPORTED[device.type])
    dtypes = options.dtypes or DTYPES[: 1 if options.peers else 2 if device.type == "cuda" else 3]

    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_memory // 2
    copy = copy_bandwidth(device)
    print(f"{hardware(device)}: a copy moves {copy:.0f} GB/s. Speed-ups are over fused AdamW with clipping.")
    gc.freeze()  # the collection between turns need not walk the libraries' objects
    rows = []
    for workload, name in product(workloads, dtypes):
        dtype = getattr(torch, name)
        field = peers() if options.peers else contenders(dtype)
        for row in steps.measure(field, workload, dtype, device, copy, memory):
            rows.append(row)
            share = f"{row['share_of_copy']:5.0%} of a copy" if "share_of_copy" in row else ""
            label = f"{workload:11}{name:9}{row['optimizer']:21}"
            print(f"{label}{row['ms']:9.3f} ms{row['speedup']:6.2f}x {share}", flush=True)
            save(options.out, kind, device, rows, copy_gb_per_s=round(copy, 1))
    print(f"Wrote {kind}-*.json in {options.out}")


if __name__ == "__main__":
    main()
