"""The Trainer of Transformers. Its losses arrive through Accelerate; this keeps our optimizer there."""

from types import ModuleType

from . import logs, model_card, schedule, set_up, time_limit
from .host import HOST
from .set_up import use_optimizer

__all__ = ["install", "model_card", "time_limit", "use_optimizer"]


def install(module: ModuleType) -> None:
    trainer = getattr(module, "Trainer", None) or module
    HOST.patch(trainer, "_validate_args", set_up.validate_args)
    HOST.patch(trainer, "_inner_training_loop", set_up.training_loop)
    HOST.patch(trainer, "_prepare_for_training", set_up.prepare_for_training)
    HOST.patch(trainer, "create_optimizer", set_up.create_optimizer)
    HOST.patch(trainer, "create_scheduler", schedule.create_scheduler)
    HOST.patch(trainer, "_clip_grad_norm", logs.clip_grad_norm)
    HOST.patch(trainer, "_get_grad_norm", logs.get_grad_norm)
    HOST.patch(trainer, "log", logs.log)
