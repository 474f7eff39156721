"""Stage 0, where each rank updates whole parameters."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from ....backends.interface import Shards
from ...registry import Original
from ..host import declare
from .base import WHY, Layout, labelled


class Plain[Wrapper](Layout[Wrapper]):
    """Stage 0 in fp32, which has no wrapper."""

    def __post_init__(self) -> None:
        self._piece = cache(self.topology.piece)

    def pairs(self) -> Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        """For each group, the model's parameters and the tensors that the optimizer updates for them."""
        return [(group["params"], group["params"]) for group in self.optimizer.param_groups]

    def contents(self) -> Iterable[tuple[Tensor, Sequence[Tensor]]]:
        return [(master, [p]) for pair in self.pairs() for p, master in zip(*pair, strict=True)]

    def gather(self) -> Shards:
        pieces, shards = [], Shards()
        for group, (parameters, masters) in enumerate(self.pairs()):
            for parameter, master in zip(parameters, masters, strict=True):
                if parameter.grad is not None:
                    pieces.append(self._piece(parameter, parameter.numel(), group))
                    shards.x.append(master)
                    shards.g.append(parameter.grad)
        shards.d, shards.v, shards.scales = self.optimizer.state_of(shards.x)
        return labelled(shards, pieces)


class UnfusedWrapper(Protocol):
    fp16_groups: list[list[Tensor]]
    fp32_groups: list[list[Tensor]]
    loss_scale: float
    overflow: bool
    zero_grad: Callable[[], None]
    _update_scale: Callable[[bool], None]


class Unfused(Plain[UnfusedWrapper]):
    """Stage 0 in fp16 or bf16: an fp32 master copy of each parameter."""

    SEAM = declare("FP16_UnfusedOptimizer", UnfusedWrapper, WHY)

    def pairs(self) -> Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        return zip(self.wrapper.fp16_groups, self.wrapper.fp32_groups, strict=True)

    def finish(self, step: Original[object], overflow: bool) -> None:
        self.wrapper.overflow = overflow
        self.wrapper._update_scale(overflow)
        self.wrapper.zero_grad()
        if not overflow:
            self.optimizer.step()  # does nothing, but hooks and schedulers watch for it
            for parameters, masters in self.pairs():
                if parameters:
                    torch._foreach_copy_(list(parameters), list(masters))
