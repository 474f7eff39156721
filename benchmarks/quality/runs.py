"""The runs of one benchmark, each made once and then read from its stores."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean

import torch

from benchmarks.quality import baselines, store
from benchmarks.quality.sweep import best_rate
from benchmarks.quality.training import Method, Task, final_loss
from benchmarks.source import fingerprint


@dataclass(frozen=True)
class Case:
    name: str
    loss: Callable[[Method, int], float]
    """The final validation loss, given a method and a seed."""
    adamw_lr: float
    seeds: Sequence[int] = (0,)


def relative(loss: float, reference: float) -> float:
    return (loss - reference) / abs(reference)


def parse(doc: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("data", type=Path, help="the folder with the text files")
    store.add_arguments(parser)
    return parser.parse_args()


class Runs:
    """Ours are stored apart, so that a change to the rule leaves the others."""

    def __init__(self, name: str, given: argparse.Namespace, *modules: str) -> None:
        """`modules` are those that define the tasks."""
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # a second moment that decays to nothing would be very slow
        self.folder: Path = given.data
        source = [*store.RUNS, *(store.HERE / f"{module}.py" for module in modules)]
        self._others, self._ours = (
            store.Store(given.results / f"{name}-{kind}.json", fingerprint(*paths), given.seconds)
            for kind, paths in (("peers", source), ("ours", source + store.RULE))
        )

    def case(self, name: str, task: Task, seeds: Sequence[int] = (0,), **how: object) -> Case:
        loss = partial(final_loss, task, **how)
        return Case(name, lambda method, seed: loss(method, self.folder, seed), task.adamw_lr, seeds)

    def _mean(self, kept: store.Store, case: Case, label: str, method: Method) -> float:
        return mean(
            kept.get(f"{case.name} | {label} | {s}", partial(case.loss, method, s)) for s in case.seeds
        )

    def ours(self, case: Case, label: str, method: Method) -> float:
        return self._mean(self._ours, case, label, method)

    def peer(self, case: Case, label: str, method: Method) -> float:
        return self._mean(self._others, case, label, method)

    def adamw(self, case: Case, rate: float) -> float:
        return self.peer(case, f"AdamW 2^{round(math.log2(rate))}", baselines.adamw(rate))

    def best_rate(self, case: Case) -> float:
        return best_rate(partial(self.adamw, case), case.adamw_lr)

    def swept(self, case: Case) -> float:
        return self.adamw(case, self.best_rate(case))
