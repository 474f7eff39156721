"""Looks at the trained weights before the first step: how wide the model is, and whether it is untrained."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.choice import scalar_device
from ..rules.rule import Weights
from ..sharding import Part, Ranks, add_up_over

# The kurtosis about zero of each distribution that weights are drawn from, and its standard error times √n.
UNIFORM = (1.8, 1.15)
DISTRIBUTIONS = (UNIFORM, (2.366, 2.0), (2.829, 3.4), (3.0, 4.9))  # normals cut at 2σ, at 3σ, and whole
# A sample may miss by this many standard errors and this much more: orthogonal matrices are not quite normal.
ERRORS, SLACK = 3.0, 0.02
# The share of the matrices, and of the vectors, that must look untouched.
QUORUM = 2 / 3
# Half of an adapter's matrices start at zero. A network that zeroes its residual branches has a third.
ADAPTER = 0.4
# A tensor of three dimensions is a convolution if the last is this short, and otherwise a stack of experts.
KERNEL = 7
# A convolution is wider by this power of its taps: halfway between ignoring them and counting all as inputs.
TAPS = 0.25

_CHUNK = 1 << 20


class _Totals(NamedTuple):
    """Sums over the tensors."""

    size: float = 0
    matrices: float = 0
    drawn: float = 0  # matrices that look untouched
    zero: float = 0
    vectors: float = 0
    plain: float = 0  # vectors that look untouched
    weight: float = 0  # of the mean in `log_side`
    log_side: float = 0
    other_weight: float = 0  # the same for vectors and stacks, which count only if there is nothing else
    other_log_side: float = 0


def survey(parts: Iterable[Part], ranks: Ranks, device: torch.device) -> Weights:
    """Each tensor is judged whole, so the result does not depend on how they are spread over the ranks."""
    spread = defaultdict(list)
    for part in parts:
        if part.size:
            spread[part.groups].append((part, _moments(part.values).to(device)))
    rows = [list(_Totals())]
    for groups, members in spread.items():
        moments = torch.stack([sums for _, sums in members])
        add_up_over(groups, moments)
        for (part, _), sums in zip(members, moments.tolist(), strict=True):
            rows.append([term / part.holders for term in _terms(part, *sums)])
    totals = torch.tensor(rows, dtype=torch.float64, device="cpu").sum(0).to(device)
    if ranks.size > 1:
        ranks.add_up(totals)

    found = _Totals(*totals.tolist())
    size, matrices, drawn, zero, vectors, plain = map(round, found[:6])
    adapter = drawn > zero >= ADAPTER * matrices
    fresh = drawn >= QUORUM * matrices and plain >= QUORUM * vectors and not adapter
    log_side, weight = (
        (found.log_side, found.weight) if found.weight else (found.other_log_side, found.other_weight)
    )
    return Weights(size=size, width=math.exp(log_side / (weight or 1)), fresh=fresh, adapter=adapter)


def _moments(values: Tensor) -> Tensor:
    """Σ x² and Σ x⁴."""
    home = scalar_device(values.device)
    squares = (chunk.to(home).double().square() for chunk in values.detach().reshape(-1).split(_CHUNK))
    return torch.stack([torch.stack([chunk.sum(), chunk.square().sum()]) for chunk in squares]).sum(0)


def _terms(part: Part, second: float, fourth: float) -> _Totals:
    size, shape = part.size, part.shape
    kurtosis = size * fourth / second / second if second else 1.0
    constant = abs(kurtosis - 1) < 1e-12

    def is_from(mean: float, error: float) -> bool:
        return abs(kurtosis - mean) < ERRORS * error / math.sqrt(size) + SLACK

    if len(shape) < 2:
        terms = _Totals(size, vectors=1, plain=constant or is_from(*UNIFORM))
    else:
        drawn = constant or any(is_from(*distribution) for distribution in DISTRIBUTIONS)
        terms = _Totals(size, matrices=1, drawn=drawn, zero=second == 0)
    # The side of a square as large as the two longest dimensions: a host may cut either without saying which.
    rest = math.prod(sorted(shape)[:-2])
    side = math.sqrt(size / rest)
    # With this weight neither a router's narrow matrix nor a large embedding moves the mean far.
    weight = math.sqrt(side)
    # Expert parallelism regroups stacks, and must not change the step.
    if len(shape) < 2 or (len(shape) == 3 and shape[-1] > KERNEL):
        return terms._replace(other_weight=weight, other_log_side=weight * math.log(side))
    return terms._replace(weight=weight, log_side=weight * math.log(side * rest**TAPS))
