"""A small GAN: two optimizers that play against each other, so that neither loss falls."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.quality import models
from benchmarks.quality.training import Method, linear

STEPS, BATCH = 1000, 128


def ring(count: int) -> Tensor:
    angle = torch.randint(8, (count, 1)) * math.pi / 4
    return 2 * torch.cat([angle.cos(), angle.sin()], 1) + 0.2 * torch.randn(count, 2)


def final_distance(method: Method, seed: int) -> float:
    """The sliced Wasserstein distance from the generator's points to a ring of eight clusters."""
    torch.manual_seed(seed)
    generator, critic = models.mlp(4, 64, 64, 2), models.mlp(2, 64, 64, 1)
    players = [
        method.build([{"params": list(m.parameters()), "weight_decay": 0.0}], m, STEPS)
        for m in (critic, generator)
    ]
    peak, schedule = players[0].param_groups[0]["lr"], method.shape(linear)
    for step in range(STEPS):
        for turn, optimizer in enumerate(players):
            made = generator(torch.randn(BATCH, 4))
            if turn:
                loss = F.softplus(-critic(made)).mean()
            else:
                loss = (F.softplus(critic(made.detach())) + F.softplus(-critic(ring(BATCH)))).mean()
            optimizer.zero_grad()
            loss.backward(inputs=optimizer.param_groups[0]["params"])
            optimizer.param_groups[0]["lr"] = peak * schedule(step, STEPS)
            method.step(optimizer, loss.item(), 0.0)
    angles = torch.arange(32) * math.pi / 32
    slices = torch.stack([angles.cos(), angles.sin()])
    made, real = (
        (points @ slices).sort(0).values for points in (generator(torch.randn(8192, 4)), ring(8192))
    )
    distance = (made - real).abs().mean().item()
    return distance if math.isfinite(distance) else math.inf
