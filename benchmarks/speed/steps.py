"""Times `optimizer.step()` on lists of tensors."""

import gc
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .contenders import BASELINE, contenders
from .timing import on_card, on_cpu, times
from .workloads import WORKLOADS

ROUNDS = 3
# The weights, the gradients, and Prodigy's four arrays of state with its temporaries.
BYTES_NEEDED = 32
# Tracing an unfused optimizer over more tensors than this takes minutes.
MOST_TRACED = 200


def measure(
    workload: str, dtype: torch.dtype, device: torch.device, copy_gbs: float, memory: int
) -> Iterator[dict[str, Any]]:
    """A row for each optimizer: medians over rounds, in each of which all take their turn."""
    shapes = WORKLOADS[workload]()
    weights = sum(map(math.prod, shapes))
    if weights * BYTES_NEEDED > memory:
        return
    params = [nn.Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    for parameter in params:
        parameter.grad = torch.randn_like(parameter).mul_(weights**-0.5)

    field = contenders(dtype)
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(ROUNDS):
        for name, contender in field.items():
            # Each is built for its turn, since the states of all would not fit together.
            step, state_bytes = contender.start(params)
            found = times(step, device)
            found["state_bytes_per_weight"] = state_bytes / weights
            if turn == 0 and (contender.traffic or len(shapes) <= MOST_TRACED):
                found |= on_card(step) if device.type == "cuda" else on_cpu(step)
            for key, value in found.items():
                figures[name][key].append(value)
            del step
            gc.collect()

    for name, contender in field.items():
        row = {key: statistics.median(values) for key, values in figures[name].items()}
        row["speedup"] = statistics.median(figures[BASELINE]["ms"]) / row["ms"]
        if moved := contender.bytes_moved(dtype):
            row["gb_per_s"] = moved * weights / row["ms"] / 1e6
            row["share_of_copy"] = row["gb_per_s"] / copy_gbs
        case = {"workload": workload, "tensors": len(shapes), "weights": weights}
        yield {**case, "dtype": str(dtype).removeprefix("torch."), "optimizer": name, **row}
