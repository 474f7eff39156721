"""Closed forms of inf f_i for a linear model with an L2 term: the targets of SPS_max.

Sample i has features a and the loss f_i(x) = φ(⟨a, x⟩) + (l2/2)·‖x‖². Each function takes the features as
rows and returns one value for each row. The mean over a minibatch is a lower bound of that batch's loss.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

# Enough to shrink any bracket to float64's resolution.
BISECTIONS = 64


def squared_loss(features: Tensor, labels: Tensor, l2: float) -> Tensor:
    """inf f_i for φ(u) = ½(u − y)², which is l2·y² / (2·(l2 + ‖a‖²))."""
    strength = _strength(features, l2)
    if labels.shape != strength.shape:
        raise ValueError(
            f"labels have shape {tuple(labels.shape)} but features have rows {tuple(strength.shape)}: "
            "pass one label for each row."
        )
    return _like(features, labels.double().square() / (2 * (1 + strength)))


def exponential_loss(features: Tensor, l2: float) -> Tensor:
    """inf f_i for φ(u) = exp(−y·u) with y = ±1, which is exp(−W)·(1 + W/2) for W = LambertW(‖a‖²/l2)."""
    margin = _best_margin(_strength(features, l2), slope=lambda m: torch.exp(-m))
    return _like(features, torch.exp(-margin) * (1 + margin / 2))


def logistic_loss(features: Tensor, l2: float) -> Tensor:
    """inf f_i for φ(u) = log(1 + exp(−y·u)) with y = ±1, which is the maximum of H(p) − p²‖a‖²/(2·l2)."""
    margin = _best_margin(_strength(features, l2), slope=lambda m: torch.sigmoid(-m))
    return _like(features, torch.sigmoid(-margin) * margin / 2 - F.logsigmoid(margin))


def _strength(features: Tensor, l2: float) -> Tensor:
    """‖a‖²/l2 for each row."""
    if not 0 < l2 < math.inf:
        raise ValueError(f"l2={l2} must be positive and finite. With no L2 term, use the target 0.")
    if features.ndim == 0:
        raise ValueError("features is a scalar: pass one sample's features, or a matrix with a row for each.")
    return features.detach().double().square().sum(-1).to_dense() / l2


def _best_margin(strength: Tensor, slope: Callable[[Tensor], Tensor]) -> Tensor:
    """The margin m = y·⟨a, x⟩ of the minimiser, which solves m = strength·slope(m) for slope = −φ′."""
    low, high = torch.zeros_like(strength), strength.log1p()
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        below = middle < strength * slope(middle)
        low, high = torch.where(below, middle, low), torch.where(below, high, middle)
    return high


def _like(features: Tensor, values: Tensor) -> Tensor:
    return values.to(torch.promote_types(features.dtype, torch.float32))
