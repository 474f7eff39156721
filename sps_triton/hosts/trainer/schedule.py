"""Turns the rates in a schedule that was written for AdamW into fractions of its peak."""

from collections.abc import Mapping
from typing import Any

from ...engine.options import SMALLEST_LR
from ...optim import find_optimizer
from ..registry import Original, shadowed
from .host import TRAINER, WHERE, Trainer

_RATES = ("min_lr", "max_lr", "lr_end", "warmup_min_lr", "warmup_max_lr")
# Below this a `learning_rate` was meant for another optimizer: Muon's is 0.02, and prompt tuning's 0.03.
SMALLEST_MULTIPLIER = 0.1


def multiplier(learning_rate: float) -> float | None:
    """The Trainer's `learning_rate`, if it can be meant as our `lr`."""
    return learning_rate if learning_rate >= SMALLEST_MULTIPLIER else None


def as_multipliers(options: Mapping[str, Any], learning_rate: float, peak: float) -> dict[str, Any]:
    """`options` with each rate that is on the scale of Adam's `learning_rate` moved to that of `peak`."""

    def moved(name: str, rate: Any) -> Any:
        if isinstance(rate, list | tuple):
            return [moved(name, one) for one in rate]
        adams = isinstance(rate, int | float) and rate <= max(learning_rate, SMALLEST_LR * ("max" in name))
        return rate / learning_rate * peak if adams else rate

    # DeepSpeed's schedules state their own peak, which the Trainer's argument need not equal.
    stated = options.get("warmup_max_lr", 0)
    stated = max(stated) if isinstance(stated, list | tuple) else stated
    if isinstance(stated, int | float) and 0 < stated <= SMALLEST_LR:
        learning_rate = stated
    if learning_rate <= 0:
        return dict(options)
    return {name: moved(name, value) if name in _RATES else value for name, value in options.items()}


@TRAINER.patch(f"{WHERE}.create_scheduler", why="A schedule's rates on Adam's scale become multipliers.")
def _create_scheduler(
    original: Original[object], trainer: Trainer, num_training_steps: int, optimizer: object = None
) -> object:
    ours, args = find_optimizer(optimizer or trainer), trainer.args
    if ours is None or not args.lr_scheduler_kwargs:
        return original(trainer, num_training_steps, optimizer)
    options = as_multipliers(args.lr_scheduler_kwargs, args.learning_rate, ours.defaults["lr"])
    with shadowed(args, lr_scheduler_kwargs=options):
        return original(trainer, num_training_steps, optimizer)
