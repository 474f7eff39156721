"""Convex problems on a linear model, with their exact solutions and the constants of their bounds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linprog
from scipy.special import expit

from sps_triton.targets import bounds

type Array = NDArray[Any]
Loss = Literal["squared", "logistic", "absolute"]
type Rows = Array | slice
EVERY_ROW = slice(None)

# φ(u, y) and its derivative in u. Logistic labels are probabilities.
PHI: dict[Loss, tuple[Callable[[Array, Array], Array], Callable[[Array, Array], Array]]] = {
    "squared": (lambda u, y: (u - y) ** 2 / 2, lambda u, y: u - y),
    "logistic": (lambda u, y: np.logaddexp(0, u) - y * u, lambda u, y: expit(u) - y),
    "absolute": (lambda u, y: abs(u - y), lambda u, y: np.sign(u - y)),
}


@dataclass(frozen=True, eq=False)
class Linear:
    """f_i(x) = φ(⟨a_i, x⟩, y_i) + (l2/2)·‖x‖², started from x = 0. The absolute loss takes no `l2`."""

    loss: Loss
    a: Array
    y: Array
    l2: float = 0.0

    def losses(self, x: Array, rows: Rows = EVERY_ROW) -> Array:
        return PHI[self.loss][0](self.a[rows] @ x, self.y[rows]) + self.l2 / 2 * (x @ x)

    def gradient(self, x: Array, rows: Rows = EVERY_ROW) -> Array:
        a = self.a[rows]
        return PHI[self.loss][1](a @ x, self.y[rows]) @ a / len(a) + self.l2 * x

    def excess(self, x: Array) -> float:
        return float(self.losses(x).mean() - self.exact_targets.mean())

    @cached_property
    def solution(self) -> Array:
        count, size = self.a.shape
        if self.loss == "absolute":
            # x is the multiplier of the dual programme's constraint.
            return -linprog(-self.y, A_eq=self.a.T, b_eq=np.zeros(size), bounds=(-1, 1)).eqlin.marginals
        x = np.zeros(size)
        for _ in range(30):
            p = expit(self.a @ x)
            curvature = p * (1 - p) if self.loss == "logistic" else 1.0
            hessian = (self.a.T * curvature) @ self.a / count + self.l2 * np.eye(size)
            x = x - np.linalg.solve(hessian, self.gradient(x))
        return x

    @cached_property
    def exact_targets(self) -> Array:
        return self.losses(self.solution)

    @cached_property
    def infima(self) -> Array:
        """inf f_i. Logistic labels must be 0 or 1 with an L2 term, and between them without one."""
        a, y = torch.from_numpy(self.a), torch.from_numpy(self.y)
        if self.loss == "logistic":
            entropy = torch.special.entr(y) + torch.special.entr(1 - y)
            return (bounds.logistic_loss(a, self.l2) if self.l2 else entropy).numpy()
        return bounds.squared_loss(a, y, self.l2).numpy() if self.l2 else np.zeros_like(self.y)

    @property
    def radius(self) -> float:
        """R"""
        return float(np.linalg.norm(self.solution))

    @property
    def lipschitz(self) -> float:
        """G, for the absolute loss."""
        return float(np.linalg.norm(self.a, axis=1).max())

    @property
    def smoothness(self) -> float:
        """L of every f_i, for the other two."""
        return self.lipschitz**2 / (4 if self.loss == "logistic" else 1) + self.l2

    @cached_property
    def gradient_noise(self) -> float:
        """σ*"""
        slopes = PHI[self.loss][1](self.a @ self.solution, self.y)
        return float(np.sqrt((slopes[:, None] * self.a).var(axis=0).sum()))

    @property
    def loss_noise(self) -> float:
        """Δ*"""
        return max(0.0, float((self.exact_targets - self.infima).mean()))

    def iterates(
        self,
        make: Callable[[list[torch.Tensor]], Any],
        seed: int,
        batch: int | None = 1,
        targets: Array | None = None,
        scale: float = 1.0,
    ) -> Iterator[tuple[Array, Rows]]:
        """x₁, x₂, … under the optimizer that `make` builds, each with the rows that led to it.

        A `batch` of None is the whole data set. Targets are exact unless given. `scale` multiplies the loss.
        """
        random = np.random.default_rng(seed)
        targets = self.exact_targets if targets is None else targets
        x, g = np.zeros((2, self.a.shape[1]))
        weights = torch.from_numpy(x)
        weights.grad = torch.from_numpy(g)
        optimizer = make([weights])
        while True:
            rows = EVERY_ROW if batch is None else random.integers(len(self.a), size=batch)
            g[:] = scale * self.gradient(x, rows)
            optimizer.step(loss=scale * self.losses(x, rows).mean(), target=scale * targets[rows].mean())
            yield x.copy(), rows
