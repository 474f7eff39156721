"""Binds a `Teacher` or a `Column` to the module that is trained, under any host.

Each forward of that module leaves a mark on its loss, and a backward asks the marks for its target.
"""

import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..optim import PolyakOptimizer
from ..targets import Column, LossSource, Teacher
from ..targets.own_loss import divides_by_items, own_loss
from ..targets.source import ITEMS, Batch
from ..targets.vocabulary import Vocabulary, transformers_model
from . import loss_graph
from .teacher_placement import placement_like


class Student:
    """What is known of a bound module."""

    def __init__(self, module: Module) -> None:
        self.sources: weakref.WeakSet[LossSource] = weakref.WeakSet()
        self.tokenizer: Any = None
        self._module = weakref.ref(module)
        self._aside: dict[str, Any] = {}
        self._batch: Batch = {}
        self._divides: bool | None = None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        module = self._module()
        return Vocabulary() if module is None else Vocabulary.of(module, self.tokenizer)

    def _take_columns(self, inputs: dict[str, Any]) -> dict[str, Any]:
        names = [source.name for source in self.sources if isinstance(source, Column)]
        return {name: inputs.pop(name) for name in names if name in inputs}

    @contextmanager
    def columns_aside(self, inputs: dict[str, Any]) -> Iterator[None]:
        """Keep the columns of `inputs` for the forwards in this context, safe from a host's casts."""
        self._aside = self._take_columns(inputs)
        try:
            yield
        finally:
            self._aside = {}

    def loss_of(self, source: LossSource, batch: Batch) -> loss_graph.Value:
        return partial(source.loss, {**self._aside, **batch}, self.vocabulary)

    def before(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        columns = self._take_columns(kwargs)
        if not (self.sources and torch.is_grad_enabled()):
            return
        for source in self.sources:
            if isinstance(source, Teacher):
                _ = source.model  # sharding it between the student's forward and backward is not safe
        batch = {**dict(zip(_argument_names(module) if args else (), args, strict=False)), **kwargs}
        if batch.get(ITEMS) is not None and batch.get("labels") is not None:
            if self._divides is None:
                self._divides = divides_by_items(module, batch)
            if not self._divides:
                del batch[ITEMS]
        self._batch = {**batch, **columns}

    def after(self, output: Any) -> None:
        batch, self._batch = self._batch, {}
        loss = own_loss(output, batch) if batch else None
        if loss is not None and loss.grad_fn is not None:
            for source in self.sources:
                loss_graph.mark(loss, source, self.loss_of(source, batch))


_students: weakref.WeakKeyDictionary[Module, Student] = weakref.WeakKeyDictionary()
_tied: weakref.WeakSet[PolyakOptimizer] = weakref.WeakSet()


def bind(optimizer: PolyakOptimizer, module: Module, dtype: torch.dtype | None = None) -> Student | None:
    """Let the forwards of `module` give the optimizer's targets, if it has a `Teacher` or a `Column`.

    Args:
        module: the outermost wrapper, which the training loop calls.
        dtype: what mixed precision makes it compute in.
    """
    source = optimizer.target
    if not isinstance(source, LossSource):
        return None
    if module not in _students:
        _students[module] = Student(module)
        if _before not in module._forward_pre_hooks.values():  # a copy of a bound module has the hooks
            module.register_forward_pre_hook(_before, with_kwargs=True, prepend=True)
            module.register_forward_hook(_after)
    student = _students[module]
    if isinstance(source, Teacher) and source not in student.sources:
        _refuse_shared_weights(source, module)
        source.placement = placement_like(module, dtype)
    student.sources.add(source)
    return student


def tie_next_target(optimizer: PolyakOptimizer, loss: Tensor) -> None:
    """Take the waiting `set_target` to be in the units of `loss`, which may be scaled before its backward."""
    value = torch.as_tensor(optimizer.window.take_next_target())
    loss_graph.mark(loss, optimizer, lambda: value)
    _tied.add(optimizer)


def give_target(optimizer: PolyakOptimizer, loss: Tensor) -> None:
    """Before a backward, set its target in the units of `loss`, unless a number or `set_target` serves."""
    source = optimizer.target
    if optimizer.window.has_next_target:
        return
    target = None
    if optimizer in _tied:
        _tied.discard(optimizer)
        target = loss_graph.marked_value(loss, optimizer)
    if target is None and isinstance(source, LossSource):
        target = loss_graph.marked_value(loss, source)
    if target is not None:
        optimizer.window.set_next_target(target)
    elif isinstance(source, LossSource):
        raise RuntimeError(
            f"The target is {source!r}, but this loss is not the one that the prepared model returned for a "
            "batch with labels, so its target is not known. Backpropagate model(**batch).loss, or call "
            "sps_triton.set_target(opt, teacher.loss(batch)) before the backward, in your loss's units."
        )


def _refuse_shared_weights(teacher: Teacher, student: Module) -> None:
    if isinstance(teacher.given, Module) and not set(teacher.given.parameters()).isdisjoint(
        student.parameters()
    ):
        raise ValueError(
            "The teacher shares weights with the student, and freezing one would freeze the other: give "
            "Teacher a name, or a model that was loaded separately."
        )


def _argument_names(module: Module) -> list[str]:
    inner = transformers_model(module) or module
    while isinstance(wrapped := getattr(inner, "_orig_mod", getattr(inner, "module", None)), Module):
        inner = wrapped
    return list(inspect.signature(type(inner).forward).parameters)[1:]


# The hooks hold nothing, so that a copy or a pickle of the model never takes the teacher along.
@torch._disable_dynamo
def _before(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if module in _students:
        _students[module].before(module, args, kwargs)
    return args, kwargs


@torch._disable_dynamo
def _after(module: Module, args: tuple[Any, ...], output: Any) -> None:
    if module in _students:
        _students[module].after(output)
