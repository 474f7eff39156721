"""The Trainer of Transformers. Its losses arrive through Accelerate; this keeps our optimizer there."""

from . import time_limit  # noqa: F401
from .set_up import use_optimizer as use_optimizer
