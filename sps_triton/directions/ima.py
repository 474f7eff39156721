"""The gradient with momentum, as a moving average: d = z − x leads to an iterate z that takes whole steps.

d ← d − b·s,  x ← x − (1 − b)·s + α·d,  d ← (1 − α)·d,  for the whole step s
"""

from ..formulas.primitives import Value, cast, where
from ..formulas.records import Group, Move
from . import sgd
from .direction import Direction, Options
from .sgd import prepare as prepare_step
from .sgd import whole_step


def with_momentum(group: Options, momentum: float | str) -> Group:
    if momentum == "average":
        return sgd.read(group)._replace(plain_mean=1.0)
    return sgd.read(group)._replace(momentum=float(momentum))


def prepare(group: Group, move: Move, t: Value, real: Value) -> Value:
    plain, pulled = group.plain_mean != 0, move.pull > 0
    alpha = where(plain, 1 / (1 + t), where(pulled, move.pull, 1 - group.momentum))
    b = where(plain, 1.0, where(pulled, group.momentum, 1.0))
    averaging = cast(alpha, real), cast(1 - alpha, real), cast(b, real), cast(1 - b, real)
    return prepare_step(group, move, t, real), averaging


def measure(g: Value, d: Value, v: Value, c: Value) -> Value:
    return g * g, g * d


def update(x: Value, g: Value, d: Value, v: Value, c: Value) -> Value:
    alpha, rest, b, at_once = c[1]
    step = whole_step(x, g, c[0])
    d = d - b * step
    return x + (alpha * d - at_once * step), rest * d, v


# The state has Adam's names because DeepSpeed's checkpoint converters know no others.
DIRECTION = Direction(
    state=("exp_avg",),
    normalised=False,
    read=lambda group: with_momentum(group, group["momentum"]),
    prepare=prepare,
    measure=measure,
    estimate=sgd.measure,
    update=update,
)
