"""Where each of DeepSpeed's optimizer wrappers keeps weights and gradients, and what its step must still do.

The Polyak step needs the whole gradient, and ZeRO offers it one group at a time. So the step is taken before
the wrapper's, on the gradients as the backward left them. The wrapper then only publishes the new weights.
"""

from typing import Any

from ....optim import PolyakOptimizer
from ..topology import Topology
from .base import Flat, Layout
from .stage0 import Plain, Unfused
from .stage3 import Stage3
from .stages1and2 import BF16, Stage1And2
from .swapped import Swapped

__all__ = ["Flat", "Layout", "layout_of"]

_LAYOUTS: list[type[Layout[Any]]] = [Unfused, BF16, Stage1And2, Stage3]


def layout_of(wrapper: object, optimizer: PolyakOptimizer, topology: Topology) -> Layout[Any]:
    """By the exact class: a subclass, such as ZenFlow's or SuperOffload's, steps in another way."""
    if wrapper is optimizer:
        return Plain(wrapper, optimizer, topology)
    for kind in _LAYOUTS:
        if kind.SEAM.owner == type(wrapper).__name__:
            kind.SEAM.require(wrapper)
            exact: Any = Swapped if getattr(wrapper, "swap_optimizer", False) else kind
            return exact(wrapper, optimizer, topology)
    raise ValueError(
        f"This config makes DeepSpeed wrap the optimizer in {type(wrapper).__name__}, which sps-triton "
        "does not know: remove the setting that selects it. ZeRO 0 to 3 and offload are supported."
    )
