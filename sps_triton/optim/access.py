"""Reaching the optimizer through whatever wraps it."""

from ..engine.tracker import Stats
from ..engine.window import Scalar
from .base import PolyakOptimizer

# The attributes under which hosts keep what they wrap, and a bound on how deep that goes.
_WRAPPED = ("optimizer", "optim")
_DEPTH = 8


def find_optimizer(obj: object) -> PolyakOptimizer | None:
    """The Polyak optimizer that `obj` is or wraps, if there is one."""
    for _ in range(_DEPTH):
        # Lightning's wrappers make themselves subclasses of what they wrap.
        if obj is None or (isinstance(obj, PolyakOptimizer) and "window" in vars(obj)):
            return obj
        obj = next((inner for name in _WRAPPED if (inner := getattr(obj, name, None)) is not None), None)
    return None


def _require(obj: object) -> PolyakOptimizer:
    optimizer = find_optimizer(obj)
    if optimizer is None:
        raise TypeError(
            f"This {type(obj).__name__} holds no Polyak optimizer: pass the optimizer, or "
            "the DeepSpeed engine, prepared optimizer or Trainer that wraps it."
        )
    return optimizer


def set_target(obj: object, value: Scalar) -> None:
    """Give the next backward its own target, in the units of the loss that is given to it.

    `obj` is the optimizer or anything that wraps it. The value serves once.
    """
    _require(obj).window.set_next_target(value)


def stats(obj: object) -> Stats:
    """The counts of accepted and skipped steps, and the figures of the last accepted one.

    The keys are `step`, `skipped`, `step_size`, `bound`, `fresh`, `loss`, `target`, `gap` and `grad_norm`;
    all describe the global batch. This waits for the device, but for no other rank.
    """
    return _require(obj).tracker.stats()
