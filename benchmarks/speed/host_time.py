"""Time the host's part of a GPU's step, with no GPU.

It leaves out the driver's own time: for three launches, and for one small upload when `lr` has changed.
"""

import argparse
import timeit
import warnings
from pathlib import Path

import torch

from . import stand_in
from .contenders import contenders
from .record import RESULTS, save

TENSORS = (1, 150, 1000)
CALLS, TURNS = 20, 200


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.host_time", description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    folder = parser.parse_args().out
    stand_in.pretend("sm_90", lambda *_: None)
    warnings.simplefilter("ignore")  # no kernel runs, so nothing trains
    steps = {}
    for count in TENSORS:
        params = [torch.nn.Parameter(torch.randn(8, 8)) for _ in range(count)]
        for parameter in params:
            parameter.grad = torch.randn(8, 8)
        for name in ("SPS", "SPSAdam", "SPSAdam, 8-bit state"):
            steps[count, name] = contenders(torch.float32)[name].start(params)[0]
    # The best of many short turns, since a CPU may be shared.
    turns = [[timeit.timeit(step, number=CALLS) for step in steps.values()] for _ in range(TURNS)]
    rows = [
        {"tensors": count, "optimizer": name, "host_ms": 1e3 * min(seconds) / CALLS}
        for (count, name), seconds in zip(steps, zip(*turns, strict=True), strict=True)
    ]
    for row in rows:
        print("{tensors:5} tensors, {optimizer:21}{host_ms:7.3f} ms".format(**row))
    print(f"Wrote {save(folder, 'host-time', torch.device('cpu'), rows)}")


if __name__ == "__main__":
    main()
