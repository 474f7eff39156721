"""TRL's SFTTrainer, which builds its loss outside the model and records metrics while it does."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..optim import find_optimizer
from ..targets import LossSource, students
from ..targets.source import ITEMS, Batch
from .registry import Host, Original
from .trainer.batches import teachers_loss
from .trainer.host import Trainer


@Host("trl").patch(
    "trl.trainer.sft_trainer:SFTTrainer.compute_loss",
    why="Its loss gets the teacher's, without the teacher entering its metrics.",
    otherwise="A `Teacher` or `Column` is refused, as under TRL's other trainers.",
)
def _compute_loss(
    original: Original[Tensor], trainer: Trainer, model: Module, inputs: Batch, *args: Any, **kwargs: Any
) -> Tensor:
    import transformers

    optimizer = find_optimizer(trainer)
    if not (optimizer and isinstance(source := optimizer.target, LossSource) and torch.is_grad_enabled()):
        return original(trainer, model, inputs, *args, **kwargs)
    student, marks = students.bind(optimizer, model), optimizer.window.marks
    batch, items, since = dict(inputs), kwargs.get(ITEMS), marks.count
    result = original(trainer, model, inputs, *args, **kwargs)
    if student is None or trainer.args.loss_type != "nll":
        return result
    stock = partial(transformers.Trainer.compute_loss, trainer)
    if trainer.label_smoother is None and trainer.compute_loss_func is None:
        # The stock method scales a stand-in's loss as TRL scales the student's.
        loss = partial(source.loss, {**batch, **student.columns, ITEMS: items}, student.vocabulary)
        target = partial(stock, lambda **_: {"loss": loss()}, {}, num_items_in_batch=items)
    else:
        target = partial(teachers_loss, stock, trainer, student, batch, items)
    return marks.mark(result, result[0] if isinstance(result, tuple) else result, target, since)
