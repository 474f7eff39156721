"""Scales a target as its loss was scaled between the forward and the backward.

Hosts and scripts divide a loss by an accumulation count, multiply it by a number of ranks and add terms to
it. The net factor is the derivative of the result by the original loss, so autograd is asked for that.
"""

from collections.abc import Callable, MutableMapping
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.utils._pytree import tree_map

from ..sharding import local


class _Copy(torch.autograd.Function):
    """Unlike the original's node, this one has none of FSDP's or ZeRO's hooks, and allows weak references."""

    forward = staticmethod(lambda _, loss: loss.clone())
    backward = staticmethod(lambda ctx, *grad_outputs: grad_outputs)


class Marks:
    """Losses that wait for a backward, each with its target. A mark lasts no longer than its loss's graph."""

    def __init__(self) -> None:
        self.count = 0
        self.closed = 0
        """Marks below this number are of earlier windows. Used ones go, even if their loss is kept."""
        self._marks: WeakKeyDictionary[Node, tuple[int, Callable[[], Tensor]]] = WeakKeyDictionary()
        self._used: WeakSet[Node] = WeakSet()

    def mark[T](self, output: T, loss: Tensor | None, target: Callable[[], Tensor], since: int) -> T:
        """`output` with a marked copy in the place of `loss`. Only a backward of that calls `target`.

        `since` is what `count` was before the loss was computed: this mark replaces those of its parts.
        """
        if loss is None or not loss.requires_grad:
            return output
        for node, (number, _) in list(self._marks.items()):
            if number >= since or (number < self.closed and node in self._used):
                del self._marks[node]
        marked = _Copy.apply(loss)
        self._marks[marked.grad_fn] = self.count, target
        self.count += 1
        if isinstance(output, MutableMapping):
            output["loss"] = marked
        elif isinstance(output, Tensor | tuple | list):
            return tree_map(lambda x: marked if x is loss else x, output, is_leaf=lambda x: x is not output)
        else:
            object.__setattr__(output, "loss", marked)  # also on a frozen dataclass
        return output

    def factors(self, loss: Tensor) -> dict[Node, Tensor] | None:
        """What each marked part of `loss` was multiplied by, or None if that is not a constant."""
        if not ((nodes := list(self._marks)) and loss.requires_grad):
            return {}
        # Nearly always the loss was only scaled, which is followed without the cost of autograd's engine.
        node, factor = cast(Any, loss.grad_fn), torch.ones_like(loss)
        while type(node).__name__ in ("DivBackward0", "MulBackward0") and node.next_functions[1][0] is None:
            node, factor = node.next_functions[0][0], node(factor)[0]
        if node in nodes:
            return {node: factor}
        edges = [GradientEdge(node, 0) for node in nodes]
        found = torch.autograd.grad(loss, edges, torch.ones_like(loss), create_graph=True, allow_unused=True)
        factors = {node: factor for node, factor in zip(nodes, found, strict=True) if factor is not None}
        return None if any(factor.requires_grad for factor in factors.values()) else factors

    def target(self, loss: Tensor) -> Tensor | None:
        """`loss` with each marked part replaced by its target and the others left out, if any is marked."""
        if (factors := self.factors(loss)) is None:
            raise RuntimeError(
                "The target cannot be scaled as its loss was, which went through a function that is not "
                "linear, a learned weight or compiled code. Call sps_triton.set_target(opt, value) just "
                "before the backward, in the units of the loss that is given to it."
            )
        self._used.update(factors)
        parts = [
            self._marks[node][1]().to(loss.device) * local(factor).to(loss.device).sum()
            for node, factor in factors.items()
        ]
        return sum(parts[1:], parts[0]) if parts else None
