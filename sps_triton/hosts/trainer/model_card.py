"""The model card, which would otherwise publish that the model was trained with the arguments' AdamW."""

from typing import Any

from ...engine.options import BatchTarget
from ...optim import find_optimizer
from ..registry import Original
from .host import TRAINER


@TRAINER.patch(
    "transformers.modelcard:extract_hyperparameters_from_trainer",
    why="The model card names the optimizer that trained.",
    otherwise="The card names AdamW.",
)
def _hyperparameters(original: Original[dict[str, Any]], trainer: Any) -> dict[str, Any]:
    found = original(trainer)
    if (optimizer := find_optimizer(trainer)) is not None:
        options = {**optimizer.defaults, "target": optimizer.target}
        # The groups hold the decay that was applied, and a teacher's name may be a private path.
        options["weight_decay"] = max(group["weight_decay"] for group in optimizer.param_groups)
        if isinstance(optimizer.target, BatchTarget):
            options["target"] = type(optimizer.target).__name__
        listed = ", ".join(f"{name}={value}" for name, value in options.items())
        found.update(learning_rate="chosen at each step", optimizer=f"{optimizer.name} with {listed}")
    return found
