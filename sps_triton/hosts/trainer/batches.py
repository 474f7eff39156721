"""Gives each of the Trainer's micro-batches its target."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...optim import PolyakOptimizer, find_optimizer
from ...targets import Column, LossSource, Teacher, from_config
from ...targets.source import ITEMS, Batch
from .. import loss_graph, students
from ..accelerate import compute_dtype
from ..patching import shadowed
from .deepspeed import our_options


class _ColumnCollator:
    """Carries the column past a collator, which might drop it, pad it or join it."""

    def __init__(self, collator: Callable[..., Any], column: Column, training: bool) -> None:
        self.collator, self.column, self.training = collator, column, training

    def __call__(self, examples: list[Any]) -> Any:
        name = self.column.name
        if not all(isinstance(example, Mapping) and name in example for example in examples):
            if self.training:
                raise self.column.missing("an example of the training set", list(examples[0]))
            return self.collator(examples)
        batch = self.collator([{key: e[key] for key in e if key != name} for e in examples])
        if self.training:
            batch[name] = torch.stack([torch.as_tensor(example[name]) for example in examples])
        return batch


def _target(trainer: Any) -> Any:
    """The optimizer's target, also before DeepSpeed has built it from the config."""
    if (optimizer := find_optimizer(trainer)) is not None:
        return optimizer.target
    return from_config((our_options(trainer) or {}).get("target"))


def get_dataloader(
    original: Callable[..., Any], trainer: Any, dataset: Any, *args: Any, **kwargs: Any
) -> Any:
    column = _target(trainer)
    if not isinstance(column, Column):
        return original(trainer, dataset, *args, **kwargs)
    training = kwargs.get("is_training", False)
    present = getattr(dataset, "column_names", None)
    transformed = getattr(dataset, "format", {}).get("type") == "custom"
    if training and isinstance(present, list) and column.name not in present and not transformed:
        raise column.missing("the training set", present)
    trainer._set_signature_columns_if_needed()
    collator = _ColumnCollator(trainer.data_collator, column, training)
    with shadowed(
        trainer, _signature_columns=[*trainer._signature_columns, column.name], data_collator=collator
    ):
        return original(trainer, dataset, *args, **kwargs)


def student_of(trainer: Any, optimizer: PolyakOptimizer, model: Module) -> students.Student | None:
    student = students.bind(optimizer, model, compute_dtype(trainer.accelerator))
    if student is not None:
        student.tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    return student


def training_step(
    original: Callable[..., Tensor], trainer: Any, model: Module, inputs: Any, *args: Any, **kwargs: Any
) -> Tensor:
    optimizer = find_optimizer(trainer)
    if optimizer is None:
        return original(trainer, model, inputs, *args, **kwargs)
    student = student_of(trainer, optimizer, model)
    inputs = inputs if student is None else copy.copy(inputs)
    compute_loss = partial(_compute_loss, trainer.compute_loss, trainer, optimizer, student)
    with (
        shadowed(trainer, compute_loss=compute_loss),
        student.columns_aside(inputs) if student else nullcontext(),
    ):
        return original(trainer, model, inputs, *args, **kwargs)


def _compute_loss(
    original: Callable[..., Any],
    trainer: Any,
    optimizer: PolyakOptimizer,
    student: students.Student | None,
    model: Module,
    inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    window, source = optimizer.window, optimizer.target
    batch = None if student is None else dict(inputs)  # compute_loss may take the labels out
    already_set = window.has_next_target
    result = original(model, inputs, *args, **kwargs)
    loss = result[0] if isinstance(result, tuple) else result
    if already_set or getattr(loss, "grad_fn", None) is None:
        return result
    if window.has_next_target:
        # It was set inside compute_loss, whose author cannot see the division that follows.
        students.tie_next_target(optimizer, loss)
    elif student and batch and isinstance(source, LossSource) and not loss_graph.is_marked(loss, source):
        if type(trainer).compute_loss.__module__.startswith("trl."):
            raise unsupported(trainer, source)
        items = kwargs.get(ITEMS)
        loss_graph.mark(
            loss, source, partial(teachers_loss, original, trainer, source, student, batch, items)
        )
    return result


def teachers_loss(
    compute_loss: Callable[..., Tensor],
    trainer: Any,
    teacher: LossSource,
    student: students.Student,
    batch: Batch,
    items: Any,
) -> Tensor:
    """For a loss that is computed outside the model: the same computation, on the teacher."""
    if not isinstance(teacher, Teacher):
        raise unsupported(trainer, teacher)
    calls: list[None] = []
    with (
        teacher.running(batch, student.vocabulary) as inputs,
        teacher.model.register_forward_pre_hook(lambda *_: calls.append(None)),
    ):
        loss = compute_loss(teacher.model, inputs, num_items_in_batch=items)
    if not calls:
        raise unsupported(trainer, teacher)
    return loss.float().mean()


def unsupported(trainer: Any, source: LossSource) -> ValueError:
    return ValueError(
        f"The loss of this {type(trainer).__name__} is not the model's own cross-entropy, and {source!r} "
        "cannot give its counterpart. Leave the target at 0, or call sps_triton.set_target(self, value) in "
        "compute_loss. A live Teacher also serves label smoothing, compute_loss_func, and a compute_loss "
        "that calls the model that it is given."
    )
