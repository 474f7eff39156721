"""A learning-rate sweep that widens until its best rate is interior."""

import math
from collections.abc import Callable


def best_rate(loss_at: Callable[[float], float], start: float, factor: float = 2.0) -> float:
    """Walk a geometric grid from `start` to a rate that is no worse than either neighbour."""
    rate = start
    while True:
        losses = {r: loss_at(r) for r in (rate, rate / factor, rate * factor)}
        best = min(losses, key=losses.__getitem__)
        if math.isinf(losses[best]):
            if rate < start / factor**20:
                raise RuntimeError(f"The run diverged at every rate down to {rate:g}: check the data.")
            rate /= factor
        elif best == rate:
            return rate
        else:
            rate = best
