"""What the parts of the Trainer's adapter share."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ...targets.source import Batch
from ..registry import Host, Original

TRAINER = Host("transformers")
WHERE = "transformers.trainer:Trainer"


class Trainer(Protocol):
    args: Any
    accelerator: Any
    callback_handler: Any
    model: Module
    optimizer: Optimizer | None
    optimizer_cls_and_kwargs: tuple[type, dict[str, Any]] | None
    lr_scheduler: object
    is_fsdp_enabled: bool
    is_deepspeed_enabled: bool
    processing_class: object
    data_collator: Callable[[list[Batch]], Batch]
    compute_loss: Original[Tensor]
    compute_loss_func: object
    label_smoother: object
    _created_lr_scheduler: bool
    _signature_columns: list[str]

    def create_optimizer(self, model: Module = ..., /) -> object: ...
    def _set_signature_columns_if_needed(self) -> None: ...
    def get_decay_parameter_names(self, model: Module) -> list[str]: ...
