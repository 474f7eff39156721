"""Runs the Numba loops."""

import torch
from torch import Tensor

from ..formulas.primitives import Formula
from ..formulas.records import PARTIAL_WIDTH
from ..kernels.numba_passes import compile_passes
from ..kernels.table import Signature
from .interface import Shards, TableBucket
from .threads import ready_threads

CHUNK = 1 << 15


class NumbaBucket(TableBucket):
    """A `Bucket` of two loops, on as many threads as torch has."""

    def __init__(self, shards: Shards, members: list[int], signature: Signature) -> None:
        super().__init__(shards, members, signature)
        grid = self.table.grid(unit=CHUNK, most=4096)
        self._partials = self.table.rows.new_empty(grid.programs, PARTIAL_WIDTH, dtype=torch.float64)
        # Waking the threads takes longer than stepping so few weights.
        self._small = sum(shards.x[i].numel() for i in members) <= CHUNK
        self._fixed = grid.work.numpy(), self.table.rows.numpy(), grid.chunk

    def _prepare(
        self, settings: Tensor, tracker: Tensor
    ) -> tuple[tuple[Formula, Formula], tuple[object, ...]]:
        """The two loops for the threads that there are now, and the arguments that they share."""
        threads = 1 if self._small else ready_threads()
        arguments = *self._fixed, threads, self.table.gradients.numpy(), settings.numpy(), tracker.numpy()
        return compile_passes(self.signature, parallel=threads > 1), arguments

    def reduce(self, shards: Shards, addresses: list[int], settings: Tensor, tracker: Tensor) -> Tensor:
        self.point_at(addresses)
        (reduce, _), arguments = self._prepare(settings, tracker)
        reduce(*arguments, self._partials.numpy())
        return self._partials

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        (_, update), arguments = self._prepare(settings, tracker)
        update(*arguments)
