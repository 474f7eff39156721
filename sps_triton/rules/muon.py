"""The default rule under Muon's direction. Its step is the other weights', and the matrices have a gain."""

import math
from collections.abc import Mapping
from dataclasses import replace

from . import default
from .rule import Weights

# From scratch a matrix's best step has a fixed spectral norm, so its elements go as 1/√width, not 1/width.
FRESH_GAIN, FRESH_RAMP = 0.14, 30.0
# In a fine-tune both are multiples of Adam's step. Beside orthogonalised steps, a new head needs long ones.
TRAINED_MATRICES, TRAINED_OTHERS = 1.3, 2.6


def start(weights: Weights, state: Mapping[str, float]) -> Mapping[str, float]:
    if not (found := default.start(weights, state)):
        return {}
    if found["fresh"]:
        return {**found, "gain": FRESH_GAIN * math.sqrt(weights.width), "ramp": FRESH_RAMP}
    others = 1.0 if weights.adapter else TRAINED_OTHERS
    longer = {name: others * found[name] for name in ("cap", "noise", "floor", "reach")}
    return {**found, **longer, "gain": TRAINED_MATRICES / others}


RULE = replace(default.RULE, start=start)
