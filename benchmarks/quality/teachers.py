"""Language models whose loss on a batch is a student's target."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from benchmarks.quality import baselines, data, models
from benchmarks.quality.training import Problem, Signal, Task, train

TRAINED = Path(__file__).parents[2] / "build" / "teachers"


@dataclass(frozen=True)
class Recipe:
    width: int
    layers: int
    batch: int
    steps: int

    def problem(self, split: data.Split, vocabulary: int, seed: int) -> Problem:
        (rows,) = split[0]
        torch.manual_seed(seed)
        model = models.GPT(vocabulary, rows.shape[1] - 1, self.width, self.layers)
        return Problem(model.to(rows.device), split, models.next_token_loss)

    def task(self, problem: Problem) -> Task:
        return Task("", lambda _: problem, self.steps, self.batch, 0.5 / self.width)


GOOD = Recipe(width=64, layers=2, batch=16, steps=4000)
WEAK = Recipe(width=32, layers=2, batch=8, steps=200)


def trained(recipe: Recipe, split: data.Split) -> nn.Module:
    """A model trained on the student's own training rows, and kept on disk for the next run."""
    problem = recipe.problem(split, data.vocabulary(split), seed=100)
    identity = repr(recipe).encode() + split[0][0].cpu().numpy().tobytes()
    path = TRAINED / f"{hashlib.sha256(identity).hexdigest()[:16]}.pt"
    if not path.exists():
        for _ in train(problem, baselines.adamw(0.5 / recipe.width), recipe.task(problem), seed=100):
            pass
        TRAINED.mkdir(parents=True, exist_ok=True)
        torch.save(problem.model.state_dict(), path)
    problem.model.load_state_dict(torch.load(path, map_location="cpu"))
    return problem.model


def as_target(teacher: nn.Module) -> Signal:
    @torch.no_grad()
    def signal(step: int, batch: data.Rows, loss: float) -> tuple[float, float]:
        return loss, models.next_token_loss(teacher, batch[0]).item()

    return signal
