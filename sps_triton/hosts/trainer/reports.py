"""What the Trainer reports of the optimizer: the step's figures in its logs, and its name in the card."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from ...optim import find_optimizer, stats
from ..registry import Original
from .by_name import described
from .host import TRAINER, WHERE, Trainer

_LOGGED = ("grad_norm", "step_size", "fresh", "target", "gap")
_NORM = {"why": "The step computes the norm anyway.", "otherwise": "A step reads the gradient once more."}


@TRAINER.patch(f"{WHERE}._clip_grad_norm", **_NORM)
def _clip_grad_norm(original: Original[object], trainer: Trainer, *args: object, **kwargs: object) -> object:
    return None if find_optimizer(trainer) else original(trainer, *args, **kwargs)


@TRAINER.patch(f"{WHERE}._get_grad_norm", **_NORM)
def _get_grad_norm(original: Original[object], trainer: Trainer, *args: object, **kwargs: object) -> object:
    if find_optimizer(trainer) is None:
        return original(trainer, *args, **kwargs)
    if not trainer.is_deepspeed_enabled:
        trainer.accelerator.unscale_gradients()  # callbacks that read the gradients expect them unscaled
    return None


def add_figures(trainer: Trainer) -> None:
    """The callback comes first, so that every reporter gets what it adds."""
    if _callback() not in (callbacks := trainer.callback_handler.callbacks):
        callbacks.insert(0, _callback())


@cache
def _callback() -> object:
    from transformers import TrainerCallback

    class PolyakFigures(TrainerCallback):
        def on_log(self, args: object, state: Any, control: object, logs: dict, **held: object) -> None:
            if "loss" in logs and "learning_rate" in logs and find_optimizer(held["optimizer"]):
                figures: Mapping[str, Any] = stats(held["optimizer"])
                added = {name: float(figures[name]) for name in _LOGGED}
                added[f"bound_{figures['bound']}"] = 1  # reporters take only numbers
                if figures["skipped"]:
                    added["skipped_steps"] = figures["skipped"]
                for entry in (logs, *state.log_history[-1:]):
                    entry.update(added)

    return PolyakFigures()


@TRAINER.patch(
    "transformers.modelcard:extract_hyperparameters_from_trainer",
    why="The model card names the optimizer that trained.",
    otherwise="The card names AdamW.",
)
def _hyperparameters(original: Original[dict[str, object]], trainer: Trainer) -> dict[str, object]:
    found = original(trainer)
    if (optimizer := find_optimizer(trainer)) is not None:
        listed = ", ".join(f"{name}={value}" for name, value in described(optimizer).items())
        found.update(learning_rate="chosen at each step", optimizer=f"{optimizer.name} with {listed}")
    return found
