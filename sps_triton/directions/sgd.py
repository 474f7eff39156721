"""The gradient itself: x ← x − η·(g + decay·x)."""

from ..formulas.primitives import Value, cast
from ..formulas.records import Group, Move
from .direction import Direction, Options


def read(group: Options) -> Group:
    return Group(weight_decay=group["weight_decay"])


def prepare(group: Group, move: Move, t: Value, real: Value) -> Value:
    return cast(group.lr * move.size, real), cast(group.weight_decay * move.unit, real)


def measure(g: Value, d: Value, v: Value, c: Value) -> Value:
    return g * g, g - g


def whole_step(x: Value, direction: Value, c: Value) -> Value:
    eta, decay = c
    return eta * (direction + decay * x)


def update(x: Value, g: Value, d: Value, v: Value, c: Value) -> Value:
    return x - whole_step(x, g, c), d, v


DIRECTION = Direction(
    state=(), normalised=False, read=read, prepare=prepare, measure=measure, estimate=measure, update=update
)
