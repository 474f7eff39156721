"""Training tasks that are drawn at random, so that a default cannot be fitted to those that judge it."""

import copy
import hashlib
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.quality import baselines, data, models, pretrained, training
from benchmarks.quality.training import Problem, Task

type Family = Literal["GPT", "Llama", "MLP", "convnet", "denoiser", "Pythia-14M", "BERT-Tiny"]
type Start = Literal["scratch", "full", "LoRA", "new head"]

BODIES = Path(__file__).parents[2] / "build" / "bodies"
CONTEXT = 32
# A run may take about this long on one core, by the estimate in `Draw.seconds`.
BUDGET = 3.5
# With fewer, from scratch, no optimizer gets beyond guessing. A fine-tune needs half as many.
FEWEST_EXAMPLES = {"convnet": 3000, "BERT-Tiny": 2000}


def supervised(criterion: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        return criterion(model(inputs), labels)

    return loss


@dataclass(frozen=True, kw_only=True)
class Network:
    family: Family
    width: int
    depth: int
    init: models.Init = "gpt2"
    variant: bool = False
    """A tied head for a transformer, regression for an MLP, and norm layers between convolutions."""

    def problem(self, folder: Path, altered: bool) -> Problem:
        """A fresh model, on the family's first data or on its second, to which fine-tunes move."""
        width, depth, variant = self.width, self.depth, self.variant
        match self.family:
            case "MLP":
                model: nn.Module = models.mlp(48, *[width] * depth, 3 if variant else 10)
                split = (data.pixels if variant else data.labelled_points)(altered)
                criterion = F.mse_loss if variant else F.cross_entropy
            case "convnet":
                model, split = models.convnet(width, depth, variant), data.digits(altered)
                criterion = F.cross_entropy
            case "denoiser":
                model, split = models.denoiser(width, depth, variant), data.noisy_patches(altered)
                criterion = F.l1_loss if depth % 2 else F.mse_loss
            case _:
                llama = self.family == "Llama"
                model = models.GPT(data.CHARACTERS, CONTEXT, width, depth, self.init, llama, variant)
                split = data.characters(folder / (data.SHAKESPEARE if altered else data.WIKITEXT), CONTEXT)
                return Problem(model, split, models.next_token_loss)
        return Problem(models.initialise(model, self.init), split, supervised(criterion))

    def seconds(self, steps: int, batch: int) -> float:
        """An estimate from the count of operations, so that a seed draws the same task on any machine."""
        width, depth = self.width, self.depth
        weights, uses, layers = {
            "MLP": (width * (48 + width * (depth - 1)), 1, depth),
            "convnet": (9 * width**2 * (depth - 1), 60, 3 * depth),
            "denoiser": (9 * width * (6 + width * (depth - 1)), 160, 3 * depth),
            "BERT-Tiny": (12 * width**2 * depth + 4000 * width, 12, 12 * depth),
            "Pythia-14M": (12 * width**2 * depth + 5000 * width, CONTEXT, 12 * depth),
        }.get(self.family, (12 * width**2 * depth + 100 * width, CONTEXT * (0.2 + 56 / width), 8 * depth))
        return steps * (4e-4 + 1e-4 * layers + weights * (5e-9 + 1e-10 * uses * batch))

    def usual_rate(self) -> float:
        """Roughly AdamW's, from scratch."""
        fan_in = self.width * (9 if self.family in ("convnet", "denoiser") else 1)
        return 2.0 ** min(-7, round(math.log2(0.5 / fan_in)))


@cache
def trained_body(network: Network, folder: Path) -> nn.Module:
    """Trained by AdamW for twice as long as any fine-tune of it, and kept on disk."""
    torch.manual_seed(0)
    problem = network.problem(folder, altered=False)
    path = BODIES / f"{hashlib.sha256(repr(network).encode()).hexdigest()[:16]}.pt"
    if not path.exists():
        batch = {"MLP": 128, "convnet": 32}.get(network.family, 12)
        steps = min(6000, round(2 * BUDGET / network.seconds(1, batch)))
        task = Task("", lambda _: problem, steps, batch, network.usual_rate())
        for _ in training.train(problem, baselines.adamw(task.adamw_lr), task, seed=0):
            pass
        BODIES.mkdir(parents=True, exist_ok=True)
        torch.save(problem.model.state_dict(), path)
    problem.model.load_state_dict(torch.load(path))
    return problem.model


@dataclass(frozen=True, kw_only=True)
class Draw:
    network: Network
    start: Start = "scratch"
    steps: int
    batch: int
    schedule: str = "linear"
    weight_decay: float = 0.0
    rank: int = 8

    def problem(self, folder: Path) -> Problem:
        network, start = self.network, self.start
        if network.family == "Pythia-14M":
            model, split = pretrained.language_model(pretrained.PYTHIA, folder / data.SHAKESPEARE, 96)
            model = pretrained.with_lora(model, self.rank) if start == "LoRA" else model
            return Problem(model, split, models.next_token_loss)
        if network.family == "BERT-Tiny":
            model, split = pretrained.article_classifier(pretrained.BERT, folder / data.WIKITEXT, classes=16)
            return Problem(model, split, supervised(F.cross_entropy))
        problem = network.problem(folder, altered=start != "scratch")
        if start == "scratch":
            return problem
        model = copy.deepcopy(trained_body(network, folder))
        if start != "full":
            model = models.with_lora(model, self.rank) if start == "LoRA" else models.with_new_head(model)
        return replace(problem, model=model)

    def task(self) -> Task:
        network = self.network
        about = f"{network.family}, {network.depth} × {network.width}, {self.start}"
        rate = network.usual_rate() / (4 if self.start in ("full", "new head") else 1)
        rate /= 8 if network.family == "Pythia-14M" else 1
        schedule = getattr(training, self.schedule)
        return Task(about, self.problem, self.steps, self.batch, rate, schedule, self.weight_decay)


def _network(rng: random.Random, start: Start) -> Network:
    if start != "scratch" and rng.random() < 0.25:
        if start == "new head":
            return Network(family="BERT-Tiny", width=128, depth=2)
        return Network(family="Pythia-14M", width=128, depth=6)
    family: Family = rng.choice(["GPT", "GPT", "Llama", "Llama", "MLP", "convnet", "denoiser"])
    widths, depths, inits = {
        "MLP": ([32, 64, 128, 256, 512], [1, 2, 3, 4], ["torch", "fan-in"]),
        "convnet": ([8, 16, 24, 32, 48], [2, 3, 4], ["torch", "fan-in"]),
        "denoiser": ([8, 16, 24, 32], [2, 3, 4], ["torch", "fan-in"]),
    }.get(family, ([24, 32, 48, 64, 96, 128, 192], [1, 2, 3, 4], ["gpt2", "gpt2", "torch", "fan-in"]))
    choose = rng.choice
    return Network(
        family=family,
        width=choose(widths),
        depth=choose(depths),
        init=choose(inits),
        variant=rng.random() < 0.5,
    )


def draw(seed: int) -> Draw:
    """Half of the tasks start from scratch. Sizes are drawn again until the run fits the budget."""
    rng = random.Random(seed)
    start: Start = rng.choices(["scratch", "full", "LoRA", "new head"], [10, 4, 3, 3])[0]
    network = _network(rng, start)
    shortest, longest = (150, 4000) if start == "scratch" else (40, 1000)
    for _ in range(100):
        steps = round(shortest * (longest / shortest) ** rng.random(), -1)
        batch = 2 ** rng.randint(0, 11 if network.family == "MLP" else 8)
        if BUDGET / 16 < network.seconds(int(steps), batch) < BUDGET:
            if steps * batch < FEWEST_EXAMPLES.get(network.family, 0) * (1 if start == "scratch" else 0.5):
                continue
            return Draw(
                network=network,
                start=start,
                steps=int(steps),
                batch=batch,
                schedule=rng.choice(["linear", "linear", "cosine", "wsd", "constant"]),
                weight_decay=rng.choice([0.0, 0.0, 0.01, 0.1]),
                rank=rng.choice([2, 4, 8, 16]),
            )
    return draw(rng.getrandbits(32))
