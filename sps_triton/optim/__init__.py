"""The optimizers. One base class owns the step; the others name their rule."""

from .access import find_optimizer, set_target, stats
from .base import PolyakOptimizer
from .fuval import FUVAL
from .methods import SPS, SPSIMA, SPSAdam

__all__ = ["FUVAL", "SPS", "SPSIMA", "PolyakOptimizer", "SPSAdam", "find_optimizer", "set_target", "stats"]
