"""What a backend is given, and what it provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels.table import Signature, upload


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
    scales: list[Tensor] = field(default_factory=list)
    """Of 8-bit state, and otherwise empty: a row for each block, with a byte for d and one for v."""
    group: list[int] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)
    """How many ranks hold the same elements."""
    seed: list[int] = field(default_factory=list)
    """For stochastic rounding: the same on every rank that holds a copy, and in a resumed run."""

    origin: list[Tensor] = field(default_factory=list)
    """The model's parameter that each is of."""

    def arrays(self, i: int) -> list[Tensor]:
        """x, g and whichever of d and v there are, for one shard."""
        return [column[i] for column in (self.x, self.g, self.d, self.v) if column]

    def select(self, members: Sequence[int]) -> "Shards":
        return Shards(*([column[i] for i in members] if column else [] for column in vars(self).values()))


class Passes(Protocol):
    """The two passes over a step's shards."""

    def reduce(self, shards: Shards, settings: Tensor, tracker: Tensor, exact: bool) -> Tensor: ...

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None: ...


class Bucket(ABC):
    """Shards of one device and one `Signature`. It keeps no reference to their tensors."""

    def __init__(self, shards: Shards, members: list[int], signature: Signature) -> None:
        self.device, self.members, self.signature = shards.x[members[0]].device, members, signature

    def point_at(self, addresses: list[int]) -> None:  # noqa: B027
        """Take note of where all of `shards.g` are."""

    @abstractmethod
    def reduce(self, shards: Shards, settings: Tensor, tracker: Tensor) -> Tensor:
        """Rows of partial sums, in float64."""

    @abstractmethod
    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        """Step the shards."""


class TableBucket(Bucket):
    """Keeps, on the device, the table that a compiled backend walks."""

    def __init__(self, shards: Shards, members: list[int], signature: Signature) -> None:
        super().__init__(shards, members, signature)
        self.sizes = [shards.x[i].numel() for i in members]
        rows: list[int] = []
        for i, size in zip(members, self.sizes, strict=True):
            rows += (
                column[i].data_ptr() if column else 0
                for column in (shards.x, shards.d, shards.v, shards.scales)
            )
            rows += size, shards.group[i], shards.copies[i], shards.seed[i]
        self.rows = upload(rows, torch.int64, self.device)
        self._addresses: list[int] = []

    def point_at(self, addresses: list[int]) -> None:
        if addresses != self._addresses:
            self.gradients = upload([addresses[i] for i in self.members], torch.int64, self.device)
            self._addresses = addresses


class Losses(NamedTuple):
    """The first `length` entries of two vectors. Without targets of their own, `targets` is not read."""

    values: Tensor
    targets: Tensor
    length: int


type ScalarStage = Callable[[Tensor | None, Losses, Tensor, Tensor, Tensor, bool], None]
"""(partials, losses, sums, settings, tracker, decide), on the device that holds the tracker.

Given `partials`, it writes this rank's sums. If `decide`, it turns the sums of all ranks into the step size.
"""
