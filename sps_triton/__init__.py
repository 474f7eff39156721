"""Optimizers that choose their own step size from the loss, a target for it and the gradient's norm."""

from . import adapters
from .optim import SPS, SPSIMA, SPSAdam, set_target, stats

__all__ = ["SPS", "SPSIMA", "SPSAdam", "set_target", "stats"]

adapters.install()
