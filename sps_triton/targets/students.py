"""Binds a `Teacher` or a `Column` to the module that is trained, under any host.

Each forward of that module marks its loss in the optimizer's window, where a backward finds its target.
"""

import inspect
import weakref
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from ..engine.marks import Marks
from ..optim import PolyakOptimizer
from .scoring.column import Column
from .source import ITEMS, Batch, LossSource
from .teachers.losses import divides_by_items, own_loss
from .teachers.teacher import Teacher
from .vocabulary import Vocabulary, transformers_model


class Student:
    """The hooks of a bound module, and what they know of it."""

    def __init__(self, module: Module | None = None) -> None:
        self.module = weakref.ref(module) if module is not None else lambda: None
        self.optimizers: weakref.WeakSet[PolyakOptimizer] = weakref.WeakSet()
        self.tokenizer: object = None
        self.vocabulary: Vocabulary | None = None
        self.columns: Batch = {}
        """Those that a host has taken out of the batch before the forward."""
        self._divides: bool | None = None
        self._waiting: list[tuple[Marks, int, LossSource, Batch]] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy or a pickle of the module is not bound, and never takes the teacher along."""
        return Student, ()

    def take_columns(self, inputs: Batch) -> Batch:
        names = {o.target.name for o in self.optimizers if isinstance(o.target, Column)}
        return {name: inputs.pop(name) for name in names & inputs.keys()}

    @torch._disable_dynamo
    def before(self, module: Module, args: tuple, kwargs: Batch) -> tuple[tuple, Batch] | None:
        if module is not self.module():  # a copy, or one of DataParallel's replicas
            return None
        columns, waiting = self.columns | self.take_columns(kwargs), []
        for optimizer in self.optimizers if torch.is_grad_enabled() else ():
            if isinstance(source := optimizer.target, Teacher):
                _ = source.model  # sharding it between the student's forward and backward is not safe
            if isinstance(source, LossSource):
                self.vocabulary = self.vocabulary or Vocabulary.of(module, self.tokenizer)
                batch, marks = self._arguments(module, args, kwargs) | columns, optimizer.window.marks
                waiting.append((marks, marks.count, source, batch))
        self._waiting = waiting
        return args, kwargs

    @torch._disable_dynamo
    def after(self, module: Module, args: tuple, output: object) -> object:
        while self._waiting and module is self.module():
            marks, since, source, batch = self._waiting.pop()
            target = partial(source.loss, batch, self.vocabulary)
            output = marks.mark(output, own_loss(output, batch), target, since)
        return output

    def _arguments(self, module: Module, args: tuple, kwargs: Batch) -> Batch:
        """All by name, and without a count of labels that the module ignores."""
        batch = dict(kwargs)
        if args:
            inner = transformers_model(module) or module
            while isinstance(wrapped := getattr(inner, "_orig_mod", getattr(inner, "module", None)), Module):
                inner = wrapped
            batch.update(zip(list(inspect.signature(type(inner).forward).parameters)[1:], args, strict=False))
        if batch.get(ITEMS) is not None and batch.get("labels") is not None:
            if self._divides is None:
                self._divides = divides_by_items(module, batch)
            if not self._divides:
                del batch[ITEMS]
        return batch


def bind(optimizer: PolyakOptimizer, module: Module, dtype: torch.dtype | None = None) -> Student | None:
    """Let the forwards of `module` give the optimizer's targets, if it has a `Teacher` or a `Column`.

    `module` is the outermost wrapper, and `dtype` what mixed precision makes it compute in.
    """
    if not isinstance(optimizer.target, LossSource):
        return None
    student = vars(module).get("_polyak_student")
    if student is None or student.module() is not module:
        student = vars(module)["_polyak_student"] = Student(module)
        module.register_forward_pre_hook(student.before, with_kwargs=True, prepend=True)
        module.register_forward_hook(student.after)
    if isinstance(optimizer.target, Teacher) and optimizer not in student.optimizers:
        optimizer.target.follow(module, dtype)
    student.optimizers.add(optimizer)
    return student


@torch._disable_dynamo
def give_target(optimizer: PolyakOptimizer, loss: Tensor) -> None:
    """Before a backward, set its target in the units of `loss`, unless a number or `set_target` serves."""
    window = optimizer.window
    if window.has_next_target:
        return
    if (target := window.marks.target(loss)) is not None:
        window.set_next_target(target)
    elif isinstance(optimizer.target, LossSource):
        raise RuntimeError(
            f"The target is {optimizer.target!r}, but this loss is not the one that the prepared model "
            "returned for a batch with labels. Backpropagate model(**batch).loss, or call "
            "sps_triton.set_target(opt, teacher.loss(batch)) before the backward, in your loss's units."
        )
