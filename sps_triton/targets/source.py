"""What `Teacher` and `Column` have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

from ..engine.options import BatchTarget
from .vocabulary import Vocabulary

Batch: TypeAlias = Mapping[str, Any]

# The keyword under which the Trainer gives a model the number of labels in the whole step.
ITEMS = "num_items_in_batch"


class LossSource(BatchTarget, ABC):
    """A teacher's loss on a batch."""

    @abstractmethod
    def loss(self, batch: Batch, student: Vocabulary | None = None) -> Tensor:
        """The mean over the batch's labels, or their sum over `num_items_in_batch` if the batch has that.

        Args:
            batch: the keyword arguments of the student's forward.
            student: if given, a teacher that reads other tokens is refused.
        """


def divided(total: Tensor, count: Tensor, batch: Batch) -> Tensor:
    """`total` in the units of a Transformers model's own loss."""
    items = batch.get(ITEMS)
    if isinstance(items, Tensor):
        items = items.sum().to(total.device)  # DataParallel has one row for each replica
    return total / (count.to(total.device) if items is None else items)
