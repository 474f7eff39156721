"""One training run: a problem, a method and a schedule."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.quality.data import Rows, Split

type Schedule = Callable[[int, int], float]
type Groups = list[dict[str, Any]]
# What the optimizer is told, (loss, target), given the step, the batch and its true loss.
type Signal = Callable[[int, Rows, float], tuple[float, float]]


def constant(step: int, steps: int) -> float:
    return 1.0


def linear(step: int, steps: int) -> float:
    return 1 - step / steps


def cosine(step: int, steps: int) -> float:
    return (1 + math.cos(math.pi * step / steps)) / 2


def wsd(step: int, steps: int) -> float:
    """Constant, and then linear over the last fifth."""
    return min(1.0, 5 * linear(step, steps))


def warmup_length(steps: int) -> int:
    return max(1, min(100, steps // 10))


def with_warmup(schedule: Schedule) -> Schedule:
    return lambda step, steps: min(1, (step + 1) / warmup_length(steps)) * schedule(step, steps)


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
    loss_at: Callable[..., Tensor] | None = None
    """The training loss, where it changes: takes the share of the run that is done, and then as `loss`."""
    after_backward: Callable[[nn.Module], object] | None = None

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
    schedule: Schedule = linear
    weight_decay: float = 0.0
    """Of the matrices."""


@dataclass(frozen=True)
class Method:
    build: Callable[[Groups, nn.Module, int], Any]
    """Takes the parameter groups, their model and the number of steps."""
    step: Callable[[Any, float, float], object]
    """Takes the optimizer, the loss and the target."""
    shape: Callable[[Schedule], Schedule] = lambda schedule: schedule
    """What it makes of the task's schedule."""


def epochs(count: int, batch: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator)[: count - count % batch].split(batch)


def train(
    problem: Problem, method: Method, task: Task, seed: int, signal: Signal = zero_target
) -> Iterator[float]:
    """Yield each step's training loss, and stop at the first that is not finite."""
    model, columns, steps = problem.model, problem.split[0], task.steps
    weights = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": members, "weight_decay": task.weight_decay * matrices}
        for matrices in (True, False)
        if (members := [p for p in weights if (p.ndim > 1) == matrices])
    ]
    optimizer, schedule = method.build(groups, model, steps), method.shape(task.schedule)
    peak = optimizer.param_groups[0]["lr"]
    for step, rows in zip(range(steps), epochs(len(columns[0]), task.batch, seed), strict=False):
        batch = tuple(column[rows] for column in columns)
        loss = (
            problem.loss_at(step / steps, model, *batch) if problem.loss_at else problem.loss(model, *batch)
        )
        if not math.isfinite(value := loss.item()):
            return
        optimizer.zero_grad()
        loss.backward()
        if problem.after_backward:
            problem.after_backward(model)
        for group in optimizer.param_groups:
            group["lr"] = peak * schedule(step, steps)
        method.step(optimizer, *signal(step, batch, value))
        yield value
    # A schedule-free optimizer trains at one point and is evaluated at another.
    getattr(optimizer, "eval", lambda: None)()


def build(task: Task, folder: Path, seed: int) -> Problem:
    # Loading a model or training a body draws random numbers, but only until it is cached.
    task.build(folder)
    torch.manual_seed(seed)
    return task.build(folder)


def final_loss(task: Task, method: Method, folder: Path, seed: int, signal: Signal = zero_target) -> float:
    """The validation loss after the last step; infinite for a run that diverged."""
    problem = build(task, folder, seed)
    finished = sum(1 for _ in train(problem, method, task, seed, signal)) == task.steps
    loss = problem.validate() if finished else math.inf
    return loss if math.isfinite(loss) else math.inf
