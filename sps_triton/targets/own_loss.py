"""The loss that a model returns when it is given labels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .source import ITEMS, Batch
from .token_losses import IGNORED


def own_loss(output: Any, batch: Batch) -> Tensor | None:
    """The loss in a forward's `output`, by the conventions of Transformers."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif hasattr(output, "loss") or batch.get("labels") is None:
        loss = getattr(output, "loss", None)
    else:
        loss = output[0] if isinstance(output, tuple | list) and output else output
        loss = loss if isinstance(loss, Tensor) and loss.ndim == 0 else None
    return loss if isinstance(loss, Tensor) else None


def divides_by_items(model: Module, batch: Batch) -> bool:
    """Whether the model divides its loss by `num_items_in_batch`, found out with one forward.

    Some, such as T5, accept the keyword and return a mean all the same.
    """
    probe = {**batch, ITEMS: torch.full_like(torch.as_tensor(batch[ITEMS]), torch.nan, dtype=torch.float32)}
    for name in ("labels", "shift_labels"):
        if isinstance(labels := probe.get(name), Tensor):
            probe[name] = labels.masked_fill(labels == IGNORED, 0)  # a mean of nothing is NaN too
    with evaluating(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        loss = own_loss(model(**probe), probe)
    return loss is not None and bool(loss.isnan().any())


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Evaluation mode. Afterwards each module has its mode back, and what was trainable is again."""
    modes = {module: module.training for module in model.modules()}
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for parameter in trainable:
            if not parameter.requires_grad:
                parameter.requires_grad_()
