"""The optimizers. One base class owns the step; the others name their rule."""

from .access import find_optimizer, set_target, stats
from .base import PolyakOptimizer
from .fuval import FUVAL
from .methods import SPS, SPSIMA, SPSAdam
from .muon import SPSMuon

__all__ = [
    "FUVAL",
    "SPS",
    "SPSIMA",
    "PolyakOptimizer",
    "SPSAdam",
    "SPSMuon",
    "find_optimizer",
    "set_target",
    "stats",
]
