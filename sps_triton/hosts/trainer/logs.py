"""The step's figures in the Trainer's logs.

The step computes the gradient's norm anyway, so the Trainer's two passes over the gradient are left out.
"""

from collections.abc import Callable
from typing import Any

from ...optim import find_optimizer, stats


def clip_grad_norm(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if find_optimizer(trainer) is None:
        return original(trainer, *args, **kwargs)
    return None


def get_grad_norm(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if find_optimizer(trainer) is None:
        return original(trainer, *args, **kwargs)
    if not trainer.is_deepspeed_enabled:
        trainer.accelerator.unscale_gradients()  # callbacks that read the gradients expect them unscaled
    return None


def log(original: Callable[..., None], trainer: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    if "loss" in logs and "learning_rate" in logs and find_optimizer(trainer) is not None:
        figures = stats(trainer)
        logs.update({name: figures[name] for name in ("grad_norm", "step_size", "target", "gap")})
        if figures["skipped"]:
            logs["skipped_steps"] = figures["skipped"]
    original(trainer, logs, *args, **kwargs)
