"""Optimizers that choose their own step size from the loss, a target for it and the gradient's norm."""

from . import hosts as hosts  # declares the patches
from .optim import FUVAL, SPS, SPSIMA, SPSAdam, SPSMuon, set_target, stats
from .targets import Column, Teacher, score

__all__ = [
    "FUVAL",
    "SPS",
    "SPSIMA",
    "Column",
    "SPSAdam",
    "SPSMuon",
    "Teacher",
    "score",
    "set_target",
    "stats",
]
