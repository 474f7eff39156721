"""One training run: a problem, a method and a schedule."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.quality.data import Rows, Split

Schedule = Callable[[int, int], float]
# What the optimizer is told, (loss, target), given the step, the batch and its true loss.
Signal = Callable[[int, Rows, float], tuple[float, float]]


def zero_target(step: int, batch: Rows, loss: float) -> tuple[float, float]:
    return loss, 0.0


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    split: Split
    loss: Callable[..., Tensor]
    """Takes the model and a batch's columns."""
    metric: Callable[..., Tensor] | None = None
    """What validation reports, where that is not the loss."""
    rows_at: Callable[[int, int], Rows] | None = None
    """The training rows, given the step and the run's length, where they change."""

    @torch.no_grad()
    def validate(self) -> float:
        valid = self.split[1]
        chunks = zip(*(column.split(128) for column in valid), strict=True)
        total = sum(float((self.metric or self.loss)(self.model, *c)) * len(c[0]) for c in chunks)
        return total / len(valid[0])


@dataclass(frozen=True)
class Task:
    about: str
    build: Callable[[Path], Problem]
    steps: int
    batch: int
    adamw_lr: float
    """Where the sweep starts."""


@dataclass(frozen=True)
class Method:
    build: Callable[[list[nn.Parameter], int], Any]
    """Takes the parameters and the number of steps."""
    step: Callable[[Any, float, float], object]
    """Takes the optimizer, the loss and the target."""
    schedule: Schedule


def constant(step: int, steps: int) -> float:
    return 1.0


def linear_decay(step: int, steps: int) -> float:
    return 1 - step / steps


def cosine_decay(step: int, steps: int) -> float:
    return (1 + math.cos(math.pi * step / steps)) / 2


def warmup_length(steps: int) -> int:
    return max(1, min(100, steps // 10))


def with_warmup(schedule: Schedule) -> Schedule:
    return lambda step, steps: min(1, (step + 1) / warmup_length(steps)) * schedule(step, steps)


def epochs(count: int, batch: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator)[: count - count % batch].split(batch)


def train(
    problem: Problem, method: Method, steps: int, batch: int, seed: int, signal: Signal = zero_target
) -> Iterator[float]:
    """Yield each step's training loss, and stop at the first that is not finite."""
    optimizer = method.build([p for p in problem.model.parameters() if p.requires_grad], steps)
    peak = optimizer.param_groups[0]["lr"]
    # A schedule-free optimizer trains at one point and is evaluated at another.
    getattr(optimizer, "train", lambda: None)()
    for step, rows in zip(range(steps), epochs(len(problem.split[0][0]), batch, seed), strict=False):
        columns = problem.rows_at(step, steps) if problem.rows_at else problem.split[0]
        drawn = tuple(column[rows] for column in columns)
        loss = problem.loss(problem.model, *drawn)
        if not math.isfinite(value := loss.item()):
            return
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = peak * method.schedule(step, steps)
        method.step(optimizer, *signal(step, drawn, value))
        yield value
    getattr(optimizer, "eval", lambda: None)()


def build(task: Task, folder: Path, seed: int) -> Problem:
    # Loading a model or training a teacher draws random numbers, but only until it is cached.
    task.build(folder)
    torch.manual_seed(seed)
    return task.build(folder)


def final_loss(task: Task, method: Method, folder: Path, seed: int, signal: Signal = zero_target) -> float:
    """The validation loss after the last step; infinite for a run that diverged."""
    problem = build(task, folder, seed)
    finished = sum(1 for _ in train(problem, method, task.steps, task.batch, seed, signal)) == task.steps
    loss = problem.validate() if finished else math.inf
    return loss if math.isfinite(loss) else math.inf
