"""Clocks and counters for one call."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def times(call: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Milliseconds for each of many calls in a row, and on a GPU for the host's part of a call."""

    def run(calls: int) -> tuple[float, float]:
        wait(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        returned = time.perf_counter()
        wait(device)
        return 1e3 * (returned - start) / calls, 1e3 * (time.perf_counter() - start) / calls

    once, seconds = run(1)[1], 0.015 if device.type == "cuda" else 0.1
    result = {"ms": run(max(2, round(1e3 * seconds / once)))[1]}
    if device.type == "cuda":
        result["host_ms"] = statistics.median(run(1)[0] for _ in range(3))
    return result


def on_card(call: Callable[[], object]) -> dict[str, float]:
    """One call's kernels and copies, the time that they keep the card busy, and its temporary memory."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    events = [e for e in trace.events() if e.device_type.name == "CUDA" and not e.is_user_annotation]
    return {
        "launches": len(events),
        "device_ms": sum(event.device_time for event in events) / 1e3,
        "temporary_bytes": torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(),
    }


def on_cpu(call: Callable[[], object]) -> dict[str, float]:
    """The most memory that one of a call's operations holds."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    return {"temporary_bytes": max(0, *(event.cpu_memory_usage for event in trace.events()))}


def copy_bandwidth(device: torch.device) -> float:
    """GB/s, read and written, of a copy that is far larger than any cache."""
    source = torch.rand(2**29 if device.type == "cuda" else 2**26, device=device)
    copy = source.clone()
    ms = statistics.median(times(lambda: copy.copy_(source), device)["ms"] for _ in range(3))
    return 2 * source.nbytes / ms / 1e6
