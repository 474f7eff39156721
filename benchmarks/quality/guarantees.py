"""Each method with a guarantee: how the shipped optimizers run it, where it is measured, and its bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, Literal

import numpy as np
from torch import Tensor

from benchmarks.quality.linear import Linear
from sps_triton import SPS, SPSIMA

Make = Callable[[list[Tensor]], Any]


@dataclass(frozen=True)
class Guarantee:
    make: Make
    at: Literal["best", "average", "last"]
    bound: Callable[[int], float] | None = None
    """Of the expected excess loss after so many steps."""
    batch: int | None = 1
    capped: bool = False
    """Whether the target is so low that every step has the size `max_step`."""

    def excess(self, problem: Linear, horizons: list[int], seeds: int) -> list[float]:
        """The mean excess loss at each horizon."""
        return np.mean([self._run(problem, horizons, seed) for seed in range(seeds)], axis=0).tolist()

    def _run(self, problem: Linear, horizons: list[int], seed: int) -> list[float]:
        targets = np.full(len(problem.y), -1e6) if self.capped else None
        steps = islice(problem.iterates(self.make, seed, self.batch, targets), max(horizons))
        path = np.array([np.zeros_like(problem.solution), *(x for x, _ in steps)])
        if self.at == "best":
            return [min(map(problem.excess, path[:t])) for t in horizons]
        return [problem.excess(path[:t].mean(axis=0) if self.at == "average" else path[t]) for t in horizons]


def _before_each_step(optimizer: Any, options: Callable[[int], dict[str, float]]) -> Any:
    steps = count(1)
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(options(next(steps))))
    return optimizer


def _published(params: list[Tensor], **options: Any) -> SPS:
    return SPS(params, safeguard=False, **options)


def _lipschitz_bound(problem: Linear) -> Callable[[int], float] | None:
    return (
        (lambda t: problem.radius * problem.lipschitz / math.sqrt(t)) if problem.loss == "absolute" else None
    )


def polyak(p: Linear) -> Guarantee:
    bound = _lipschitz_bound(p) or (lambda t: 2 * p.smoothness * p.radius**2 / t)
    return Guarantee(_published, "best", bound, batch=None)


def sps(p: Linear) -> Guarantee:
    def smooth(t: int) -> float:
        return 4 * p.smoothness * p.radius**2 / t + 2 * p.radius * p.gradient_noise / math.sqrt(t)

    return Guarantee(_published, "average", _lipschitz_bound(p) or smooth)


def sps_ima(p: Linear) -> Guarantee:
    def smooth(t: int) -> float:
        noise = 2 * p.radius * math.sqrt(p.smoothness * p.loss_noise / t)
        return 2 * p.smoothness * p.radius**2 * math.log(t) / t + noise

    return Guarantee(
        lambda x: SPSIMA(x, safeguard=False, momentum="average"), "last", _lipschitz_bound(p) or smooth
    )


def sgd(p: Linear) -> Guarantee:
    """With γ = 1/(2L), or R/(10G) for the absolute loss."""
    if p.loss == "absolute":
        gamma = p.radius / (10 * p.lipschitz)
        floor = gamma * p.lipschitz**2 / 2
    else:
        gamma = 1 / (2 * p.smoothness)
        floor = gamma * p.gradient_noise**2 / (2 * (1 - gamma * p.smoothness))

    def bound(t: int) -> float:
        return p.radius**2 / (2 * gamma * t) + floor

    return Guarantee(lambda x: _published(x, max_step=gamma), "average", bound, capped=True)


def decaying_sgd(p: Linear) -> Guarantee:
    """With γ = 1/(2L√t)."""

    def make(x: list[Tensor]) -> Any:
        return _before_each_step(_published(x, max_step=1 / (2 * p.smoothness)), lambda t: {"lr": t**-0.5})

    return Guarantee(make, "average", capped=True)


def ima(p: Linear) -> Guarantee:
    """With η = 1/(4L) and α = 2/(2 + t)."""
    eta = 1 / (4 * p.smoothness)

    def make(x: list[Tensor]) -> Any:
        return _before_each_step(
            SPSIMA(x, safeguard=False, max_step=eta), lambda t: {"momentum": t / (2 + t)}
        )

    return Guarantee(
        make, "last", lambda t: p.radius**2 / (eta * t) + 2 * eta * p.gradient_noise**2, capped=True
    )
