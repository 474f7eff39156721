"""Where each of DeepSpeed's optimizer wrappers keeps weights and gradients, and what its step must still do.

The Polyak step needs the whole gradient, and ZeRO offers it one group at a time. So the step is taken before
the wrapper's, on the gradients as the backward left them. The wrapper then only publishes the new weights.
"""

from typing import Any

from ....optim import PolyakOptimizer
from ..topology import Topology
from .base import Layout
from .bf16 import BF16
from .flat import Flat
from .stage0 import Plain, Unfused
from .stage3 import Stage3
from .stages1and2 import Stage1And2

__all__ = ["Flat", "Plain", "layout_of"]

_LAYOUTS: dict[str, type[Layout]] = {
    "FP16_UnfusedOptimizer": Unfused,
    "BF16_Optimizer": BF16,
    "DeepSpeedZeroOptimizer": Stage1And2,
    "DeepSpeedZeroOptimizer_Stage3": Stage3,
}


def layout_of(wrapper: Any, optimizer: PolyakOptimizer, topology: Topology) -> Layout:
    """By the exact class: a subclass, such as ZenFlow's or SuperOffload's, steps in another way."""
    kind = Plain if wrapper is optimizer else _LAYOUTS.get(type(wrapper).__name__)
    if kind is None:
        raise ValueError(
            f"This config makes DeepSpeed wrap the optimizer in {type(wrapper).__name__}, which sps-triton "
            "does not know: remove the setting that selects it. ZeRO 0 to 3 and CPU offload are supported."
        )
    return kind(wrapper, optimizer, topology)
