"""What the wrappers with flat master tensors share."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor

from ....backends.interface import Shards
from ....optim import PolyakOptimizer
from ..topology import Piece, Topology
from .base import Layout
from .partition import Partition


class Flat(Layout):
    """A wrapper that keeps this rank's part of the weights in a few flat master tensors."""

    MASTERS: ClassVar[str]

    def __init__(self, wrapper: Any, optimizer: PolyakOptimizer, topology: Topology) -> None:
        super().__init__(wrapper, optimizer, topology)
        self.partitions = [Partition(self.place(i), master.numel()) for i, master in enumerate(self.masters)]
        self.pieces = [piece for partition in self.partitions for piece in partition.pieces]

    @property
    def masters(self) -> list[Any]:
        return getattr(self.wrapper, self.MASTERS)

    def place(self, i: int) -> Iterable[tuple[int, Piece]]:
        """Each piece of the i-th master tensor, with its first element's index there."""
        raise NotImplementedError

    def fragments(self) -> Sequence[Sequence[Tensor]]:
        """The gradient of each master tensor."""
        raise NotImplementedError

    def gather(self) -> tuple[list[Piece], Shards]:
        shards = Shards()
        for partition, master, fragments in zip(self.partitions, self.masters, self.fragments(), strict=True):
            weights = partition.cut(master.detach())
            shards.x += weights
            shards.g += partition.gradients(fragments, weights)
        for column, flats in zip((shards.d, shards.v), self.optimizer.state_of(self.masters), strict=True):
            for partition, flat in zip(self.partitions, flats, strict=False):
                column += partition.cut(flat)
        return self.pieces, shards

    def _place_views(self, i: int, parameters: Iterable[Any], whole: Tensor) -> Iterable[tuple[int, Piece]]:
        """`place` where a group's parameters are views of one tensor, of which each rank has a stretch."""
        ranks, length = self.wrapper.real_dp_process_group[i], self.masters[i].numel()
        first = whole.storage_offset() + dist.get_rank(ranks) * length
        for parameter in parameters:
            offset = parameter.storage_offset() - first
            start, end = max(offset, 0), min(offset + parameter.numel(), length)
            yield start, self.topology.piece(parameter, end - start, i, ranks)

    def _zero_fragments(self, offloaded: bool) -> list[Any]:
        if not offloaded:
            fragments = [self.wrapper.averaged_gradients.get(i) for i in range(len(self.masters))]
            if any(gradient is None for gradient in fragments):
                raise RuntimeError(
                    "ZeRO has not reduced this step's gradients: the last engine.backward() before a step "
                    "must be at an accumulation boundary, and outside no_sync()."
                )
            return fragments
        from deepspeed.accelerator import get_accelerator

        # DeepSpeed may rely on reading the gradient's norm to await its copies to the host.
        get_accelerator().synchronize()
        return [[master.grad] for master in self.masters]
