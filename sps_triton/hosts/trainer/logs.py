"""The step's figures in the Trainer's logs."""

from functools import cache
from typing import Any, cast

from ...optim import find_optimizer, stats
from ..registry import Original
from .host import TRAINER, WHERE, Trainer

_LOGGED = ("grad_norm", "step_size", "fresh", "target", "gap")
_NORM = {
    "why": "The step computes the norm anyway.",
    "otherwise": "A step has one more pass over the gradient.",
}


@TRAINER.patch(f"{WHERE}._clip_grad_norm", **_NORM)
def _clip_grad_norm(original: Original[object], trainer: Trainer, *args: Any, **kwargs: Any) -> object:
    return None if find_optimizer(trainer) else original(trainer, *args, **kwargs)


@TRAINER.patch(f"{WHERE}._get_grad_norm", **_NORM)
def _get_grad_norm(original: Original[object], trainer: Trainer, *args: Any, **kwargs: Any) -> object:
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
        def on_log(
            self, args: object, state: Any, control: object, logs: dict[str, Any], **given: Any
        ) -> None:
            if "loss" in logs and "learning_rate" in logs and find_optimizer(given["optimizer"]):
                figures = stats(given["optimizer"])
                # Reporters take only numbers, so the bound's name is in the key.
                added = {name: float(cast(dict, figures)[name]) for name in _LOGGED} | {
                    f"bound_{figures['bound']}": 1
                }
                if figures["skipped"]:
                    added["skipped_steps"] = figures["skipped"]
                for entry in (logs, *state.log_history[-1:]):
                    entry.update(added)

    return PolyakFigures()
