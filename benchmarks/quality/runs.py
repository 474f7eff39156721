"""The runs of one benchmark, each made once and then read from its stores."""

import argparse
import math
import time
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


def label_of(peer: str, rate: float) -> str:
    return f"{peer} 2^{round(math.log2(rate))}"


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
        self._stores = {
            kind: store.Store(
                given.results / f"{name}-{kind}.json", fingerprint(*source, *more), given.seconds
            )
            for kind, more in store.ARITHMETIC.items()
        }
        self.seconds: dict[tuple[str, str], float] = {}
        """The processor's time for each run that was asked for, by its case's name and its label."""

    def case(self, name: str, task: Task, seeds: Sequence[int] = (0,), **how: object) -> Case:
        loss = partial(final_loss, task, **how)
        return Case(name, lambda method, seed: loss(method, self.folder, seed), task.adamw_lr, seeds)

    def ours(self, case: Case, label: str, method: Method, kind: str = "ours") -> float:
        """`kind` is a key of `store.ARITHMETIC`."""

        def run(seed: int) -> tuple[float, float]:
            start = time.process_time()
            return case.loss(method, seed), round(time.process_time() - start, 1)

        found = [self._stores[kind].get(f"{case.name} | {label} | {s}", partial(run, s)) for s in case.seeds]
        loss, self.seconds[case.name, label] = map(mean, zip(*found, strict=True))
        return loss

    def peer(self, case: Case, label: str, method: Method) -> float:
        return self.ours(case, label, method, "peers")

    def swept_muon(self, case: Case) -> float:
        def loss_at(rate: float) -> float:
            return self.peer(case, label_of("Muon", rate), baselines.muon(rate))

        return loss_at(best_rate(loss_at, 2 * self.best_rate(case)))

    def adamw(self, case: Case, rate: float) -> float:
        return self.peer(case, label_of("AdamW", rate), baselines.adamw(rate))

    def best_rate(self, case: Case) -> float:
        return best_rate(partial(self.adamw, case), case.adamw_lr)

    def swept(self, case: Case) -> float:
        return self.adamw(case, self.best_rate(case))
