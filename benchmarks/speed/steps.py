"""Times `optimizer.step()` on lists of tensors."""

import gc
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .contenders import BASELINE, Contender
from .timing import on_card, on_cpu, times
from .workloads import MISALIGNED, WORKLOADS

# The unfused optimizers are slow, and far from any tie.
TURNS, UNFUSED_TURNS = 5, 3
# The weights, the gradients, the baseline's state, and Prodigy's four arrays of state with its temporaries.
BYTES_NEEDED = 40
# Tracing a step over more tensors than this takes longer than timing it.
MOST_TRACED = 200


def _parameters(workload: str, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    params = [nn.Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in WORKLOADS[workload]()]
    sizes = [parameter.numel() for parameter in params]
    if workload in MISALIGNED:
        gradients = params[0].new_empty(1 + sum(sizes))[1:].split(sizes)
    else:
        gradients = tuple(map(params[0].new_empty, sizes))
    for parameter, gradient in zip(params, gradients, strict=True):
        parameter.grad = gradient.normal_(std=sum(sizes) ** -0.5).view_as(parameter)
    return params


def measure(
    field: dict[str, Contender],
    workload: str,
    dtype: torch.dtype,
    device: torch.device,
    copy_gbs: float,
    memory: int,
) -> Iterator[dict[str, Any]]:
    """A row for each optimizer, which takes turns with the baseline: a shared machine's speed drifts."""
    weights = sum(map(math.prod, WORKLOADS[workload]()))
    if weights * BYTES_NEEDED > memory:
        return
    params = _parameters(workload, dtype, device)
    case = {"workload": workload, "tensors": len(params), "weights": weights}
    baseline = field[BASELINE].start(params)

    for name, contender in field.items():
        # One at a time, since the states of all would not fit together.
        try:
            step, state_bytes = baseline if name == BASELINE else contender.start(params)
        except Exception as error:
            if contender.traffic:
                raise
            print(f"{name} does not run here: {error!r:.300}", flush=True)
            continue
        turns = []
        for _ in range(TURNS if contender.traffic else UNFUSED_TURNS):
            found = times(step, device)
            beside = found if name == BASELINE else times(baseline[0], device)
            turns.append({**found, "speedup": beside["ms"] / found["ms"]})
        row = {key: statistics.median(turn[key] for turn in turns) for key in turns[0]}
        row["state_bytes_per_weight"] = state_bytes / weights
        if contender.traffic and len(params) <= MOST_TRACED:
            row |= on_card(step) if device.type == "cuda" else on_cpu(step)
        if moved := contender.bytes_moved(dtype):
            row["gb_per_s"] = moved * weights / row["ms"] / 1e6
            row["share_of_copy"] = row["gb_per_s"] / copy_gbs
        del step
        gc.collect()
        yield {**case, "dtype": str(dtype).removeprefix("torch."), "optimizer": name, **row}
