"""What the binding asks of the layout of any wrapper."""

from collections.abc import Callable
from typing import Any, ClassVar

from ....backends.interface import Shards
from ....optim import PolyakOptimizer
from ..host import HOST
from ..topology import Piece, Topology


class Layout:
    NEEDS: ClassVar[tuple[str, ...]] = ()
    """The private names of the wrapper that this class uses."""
    ZERO_GRAD_DROPS: ClassVar[bool] = False
    """Whether the gradient accumulates in buffers that the wrapper's `zero_grad`, and only that, empties."""

    def __init__(self, wrapper: Any, optimizer: PolyakOptimizer, topology: Topology) -> None:
        HOST.require(wrapper, *self.NEEDS)
        self.wrapper = wrapper
        self.optimizer = optimizer
        self.topology = topology

    def gather(self) -> tuple[list[Piece], Shards]:
        """What this rank updates, and the tensors of it: x, g, d and v."""
        raise NotImplementedError

    def finish(self, step: Callable[[], Any], overflow: bool) -> Any:
        """Do the rest of the wrapper's `step`."""
        raise NotImplementedError

    def starts_again(self) -> bool:
        """Whether the next backward will replace a gradient that was reduced and never used."""
        return False
