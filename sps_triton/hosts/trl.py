"""TRL's SFTTrainer, which builds its loss outside the model and records metrics while it does."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..optim import find_optimizer
from ..targets import LossSource
from ..targets.source import ITEMS
from . import loss_graph
from .patching import Host
from .trainer import batches

HOST = Host("trl")


def install(module: ModuleType) -> None:
    # Without this patch a Teacher or Column is refused like that of any other TRL trainer.
    HOST.patch(getattr(module, "SFTTrainer", module), "compute_loss", _compute_loss, needed=False)


def _compute_loss(
    original: Callable[..., Any], trainer: Any, model: Module, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    optimizer = find_optimizer(trainer)
    source = None if optimizer is None else optimizer.target
    if optimizer is None or not isinstance(source, LossSource):
        return original(trainer, model, inputs, *args, **kwargs)
    batch, items = dict(inputs), kwargs.get(ITEMS)
    loss = original(trainer, model, inputs, *args, **kwargs)
    if getattr(loss, "grad_fn", None) is None or getattr(trainer.args, "loss_type", None) == "dft":
        return loss
    student = batches.student_of(trainer, optimizer, model)
    if student is None or loss_graph.is_marked(loss, source):
        return loss
    from transformers import Trainer

    stock = partial(Trainer.compute_loss, trainer)
    if trainer.label_smoother is not None or trainer.compute_loss_func is not None:
        loss_graph.mark(
            loss, source, partial(batches.teachers_loss, stock, trainer, source, student, batch, items)
        )
        return loss
    teachers = student.loss_of(source, {**batch, ITEMS: items})

    def scaled() -> Tensor:
        """The stock method scales a stand-in's loss as TRL scales the student's."""
        return stock(lambda **_: {"loss": teachers()}, {}, num_items_in_batch=items)

    loss_graph.mark(loss, source, scaled)
    return loss
