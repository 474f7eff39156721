"""The suite's runs, each made once for every seed and then read from the store."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import mean

from torch import nn

from benchmarks.quality import baselines, hard_cases, ours, tasks, teachers
from benchmarks.quality.store import Store
from benchmarks.quality.sweep import best_rate
from benchmarks.quality.training import Method, Signal, build, constant, final_loss, zero_target

SEEDS = range(3)
TASKS = {**tasks.TUNING, **tasks.HELD_OUT, **hard_cases.HARD_TASKS}
TEACHERS = {"good teacher": teachers.GOOD, "weak teacher": teachers.WEAK}


class Runs:
    """Each method gives the final validation loss for every seed. Ours are stored apart from baselines."""

    def __init__(self, folder: Path, results: Path, seconds: float) -> None:
        self.folder = folder
        self.baselines = Store(results / "baselines.json", seconds)
        self.own = Store(results / "ours.json", seconds)

    def _seeds(self, store: Store, name: str, label: str, run: Callable[[int], float]) -> list[float]:
        return [store.get(f"{name} | {label} | {seed}", partial(run, seed)) for seed in SEEDS]

    def _baseline(self, name: str, label: str, method: Method) -> list[float]:
        return self._seeds(self.baselines, name, label, partial(final_loss, TASKS[name], method, self.folder))

    def untrained(self, name: str) -> list[float]:
        def run(seed: int) -> float:
            return build(TASKS[name], self.folder, seed).validate()

        return self._seeds(self.baselines, name, "untrained", run)

    def adamw(self, name: str, rate: float) -> list[float]:
        return self._baseline(name, f"AdamW 2^{round(math.log2(rate))}", baselines.adamw(rate))

    def sweep(self, name: str) -> dict[float, float]:
        """The mean loss at each rate that the sweep tried."""
        tried: dict[float, float] = {}
        best_rate(lambda rate: tried.setdefault(rate, mean(self.adamw(name, rate))), TASKS[name].adamw_lr)
        return dict(sorted(tried.items()))

    def best_rate(self, name: str) -> float:
        tried = self.sweep(name)
        return min(tried, key=tried.__getitem__)

    def swept(self, name: str) -> list[float]:
        return self.adamw(name, self.best_rate(name))

    def peer(self, name: str, peer: str) -> list[float]:
        return self._baseline(name, peer, baselines.PEERS[peer])

    def ours(self, name: str, told: str = "zero", decay: bool = True, length: float = 1.0) -> list[float]:
        """SPSAdam at its defaults. `told` is "zero", a teacher or one of the hard signals."""
        task = replace(TASKS[name], steps=round(length * TASKS[name].steps))
        method = ours.polyak() if decay else ours.polyak(schedule=constant)

        def run(seed: int) -> float:
            return final_loss(task, method, self.folder, seed, self._signal(told))

        label = f"{told}, {'decayed' if decay else 'constant'}, {task.steps} steps"
        return self._seeds(self.own, name, label, run)

    def teacher_loss(self, teacher: str) -> float:
        def run() -> float:
            return replace(tasks.narrow(self.folder), model=_teacher(self.folder, teacher)).validate()

        return self.own.get(teacher, run)

    def _signal(self, told: str) -> Signal:
        if told in TEACHERS:
            return teachers.as_target(_teacher(self.folder, told))
        return zero_target if told == "zero" else hard_cases.HARD_SIGNALS[told]


@cache
def _teacher(folder: Path, name: str) -> nn.Module:
    return teachers.trained(TEACHERS[name], tasks.narrow(folder).split)
