"""The stochastic Polyak step as published (Gower et al., arXiv 2504.01898): η = [f − ℓ + Σ g·d]₊ / N."""

from ..formulas.primitives import Value
from ..formulas.scalars import follow, maximum, ratio
from .rule import Choice, Rule, Step, element_size

# The steps in the mean of N, which only the weight decay needs.
MEMORY = 20.0


def choose(step: Step, state: Value) -> Value:
    mean_norm = follow(state[0], step.norm, step.t, MEMORY)
    size = ratio(maximum(step.loss - step.target + step.inner, 0.0), step.norm)
    unit = element_size(step, mean_norm)
    return Choice(size=size, bound=0.0, ramp=1.0, unit=unit, clip=1.0, pull=0.0), (mean_norm,)


RULE = Rule(choose=choose, state=("mean_norm",), exact=True)
