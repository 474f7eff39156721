"""Gives each of the Trainer's micro-batches its target."""

import copy
import reprlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...optim import PolyakOptimizer, find_optimizer
from ...targets import Column, Teacher, from_config, students
from ...targets.source import ITEMS, Batch
from ..accelerate import compute_dtype
from ..registry import Original, shadowed
from .deepspeed import our_options
from .host import TRAINER, WHERE, Trainer

TRAINER.replaces("Trainer", "compute_loss", why="A loss that is made outside the model needs its target too.")
_WHY = "A `Column` is not an unused column, and the collator must not see it."
COLUMNS = TRAINER.replaces("Trainer", "_signature_columns", "data_collator", why=_WHY)
SIGNATURE = TRAINER.uses("Trainer", "_set_signature_columns_if_needed", why="It lists the used columns.")
TRAINER.uses(
    "transformers.integrations.deepspeed",
    "_hf_deepspeed_config_weak_ref",
    why="A teacher is loaded under its own ZeRO settings, and then the student's are put back.",
    otherwise="Loading a teacher by its name fails.",
)


@dataclass
class _ColumnCollator:
    """Carries the column past a collator, which might drop it, pad it or join it."""

    collator: Callable[[list[Batch]], Batch]
    column: Column
    training: bool

    def __call__(self, examples: list[Batch]) -> Batch:
        name = self.column.name
        if not all(isinstance(example, Mapping) and name in example for example in examples):
            if self.training:
                raise self.column.missing("an example of the training set", list(examples[0]))
            return self.collator(examples)
        batch = self.collator([{key: e[key] for key in e if key != name} for e in examples])
        if self.training:  # as bits, since under DeepSpeed the Trainer casts a batch's floats
            batch[name] = self._stacked([example[name] for example in examples]).view(torch.int32)
        return batch

    def _stacked(self, values: list[Any]) -> Tensor:
        try:
            return torch.stack([torch.as_tensor(value, dtype=torch.float32) for value in values])
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{self.column!r} must hold numbers, as many for each example, and a batch has "
                f"{reprlib.repr(values)}: mend those examples, or take them out."
            ) from error


@TRAINER.patch(f"{WHERE}._get_dataloader", why="A `Column` must reach the training step.")
def _get_dataloader[T](original: Original[T], trainer: Trainer, *args: object, **kwargs: object) -> T:
    # DeepSpeed builds the optimizer of its config only after the loader.
    optimizer = find_optimizer(trainer)
    column = optimizer.target if optimizer else from_config((our_options(trainer) or {}).get("target"))
    if not isinstance(column, Column):
        return original(trainer, *args, **kwargs)
    COLUMNS.require(trainer)
    SIGNATURE.require(trainer)
    trainer._set_signature_columns_if_needed()
    collator = _ColumnCollator(trainer.data_collator, column, bool(kwargs.get("is_training")))
    kept = [*trainer._signature_columns, column.name]
    with shadowed(trainer, _signature_columns=kept, data_collator=collator):
        return original(trainer, *args, **kwargs)


def compute_loss(original: Original[Tensor], trainer: Trainer, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for the Trainer's during a training loop, at whose start the optimizer may not exist yet."""
    if torch.is_grad_enabled() and (optimizer := find_optimizer(trainer)):
        return _marked_loss(original, trainer, optimizer, *args, **kwargs)
    return original(*args, **kwargs)


def _marked_loss(
    original: Original[Tensor],
    trainer: Trainer,
    optimizer: PolyakOptimizer,
    model: Module,
    inputs: Batch,
    *args: object,
    **kwargs: object,
) -> Tensor:
    window, marks = optimizer.window, optimizer.window.marks
    already_set, since = window.has_next_target, marks.count
    if student := students.bind(optimizer, model, compute_dtype(trainer.accelerator)):
        student.tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        columns = student.take_columns(inputs := copy.copy(inputs))
        batch = dict(inputs)  # compute_loss may take the labels out
    with shadowed(student, columns=columns) if student else nullcontext():
        result = original(model, inputs, *args, **kwargs)
    loss = result[0] if isinstance(result, tuple) else result
    if already_set or not getattr(loss, "requires_grad", False):
        return result
    if window.has_next_target:
        # It was set inside compute_loss, whose author cannot see the division that follows.
        return marks.mark(result, loss, partial(torch.as_tensor, window.take_next_target()), since)
    if not student or marks.factors(loss):
        return result
    if type(trainer).compute_loss.__module__.startswith("trl."):
        raise unsupported(trainer)
    target = partial(teachers_loss, original, trainer, student, batch, kwargs.get(ITEMS))
    return marks.mark(result, loss, target, since)


def teachers_loss(
    compute_loss: Original[Tensor], trainer: Trainer, student: students.Student, batch: Batch, items: object
) -> Tensor:
    """For a loss that is computed outside the model: the same computation, on the teacher."""
    if not isinstance(teacher := getattr(find_optimizer(trainer), "target", None), Teacher):
        raise unsupported(trainer)
    calls: list[None] = []
    with (
        teacher.running(batch, student.vocabulary) as inputs,
        teacher.model.register_forward_pre_hook(lambda *_: calls.append(None)),
    ):
        loss = compute_loss(teacher.model, inputs, num_items_in_batch=items)
    if not calls:
        raise unsupported(trainer)
    return loss.float().mean()


def unsupported(trainer: Trainer) -> ValueError:
    return ValueError(
        f"The loss of this {type(trainer).__name__} is not the model's own cross-entropy, and the target "
        "cannot follow it. Leave the target at 0, or call sps_triton.set_target(self, value) in "
        "compute_loss. A live Teacher also serves label smoothing, compute_loss_func, and a compute_loss "
        "that calls the model that it is given."
    )
