"""Runs the Numba loops."""

from typing import Any

import numba
import torch
from torch import Tensor

from ..kernels.numba_passes import compile_passes
from ..kernels.table import Signature
from ..rules.slots import PARTIAL_WIDTH
from ..rules.step_size import SKIP_RUN
from .interface import Shards, TableBucket


class NumbaBucket(TableBucket):
    """A `Bucket` of two parallel loops."""

    def __init__(self, shards: Shards, members: list[int], signature: Signature) -> None:
        super().__init__(shards, members, signature)
        self._reduce, self._update = compile_passes(signature)
        self._grid = self.table.grid(unit=1 << 15, most=4096)
        self._partials = self.table.rows.new_empty(self._grid.programs, PARTIAL_WIDTH, dtype=torch.float64)

    def _run(self, loop: Any, *buffers: Tensor) -> None:
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)  # Numba's start-up resets the OpenMP pool that the two share
        tensors = (self._grid.work, self.table.rows, self.table.gradients, *buffers)
        loop(*(tensor.numpy() for tensor in tensors), self._grid.chunk)

    def reduce(self, shards: Shards, addresses: list[int], settings: Tensor, tracker: Tensor) -> Tensor:
        self.point_at(addresses)
        self._run(self._reduce, settings, tracker, self._partials)
        return self._partials

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        if tracker[SKIP_RUN] == 0:
            self._run(self._update, settings, tracker)
