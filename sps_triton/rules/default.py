"""The default rule: Polyak's step, between a cap and a floor that are set in weight space.

The value of a loss also moves with its weight, its offset and the data, so it can only place the step between
those bounds. They follow from the model's width. docs/results.md says how the constants were chosen.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..formulas.primitives import Value, magnitude, sqrt, where
from ..formulas.scalars import follow, maximum, minimum, ratio
from .rule import Choice, Rule, Step, Weights, element_size


class Bounds(NamedTuple):
    """The first three are steps of one weight, times the width."""

    cap: float
    noise: float  # the cap for a loss that changes by its own size from batch to batch
    floor: float
    reach: float  # the multiple of the loss that Polyak's step asks for
    ramp: float  # the steps of the warm-up


FRESH = Bounds(cap=1.2, noise=0.15, floor=0.25, reach=6.0, ramp=100.0)
TRAINED = Bounds(cap=0.7, noise=0.7, floor=0.005, reach=0.55, ramp=15.0)
ADAPTER = TRAINED._replace(cap=0.25, noise=0.25)

MEMORY, LONG_MEMORY = 10.0, 30.0  # the steps in a mean, and in that of the loss's changes
CLIP = 2.0  # the longest gradient, over the mean of their lengths
FAR = 10.0  # a value that is this many times another is of a different order
PATIENCE = 200.0  # once the loss's squared changes add up to this, the step falls as 1/√t
# α = PULL / (t + DELAY), for t up to LAST. At a smaller α, bf16 state would round by more than it moves.
PULL, DELAY, LAST = 12.0, 60.0, 6084.0
# Momentum is stale once the loss is this factor above its mean over that many steps, as in a game.
RISE, PAST = 1.05, 100.0


def choose(step: Step, state: Value) -> Value:
    cap, noise, floor, reach, ramp, age, loss, past, change, unrest, norm, length, longest = state
    age += 1
    # A batch with an outlying gradient is scaled down whole, in the update and in the means.
    limit = CLIP * maximum(length, longest / FAR)
    clip = where((step.grad_norm > limit) & (limit > 0), ratio(limit, step.grad_norm), 1.0)
    length = follow(length, clip * step.grad_norm, age, MEMORY)
    longest = maximum(longest, length)
    norm = follow(norm, clip * where(step.normalised, 1.0, clip) * step.norm, age, MEMORY)
    # A target counts once the loss is near it, and not on a batch where the loss has passed it.
    gap, whole = step.loss - step.target, magnitude(step.loss)
    entry = clip * where(gap > 0, minimum(whole, FAR * gap), whole)
    loss = follow(loss, where(loss > 0, minimum(entry, FAR * loss), entry), age, MEMORY)
    jump = where(age > 1, ratio(magnitude(step.loss - step.last_loss), loss), 0.0)
    change = follow(change, minimum(jump, 1.0), age, LONG_MEMORY)
    unrest += change * change
    past = follow(past, loss, age, PAST)
    stale = maximum(ratio(loss, past) - RISE - change, 0.0)

    unit = element_size(step, norm)
    polyak = reach * ratio(loss, norm) * unit
    upper = where(noise < cap * sqrt(change), ratio(noise, sqrt(change)), cap)
    lower = floor * minimum(ratio(FAR * length, longest), 1.0)  # it sinks with a vanishing gradient
    move = maximum(minimum(polyak, upper), lower)
    choice = Choice(
        size=ratio(move, unit * step.spread * sqrt(1 + unrest / PATIENCE)),
        bound=where(move == polyak, 0.0, where(move == cap, 1.0, where(move == upper, 2.0, 3.0))),
        ramp=age / maximum(age, ramp),
        unit=unit,
        clip=clip,
        pull=minimum(PULL / (minimum(step.t, LAST) + DELAY) + stale, 0.5),
    )
    return choice, (cap, noise, floor, reach, ramp, age, loss, past, change, unrest, norm, length, longest)


def start(weights: Weights, state: Mapping[str, float]) -> Mapping[str, float]:
    """Set the bounds and begin the ramp, unless the run has done so for as many weights."""
    if state.get("weights", -1) >= weights.size and weights.told in (None, state["fresh"]):
        return {}
    fresh = weights.fresh if weights.told is None else weights.told
    bounds = FRESH if fresh else ADAPTER if weights.adapter else TRAINED
    scaled = {name: getattr(bounds, name) / weights.width for name in ("cap", "noise", "floor")}
    found = {**bounds._asdict(), **scaled, "age": 0.0, "fresh": fresh, "weights": weights.size}
    if (size := state.get("inherited")) and "weights" not in state and weights.told is None:
        # A run from an earlier format keeps the step size that it had.
        cap = size * (1.0 if weights.normalised else math.sqrt(state["mean_norm"] / weights.size))
        reach = ratio(size * state["mean_norm"], state["mean_loss"])
        found |= {"cap": cap, "noise": cap, "floor": cap / FAR, "reach": reach, "age": state["step"]}
    return found


def concern(bound: str, state: Mapping[str, float]) -> str:
    return (bound == "floor" and not state["fresh"]) * (
        "takes its shortest step, since the loss is next to zero while its gradient is not. A "
        "policy-gradient surrogate such as GRPO's does this. That step is near the rates that are usual for "
        "large language models. If yours learns too slowly, raise lr, or give the loss a value that falls: "
        "loss - loss.detach() + (best_reward - reward.mean())."
    )


RULE = Rule(
    choose=choose,
    state=(
        *Bounds._fields,
        "age",
        "mean_loss",
        "past_loss",
        "mean_change",
        "unrest",
        "mean_norm",
        "mean_length",
        "longest",
    ),
    bounds=("polyak", "cap", "noise", "floor"),
    start=start,
    concern=concern,
)
