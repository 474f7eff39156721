"""What the binding asks of a layout, and what the layouts with flat master tensors share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar

from torch import Tensor

from ....backends.interface import Shards
from ....optim import PolyakOptimizer
from ...registry import Original, Seam
from ..topology import Piece, Topology
from .partition import Partition

WHY = "The step reads gradients and master weights in place, and has the wrapper publish the result."
NEEDLESS = "The kernels have made these passes over the gradient."


@dataclass(eq=False)
class Layout[Wrapper]:
    wrapper: Wrapper
    optimizer: PolyakOptimizer
    topology: Topology

    SEAM: ClassVar[Seam]
    ZERO_GRAD_DROPS: ClassVar[bool] = False
    """Whether the gradient accumulates in buffers that the wrapper's `zero_grad`, and only that, empties."""

    def __post_init__(self) -> None:
        """Read what stays the same from step to step."""

    def after_backward(self) -> None:
        """Follow each `engine.backward`."""

    def adapt(self, engine: object) -> None:
        """Patch what else this layout needs of the engine."""

    def contents(self) -> Iterable[tuple[Tensor, Sequence[Tensor]]]:
        """Each tensor that the optimizer steps, with the parameters that it is of on any rank."""
        raise NotImplementedError

    def gather(self) -> Shards:
        """What this rank updates."""
        raise NotImplementedError

    def finish(self, step: Original[object], overflow: bool) -> None:
        """Do the rest of the wrapper's `step`."""


def labelled(shards: Shards, pieces: Sequence[Piece]) -> Shards:
    """`shards`, with what their pieces say of them."""
    shards.origin = [piece.parameter for piece in pieces]
    shards.group = [piece.group for piece in pieces]
    shards.copies = [piece.copies for piece in pieces]
    shards.seed = [piece.seed for piece in pieces]
    return shards


class Flat[Wrapper](Layout[Wrapper]):
    """A wrapper that keeps this rank's part of the weights in a few flat master tensors."""

    masters: list[Tensor]

    def divide(
        self, masters: list[Tensor], placed: Iterable[Iterable[tuple[int, Piece]]], lengths: Iterable[int]
    ) -> None:
        """`placed` has the pieces of each master tensor, each with its first element's index there."""
        self.masters, self._placed = masters, list(map(list, placed))
        self.partitions = list(map(Partition, self._placed, lengths))
        self.cut_over = {piece.parameter: piece.cut_over for each in self._placed for _, piece in each}
        self.pieces = [piece for partition in self.partitions for piece in partition.pieces]
        self.optimizer.stretches = {m: p.stretches for m, p in zip(masters, self.partitions, strict=True)}

    def contents(self) -> Iterable[tuple[Tensor, Sequence[Tensor]]]:
        return zip(
            self.masters, ([piece.parameter for _, piece in each] for each in self._placed), strict=True
        )

    def weights(self) -> dict[Tensor, Tensor]:
        """This rank's master weights of each parameter that it has some of."""
        cut = chain(*map(Partition.cut, self.partitions, map(Tensor.detach, self.masters)))
        return dict(zip((piece.parameter for piece in self.pieces), cut, strict=True))

    def fragments(self) -> Sequence[Sequence[Tensor]]:
        """The gradient of each master tensor."""
        raise NotImplementedError

    def relink(self) -> None:
        """Make the wrapper let go of state tensors that were replaced."""

    def gather(self) -> Shards:
        return self.shards_of(slice(None), self.fragments())

    def shards_of(self, which: slice, gradients: Sequence[Sequence[Tensor]]) -> Shards:
        """Of some of the master tensors, given their `fragments`."""
        shards, masters, partitions = Shards(), self.masters[which], self.partitions[which]
        for partition, master, fragments in zip(partitions, masters, gradients, strict=True):
            weights = partition.cut(master.detach())
            shards.x += weights
            shards.g += partition.gradients(fragments, weights)
        *state, scales = self.optimizer.state_of(masters)
        for column, flats in zip((shards.d, shards.v), state, strict=True):
            for partition, flat in zip(partitions, flats, strict=False):
                column += partition.cut(flat)
        for partition, rows in zip(partitions, scales, strict=False):
            shards.scales += rows.split_with_sizes(partition.blocks)
        return labelled(shards, [piece for partition in partitions for piece in partition.pieces])

    def reduced(self, averaged: Mapping[int, Sequence[Tensor]], offloaded: bool) -> list[Sequence[Tensor]]:
        """`fragments` as ZeRO 1 to 3 keep them."""
        if offloaded:
            wait_for_device()  # for its copies to the host, which DeepSpeed awaits by reading the norm
            return [[master.grad] for master in self.masters if master.grad is not None]
        if any(averaged.get(i) is None for i in range(len(self.masters))):
            raise RuntimeError(
                "ZeRO has not reduced this step's gradients: the last engine.backward() before a step "
                "must be at an accumulation boundary, and outside no_sync()."
            )
        return [averaged[i] for i in range(len(self.masters))]


def wait_for_device() -> None:
    from deepspeed.accelerator import get_accelerator

    get_accelerator().synchronize()
