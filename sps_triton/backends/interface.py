"""What a backend is given, and what it provides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.table import Signature, Table


@dataclass
class Shards:
    """The tensors that this rank updates in one step, as parallel lists.

    The host's time for each tensor is the whole cost of a step over many small ones, so there is no
    object for each.
    """

    x: list[Tensor] = field(default_factory=list)
    g: list[Tensor] = field(default_factory=list)
    d: list[Tensor] = field(default_factory=list)
    v: list[Tensor] = field(default_factory=list)
    """The first and the second tensor of the state. A list is empty if the direction does not keep it."""
    group: list[int] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)
    """How many ranks hold the same elements."""
    seed: list[int] = field(default_factory=list)
    """For stochastic rounding: the same on every rank that holds a copy, and in a resumed run."""

    def arrays(self, i: int) -> list[Tensor]:
        """x, g and whichever of d and v there are, for one shard."""
        return [column[i] for column in (self.x, self.g, self.d, self.v) if column]

    def select(self, members: Sequence[int]) -> "Shards":
        return Shards(*([column[i] for i in members] if column else [] for column in vars(self).values()))


class Bucket(Protocol):
    """Shards of one device and one `Signature`. It keeps no reference to their tensors."""

    device: torch.device

    def reduce(self, shards: Shards, addresses: list[int], settings: Tensor, tracker: Tensor) -> Tensor:
        """Rows of partial sums, in float64. `addresses` are those of all of `shards.g`."""

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        """Step the shards of the last `reduce`."""


class TableBucket:
    """The part of a `Bucket` that the compiled backends share."""

    def __init__(self, shards: Shards, members: list[int], signature: Signature) -> None:
        self.device = shards.x[members[0]].device
        self.signature = signature
        self._members = None if len(members) == len(shards.x) else members
        rows = [
            (
                shards.x[i].data_ptr(),
                shards.d[i].data_ptr() if shards.d else 0,
                shards.v[i].data_ptr() if shards.v else 0,
                shards.x[i].numel(),
                shards.group[i],
                shards.copies[i],
                shards.seed[i],
            )
            for i in members
        ]
        self.table = Table(rows, self.device)

    def point_at(self, addresses: list[int]) -> None:
        self.table.point_at(addresses if self._members is None else [addresses[i] for i in self._members])


@dataclass(frozen=True)
class Losses:
    """The first `count` entries of two vectors. Without targets of their own, `targets` is not read."""

    values: Tensor
    targets: Tensor
    count: int


class ScalarStage(Protocol):
    """Computes on the device that holds the tracker."""

    def collect(
        self, partials: Tensor, losses: Losses, sums: Tensor, settings: Tensor, tracker: Tensor, decide: bool
    ) -> None:
        """Write this rank's sums, and go on to `decide` if there is no other rank."""

    def decide(self, sums: Tensor, settings: Tensor, tracker: Tensor) -> None:
        """Turn the global sums into the step size."""
