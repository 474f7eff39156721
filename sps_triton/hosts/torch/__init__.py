"""torch itself: its backward pass, clipping and loss scaling, and its ways to train on several ranks."""

from . import backward, clipping, distributed_checkpoint, fsdp1, grad_scaler, join, zero_redundancy  # noqa: F401
