"""g/D in place of the gradient, with the averaging of `ima`: v ← β₂·v + (1 − β₂)·g², and D = √v̂ + ε."""

import math

from ..formulas.primitives import Value, cast, exp, magnitude, sqrt
from ..formulas.records import Group, Move
from . import ima
from .direction import Direction, Options
from .ima import prepare as prepare_averaging
from .ima import update as average


def read(group: Options) -> Group:
    momentum, beta2 = group["betas"][0], float(group["betas"][1])
    log_beta2 = math.log(beta2) if beta2 else -math.inf
    return ima.with_momentum(group, momentum)._replace(beta2=beta2, log_beta2=log_beta2, eps=group["eps"])


def prepare(group: Group, move: Move, t: Value, real: Value) -> Value:
    correction = 1 / (1 - exp(t * group.log_beta2))
    moment = (
        cast(group.beta2, real),
        cast(1 - group.beta2, real),
        cast(correction, real),
        cast(group.eps, real),
    )
    return prepare_averaging(group, move, t, real), moment


def precondition(g: Value, v: Value, c: Value) -> Value:
    """g/D, and the new v."""
    beta2, gain, correction, eps = c[1]
    v = beta2 * v + gain * g * g
    return g / (sqrt(v * correction) + eps), v


def measure(g: Value, d: Value, v: Value, c: Value) -> Value:
    return g * precondition(g, v, c)[0], g * d


def estimate(g: Value, d: Value, v: Value, c: Value) -> Value:
    """D is about the size of g."""
    return magnitude(g), g - g


def update(x: Value, g: Value, d: Value, v: Value, c: Value) -> Value:
    direction, v = precondition(g, v, c)
    return average(x, direction, d, v, c[0])


DIRECTION = Direction(
    state=("exp_avg", "exp_avg_sq"),
    normalised=True,
    read=read,
    prepare=prepare,
    measure=measure,
    estimate=estimate,
    update=update,
)
