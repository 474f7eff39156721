"""Problems and targets on which a rule that reads the loss can diverge or stall."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.quality import data, models
from benchmarks.quality.drawn import Draw, Network, supervised, trained_body
from benchmarks.quality.training import Problem, Signal, Task, constant

MLP = Network(family="MLP", width=64, depth=2, init="torch")
GPT = Network(family="GPT", width=32, depth=2)
PYTHIA = Network(family="Pythia-14M", width=128, depth=6)

classifier, language = partial(MLP.problem, altered=False), partial(GPT.problem, altered=False)
entropy = supervised(F.cross_entropy)


def changing(build: Callable[[Path], Problem], loss_at: Callable[..., Tensor]) -> Callable[[Path], Problem]:
    return lambda folder: replace(build(folder), loss_at=loss_at)


def trained(network: Network, folder: Path, altered: bool = False) -> Problem:
    return replace(network.problem(folder, altered), model=copy.deepcopy(trained_body(network, folder)))


def second_loss(done: float, model: nn.Module, points: Tensor, labels: Tensor) -> Tensor:
    """A term that the model can hardly lower, with a weight that rises to 3."""
    logits = model(points)
    return (
        F.cross_entropy(logits, labels)
        + 3 * done * (logits.mean(1) - points[:, 0].sin().sign()).square().mean()
    )


def growing_sum(done: float, model: nn.Module, points: Tensor, labels: Tensor) -> Tensor:
    size = 16 + round(done * (len(points) - 16))
    return F.cross_entropy(model(points[:size]), labels[:size], reduction="sum")


def penalised(done: float, model: nn.Module, points: Tensor, labels: Tensor) -> Tensor:
    return entropy(model, points, labels) + 1e-3 * done * sum(p.abs().sum() for p in model.parameters())


def cleaned(done: float, model: nn.Module, points: Tensor, labels: Tensor) -> Tensor:
    wrong = torch.rand(len(labels)) < 0.7 * (done < 0.5)
    return entropy(model, points, torch.where(wrong, torch.randint_like(labels, 10), labels))


def shrunk(done: float, model: nn.Module, points: Tensor, labels: Tensor) -> Tensor:
    return entropy(model, points, labels) * (1 if done < 0.5 else 0.1)


def harder(done: float, model: nn.Module, points: Tensor, labels: Tensor) -> Tensor:
    """All labels are the same in the first half, so the loss comes near zero before it jumps."""
    return entropy(model, points, labels * (done >= 0.5))


def two_sources(done: float, model: nn.Module, windows: Tensor) -> Tensor:
    """Half of the batches are text, and half repeat one character."""
    return models.next_token_loss(
        model, windows if torch.rand(()) < 0.5 else windows[:, :1].expand_as(windows)
    )


def junk(spoiled: Callable[[float], bool], done: float, model: nn.Module, windows: Tensor) -> Tensor:
    return models.next_token_loss(
        model, torch.randint_like(windows, data.CHARACTERS) if spoiled(done) else windows
    )


def rescaled(factor: Callable[[Tensor], Tensor | float], folder: Path) -> Problem:
    """The gradient is multiplied by hand, by a function of its norm."""

    def rescale(model: nn.Module) -> None:
        gradients = [p.grad for p in model.parameters()]
        torch._foreach_mul_(gradients, float(factor(nn.utils.get_total_norm(gradients))))

    return replace(classifier(folder), after_backward=rescale)


def negative_log_likelihood(output: Tensor, values: Tensor) -> Tensor:
    mean, log_std = output.chunk(2, dim=1)
    return (log_std + 0.5 * ((values - mean) * (-log_std).exp()).square()).mean()


def gaussian_nll(folder: Path) -> Problem:
    return Problem(models.mlp(48, 64, 64, 6), data.pixels(), supervised(negative_log_likelihood))


def high_start(folder: Path) -> Problem:
    """The output layer is far too large, so the loss starts at many times its end."""
    problem = language(folder)
    nn.init.normal_(problem.model.get_parameter("head.weight"), std=4.0)
    return problem


def divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(1), wanted.log_softmax(1), reduction="batchmean", log_target=True)


@cache
def _teacher_logits(folder: Path) -> data.Split:
    teacher = trained_body(MLP, folder)
    train, valid = ((points, teacher(points).detach()) for points, _ in data.labelled_points())
    return train, valid


def kl_distillation(folder: Path) -> Problem:
    return Problem(models.mlp(48, 48, 48, 10), _teacher_logits(folder), supervised(divergence))


def dpo(folder: Path) -> Problem:
    """Prefer real text to the same text with two characters swapped. Every loss starts at exactly ln 2."""
    reference = trained_body(GPT, folder)

    def loss(model: nn.Module, chosen: Tensor) -> Tensor:
        rejected = chosen.clone()
        rejected[:, [15, 16]] = chosen[:, [16, 15]]
        pairs = torch.cat([chosen, rejected])
        with torch.no_grad():
            before = models.next_token_loss(reference, pairs, "none")
        gain = (before - models.next_token_loss(model, pairs, "none")).view(2, len(chosen), -1).sum(2)
        return -F.logsigmoid(0.1 * (gain[0] - gain[1])).mean()

    return replace(trained(GPT, folder), loss=loss)


def long_regression(folder: Path) -> Problem:
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(40_000, 8, generator=generator)
    values = points @ torch.randn(8, 1, generator=generator) + 0.5 * torch.randn(
        40_000, 1, generator=generator
    )
    split = data.shuffled_split(points, values, validation=8192)
    return Problem(nn.Linear(8, 1, bias=False), split, supervised(F.mse_loss))


def error_rate(model: nn.Module, points: Tensor, labels: Tensor) -> Tensor:
    """Of the policy's own draws."""
    return 1 - model(points).softmax(1).gather(1, labels[:, None]).mean()


def _rollouts(model: nn.Module, points: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The log-probabilities of drawn classes, and a reward of 1 for each right one."""
    log_policy = model(points).log_softmax(1)
    actions = log_policy.exp().multinomial(count, replacement=True)
    return log_policy.gather(1, actions), (actions == labels[:, None]).float()


def reinforce(model: nn.Module, points: Tensor, labels: Tensor) -> Tensor:
    taken, reward = _rollouts(model, points, labels, 1)
    return -(taken * (1 + reward)).mean()


def grpo(uneven: bool, model: nn.Module, points: Tensor, labels: Tensor) -> Tensor:
    """Its value is 0, or scatters around 0 if the answers are weighted by their lengths."""
    taken, reward = _rollouts(model, points, labels, 8)
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    lengths = 1 + uneven * torch.randint_like(reward, 20)
    return -(lengths * advantage * (taken - taken.detach()).exp()).sum() / lengths.sum()


def policy(
    loss: Callable[..., Tensor], build: Callable[[Path], Problem] = classifier
) -> Callable[[Path], Problem]:
    return lambda folder: replace(build(folder), loss=loss, metric=error_rate)


def on_mlp(about: str, build: Callable[[Path], Problem], steps: int = 800, batch: int = 64) -> Task:
    return Task(about, build, steps, batch, 2**-7)


def on_gpt(about: str, build: Callable[[Path], Problem], steps: int = 500) -> Task:
    return Task(about, build, steps, 8, 2**-7)


PLAIN = on_gpt("plain text", language)
moved_mlp = partial(trained, MLP, altered=True)
TASKS = {
    "second-loss": on_mlp("a second loss whose weight rises", changing(classifier, second_loss), batch=128),
    "growing-sum": on_mlp(
        "a summed loss, with batches that grow", changing(classifier, growing_sum), batch=512
    ),
    "penalty": on_mlp("an L1 penalty that rises", changing(classifier, penalised), 300, 256),
    "late-penalty": on_mlp(
        "the same on a trained model", changing(partial(trained, MLP), penalised), 300, 256
    ),
    "cleaned": replace(
        on_mlp("noisy labels, then clean", changing(classifier, cleaned), 1200), schedule=constant
    ),
    "shrunk": replace(
        on_mlp("the loss × 0.1 from halfway", changing(classifier, shrunk), 1200), schedule=constant
    ),
    "harder": on_mlp("the data changes and the loss jumps up", changing(classifier, harder), 1200),
    "sources": on_gpt("one of two sources in each batch", changing(language, two_sources)),
    "junk": on_gpt(
        "one batch in eight is junk", changing(language, partial(junk, lambda _: torch.rand(()) < 1 / 8))
    ),
    "burst": on_gpt(
        "25 batches of junk in a row", changing(language, partial(junk, lambda done: 0.5 <= done < 0.55))
    ),
    "divided": on_mlp("gradients divided by 16", partial(rescaled, lambda _: 1 / 16)),
    "multiplied": on_mlp("gradients multiplied by 16", partial(rescaled, lambda _: 16)),
    "clipped": on_mlp("gradients clipped to 0.1 by hand", partial(rescaled, lambda norm: min(1, 0.1 / norm))),
    "batch-1": replace(on_mlp("a fine-tune at batch 1", moved_mlp, 1000, 1), adamw_lr=2**-10),
    "converged": replace(on_gpt("a start from a trained model", partial(trained, GPT), 300), adamw_lr=2**-9),
    "short": replace(
        Draw(network=PYTHIA, start="full", steps=30, batch=4).task(), about="a fine-tune of 30 steps"
    ),
    "high-start": on_gpt("a first loss 20 times the last", high_start),
    "gaussian-nll": on_mlp("a Gaussian NLL that ends below zero", gaussian_nll, 1500, 128),
    "kl": on_mlp("KL distillation", kl_distillation, 1500),
    "dpo": on_gpt("DPO", dpo, 200),
    "long": Task(
        "linear regression, 20,000 steps at a constant rate", long_regression, 20_000, 8, 2**-10, constant
    ),
    "reinforce": replace(on_mlp("REINFORCE with rewards of 1 or 2", policy(reinforce), 1200), adamw_lr=2**-9),
    "grpo": on_mlp("GRPO, whose loss is 0", policy(partial(grpo, False))),
    "grpo-uneven": on_mlp("GRPO with uneven lengths", policy(partial(grpo, True))),
    "grpo-trained": on_mlp("the same on a trained model", policy(partial(grpo, True), moved_mlp), 300),
}

# These change only what the optimizer is told, so AdamW's run on the plain task is their baseline.
SIGNALS: dict[str, Signal] = {
    "the first loss × 1000": lambda step, batch, loss: (loss * (1000 if step == 0 else 1), 0.0),
    "25 losses in a row × 1000": lambda step, batch, loss: (loss * (1000 if 200 <= step < 225 else 1), 0.0),
    "loss + 1000, target 1000": lambda step, batch, loss: (loss + 1000, 1000.0),
    "loss + 100, target 0": lambda step, batch, loss: (loss + 100, 0.0),
    "loss − 3, target 0": lambda step, batch, loss: (loss - 3, 0.0),
    "target −100": lambda step, batch, loss: (loss, -100.0),
    "a target that is passed": lambda step, batch, loss: (loss, 2.6),
}
