"""Nesterov's momentum: m ← β·m + (1 − β)·g,  x ← β·m + (1 − β)·g.

Here x is a piece of scratch. `matrices` orthogonalises it, and hands it to `sgd` as the weights' gradient.
"""

from ..formulas.primitives import Value, cast
from ..formulas.records import Group, Move
from . import adam
from .direction import Direction, Options

# The root mean square of an orthogonalised step's elements: about that of AdamW's (arXiv 2502.16982).
ELEMENT = 0.2


def read(group: Options) -> Group:
    if group["momentum"] == "average":
        raise ValueError('momentum="average" is not valid for SPSMuon: it must be a number in [0, 1).')
    return adam.read(group)._replace(nesterov=group["momentum"])


def prepare(group: Group, move: Move, t: Value, real: Value) -> Value:
    return cast(group.nesterov, real), cast(1 - group.nesterov, real)


def update(x: Value, g: Value, d: Value, v: Value, c: Value) -> Value:
    beta, gain = c
    d = beta * d + gain * g
    return beta * d + gain * g, d, v


DIRECTION = Direction(
    state=("exp_avg",),
    normalised=True,
    read=read,
    prepare=prepare,
    measure=adam.estimate,
    estimate=adam.estimate,
    update=update,
)
