"""FUVAL's step (Garrigos, Gower and Schaipp, arXiv 2307.14528): λτ = [f − s + δ]₊ / (δ/λ + N).

The optimizer passes the batch's mean of s as the target, and writes δ and δ/λ into the state.
"""

from ..formulas.primitives import Value, where
from ..formulas.records import Move, Run
from ..formulas.scalars import follow, maximum, ratio
from .published import MEMORY
from .rule import Choice, Rule, Step, element_size


def choose(step: Step, state: Value) -> Value:
    mean_norm, slack, damping = state
    mean_norm = follow(mean_norm, step.norm, step.t, MEMORY)
    size = ratio(maximum(step.loss - step.target + slack, 0.0), step.norm + damping)
    unit = element_size(step, mean_norm)
    choice = Choice(size=size, bound=0.0, ramp=1.0, unit=unit, clip=1.0, pull=0.0)
    return choice, (mean_norm, slack, damping)


def target_change(move: Move, run: Run, warmup_steps: int, slack: float, damping: float) -> Value:
    """γδ(τ − 1), which the last step adds to the target of each sample in its batch."""
    gamma = run.lr * ratio(run.step, maximum(run.step, warmup_steps))
    return where(move.skip_run == 0, damping * run.step_size - slack * gamma, 0.0)


RULE = Rule(choose=choose, state=("mean_norm", "slack", "damping"))
