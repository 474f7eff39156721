"""What `Teacher` and `Column` have in common."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from torch.nn import functional

from ..engine.options import BatchTarget
from .vocabulary import Vocabulary

type Batch = dict[str, Any]
"""The keyword arguments of a model's forward."""

# The keyword under which the Trainer gives a model the number of labels in the whole step.
ITEMS = "num_items_in_batch"
IGNORED = -100


class LossSource(BatchTarget, ABC):
    @abstractmethod
    def loss(self, batch: Batch, student: Vocabulary | None = None) -> Tensor:
        """A teacher's mean loss over the batch's labels, or their sum over its `num_items_in_batch`.

        With `student`, a teacher that reads other tokens is refused.
        """


def scored_labels(batch: Batch, causal: bool) -> Tensor:
    """The label that each position's logits are compared with."""
    if causal and batch.get("shift_labels") is not None:
        return batch["shift_labels"]
    labels = batch["labels"]
    return functional.pad(labels[..., 1:], (0, 1), value=IGNORED) if causal else labels


def divided(total: Tensor, count: Tensor | int, batch: Batch) -> Tensor:
    """`total` in the units of a Transformers model's own loss."""
    items = count if batch.get(ITEMS) is None else batch[ITEMS]
    # DataParallel's count has one row for each replica.
    return total / (items.sum().to(total.device) if isinstance(items, Tensor) else items)
