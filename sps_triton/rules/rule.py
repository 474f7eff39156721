"""What a rule is given, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..formulas.primitives import Formula, Value, sqrt, where
from ..formulas.scalars import ratio


class Step(NamedTuple):
    """The figures of the global batch, in float64."""

    t: Value  # counts accepted steps from 1
    loss: Value
    last_loss: Value
    target: Value
    norm: Value  # N
    inner: Value  # Σ g·d
    grad_norm: Value
    weights: Value  # how many are trained
    normalised: Value  # whether each element of the direction has a size of about 1, as Adam's has
    spread: Value  # what `lr` has reached above 1 only through the ratios between groups; else 1


class Choice(NamedTuple):
    size: Value  # η, before the warm-up, `max_step` and `lr`
    bound: Value  # the index of what set it, among the rule's `bounds`
    ramp: Value  # the rule's own warm-up, as a factor: `warmup_steps` replaces it
    unit: Value  # this and the rest are as in `records.Move`
    clip: Value
    pull: Value


class Weights(NamedTuple):
    """What a survey of the trained weights has found, over all ranks."""

    size: int
    width: float  # the geometric mean side of their matrices
    fresh: bool  # whether they look untrained
    adapter: bool  # whether they look like LoRA's
    told: bool | None = None  # the `fresh` argument
    normalised: bool = True  # as in `Step`


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    choose: Formula
    """From a `Step` and a tuple of the state, a `Choice` and the new state."""
    state: tuple[str, ...]
    """The names of the scalars that it keeps. They start at zero, and are saved."""
    bounds: tuple[str, ...] = ("polyak",)
    exact: bool = False
    """Whether it needs Σ g²/D and Σ g·d. If not, the reduce reads the gradient alone."""
    start: Callable[[Weights, Mapping[str, float]], Mapping[str, float]] | None = None
    """Changes to the state, from a survey: at the first step, after a load, and when more weights train."""
    concern: Callable[[str, Mapping[str, float]], str] = lambda bound, state: ""
    """What to tell the user when this bound has set the step for a while, if anything."""


def element_size(step: Step, norm: Value) -> Value:
    """The root mean square of the direction's elements, for a gradient whose N is `norm`."""
    return where(step.normalised, 1.0, sqrt(ratio(norm, step.weights)))
