"""The Trainer of Transformers. Its losses arrive through Accelerate; this keeps our optimizer there."""

from . import model_card, time_limit
from .set_up import use_optimizer

__all__ = ["model_card", "time_limit", "use_optimizer"]
